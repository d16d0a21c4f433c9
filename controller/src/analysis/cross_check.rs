//! Checks a window's independent measurements against each other: samples against the count of their
//! event, and the CPU time from `/proc` against `task-clock`.
//!
//! Each file is checked by itself, so the gap at an `exec` plays no part. A row of counters covers a
//! process that was there at the start, and all that it has spawned since.

use std::collections::BTreeMap;

use perftap_common::event::{self, Level};
use perftap_common::process::Pid;
use perftap_common::recording::frame::Scope;
use perftap_common::recording::part::Part;

use super::counters;
use super::model::{self, Counter, Missing, MissingStatus, Rate, Source, Unit};
use crate::recording::read::RecordedPart;
use crate::support::units::{amount, count, percent, ticks, time};

/// `/proc` counts user and system time in ticks of this length. It is also the longest scheduler tick.
const TICK_NS: u64 = 10_000_000;

/// A difference of fewer samples than this is not worth a word.
const FEW_SAMPLES: u64 = 20;

/// Returns the warnings, and withdraws the figures that are known to lack much.
pub fn apply(parts: &mut [RecordedPart]) -> Vec<String> {
    let (mut of_samples, mut of_times) = (Vec::new(), Vec::new());
    for (index, recorded) in parts.iter().enumerate().filter(|(_, one)| one.part.elapsed_ns.is_some()) {
        let file = File::new(index, recorded);
        of_samples.extend(file.check_samples());
        of_times.extend(file.check_times());
    }
    let mut warnings = Vec::new();
    for findings in by_cause(&mut of_samples) {
        warnings.push(describe_samples(findings, parts));
    }
    for findings in by_cause(&mut of_times) {
        let warning = describe_times(findings, parts);
        // A counter that the window lacks has its reason among the warnings anyway.
        if !withdraw(findings, &warning, parts) {
            warnings.push(warning);
        }
    }
    warnings
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    /// A caveat of the agent gives the cause, but not the amount.
    Reported,
    ShortThreads,
    OtherClock,
    TickAccounting,
    DelayedSamples,
    DoubleSamples,
    UnwaitedChildren,
    EndedUnread,
    StolenTime,
    UncountedWork,
}

/// Two measurements that disagree.
struct Finding {
    cause: Cause,
    file: usize,
    /// The process that has the most of the difference; `None` in a per-CPU window.
    pid: Option<Pid>,
    /// Whether the amounts are those of the whole file, and not of that process alone.
    is_of_file: bool,
    expected: u64,
    found: u64,
}

/// One row's side of a comparison.
#[derive(Clone, Copy, Default)]
struct Balance {
    pid: Option<Pid>,
    expected: u64,
    /// The least that would be found, if all that is known to lower it had done so.
    least: u64,
    found: u64,
}

/// Returns the rows that have less than their least by more than `margin` of that, or else their sum if
/// that has, with `true`. What one row has in excess may belong to another, and `spare` may belong to any.
fn shortfalls(rows: &[Balance], spare: u64, margin: impl Fn(u64) -> u64) -> Vec<(Balance, bool)> {
    let total = |of: fn(&Balance) -> u64| rows.iter().map(of).fold(0, u64::saturating_add);
    let is_short = |row: &Balance, credit: u64| {
        row.least.saturating_sub(row.found).saturating_sub(credit) > margin(row.least)
    };
    let sum = Balance {
        pid: rows.iter().max_by_key(|row| row.least.saturating_sub(row.found)).and_then(|row| row.pid),
        expected: total(|row| row.expected),
        least: total(|row| row.least),
        found: total(|row| row.found),
    };
    if is_short(&sum, spare) {
        return vec![(sum, true)];
    }
    let credit = total(|row| row.found.saturating_sub(row.expected)).saturating_add(spare);
    rows.iter().filter(|row| is_short(row, credit)).map(|row| (*row, false)).collect()
}

struct File<'a> {
    index: usize,
    recorded: &'a RecordedPart,
    part: &'a Part,
    /// The counters of each process that has its own; in a per-CPU window, those of all CPUs together.
    rows: BTreeMap<Option<Pid>, Vec<Counter>>,
}

impl<'a> File<'a> {
    fn new(index: usize, recorded: &'a RecordedPart) -> Self {
        let (part, mut rows) = (&recorded.part, BTreeMap::new());
        for (scope, _) in part.readings.keys() {
            match *scope {
                Scope::Process(pid) | Scope::Thread(pid, _) => {
                    rows.entry(Some(pid)).or_insert_with(|| counters::of_process(&[part], pid))
                }
                Scope::Cpu(_) => rows.entry(None).or_insert_with(|| counters::of_window(&[part])),
            };
        }
        // A process that was born in the window has rows of its time off the CPU, but no others.
        rows.retain(|_, counters| counters.iter().any(|counter| counter.name == "user-time"));
        Self { index, recorded, part, rows }
    }

    fn finding(&self, cause: Cause, (row, is_of_file): (Balance, bool)) -> Finding {
        Finding {
            cause,
            file: self.index,
            pid: row.pid,
            is_of_file,
            expected: row.expected,
            found: row.found,
        }
    }

    fn has_caveat(&self, phrases: &[&str]) -> bool {
        self.part.caveats.iter().any(|caveat| phrases.iter().any(|phrase| caveat.contains(phrase)))
    }

    /// How much of `clock_ns` a virtual machine's host may have taken. The kernel's timers stand still then.
    fn steal_ns(&self, clock_ns: u64) -> u64 {
        self.part.machine_time.map_or(clock_ns / 4, |machine| machine.steal_ns)
    }

    fn check_samples(&self) -> Vec<Finding> {
        let Some(sampled) = Sampled::of(self.part) else { return Vec::new() };
        let mut by_process: BTreeMap<Option<Pid>, u64> = BTreeMap::new();
        let (mut samples, mut events) = (0_u64, 0_u64);
        for (thread, total) in self.part.profile.threads.iter().zip(&self.recorded.digest.thread_totals) {
            let own = sampled.period.map_or(total.weight, |period| total.samples.saturating_mul(period));
            let sum = by_process.entry((!self.part.begin.is_per_cpu).then_some(thread.pid)).or_default();
            *sum = sum.saturating_add(own);
            (samples, events) = (samples.saturating_add(total.samples), events.saturating_add(own));
        }
        let period = sampled.period.unwrap_or(events / samples.max(1)).max(1);

        let (mut rows, mut most) = (Vec::new(), 0_u64);
        for (pid, counters) in &self.rows {
            let Some((row, row_most)) = self.expected_events(&sampled, counters) else { return Vec::new() };
            rows.push(Balance { pid: *pid, found: by_process.remove(pid).unwrap_or(0), ..row });
            most = most.saturating_add(row_most);
        }
        // The rest are samples of processes that were born in the window, and count in some row.
        let of_newborn = by_process.into_values().fold(0, u64::saturating_add);
        let spare = of_newborn.saturating_add(self.part.lost_samples.saturating_mul(period));
        let margin = |least: u64| (least / 5).saturating_add(FEW_SAMPLES.saturating_mul(period));

        let mut findings = Vec::new();
        for (mut row, is_of_file) in shortfalls(&rows, spare, margin) {
            row.found = row.found.saturating_add(of_newborn);
            let cause = self.cause_of_missing_samples(&sampled, &row, period);
            findings.push(self.finding(cause, (row, is_of_file)));
        }
        // A file that breaks off may have its last samples, but not the counts that go with them.
        if self.part.ending.is_some() && !rows.is_empty() && events > most.saturating_add(margin(most)) {
            let pid = rows.iter().max_by_key(|row| row.found).and_then(|row| row.pid);
            let sum = Balance { pid, expected: most, least: 0, found: events };
            findings.push(self.finding(Cause::DoubleSamples, (sum, true)));
        }
        findings
    }

    /// What a row's samples should stand for, and the most that they can. `None` if nothing tells.
    fn expected_events(&self, sampled: &Sampled<'_>, counters: &[Counter]) -> Option<(Balance, u64)> {
        let balance = |expected, least| Balance { expected, least, ..Balance::default() };
        if !sampled.is_clock {
            let own = counters.iter().find(|counter| counter.name == sampled.name)?.outcome.as_ref().ok()?;
            let is_comparable = own.source == sampled.source && own.scaling.is_none();
            return is_comparable.then(|| (balance(own.value, own.value), own.value));
        }
        let times = Times::of(counters);
        let procfs_ns = times.procfs_ns();
        // A whole CPU's clock runs while it is idle too.
        let clock_ns = times.clock_ns.filter(|_| !self.part.begin.is_per_cpu).or(procfs_ns)?;
        let most_ns = times.clock_ns.unwrap_or(clock_ns.saturating_add(2 * TICK_NS));
        let share_ns = match sampled.level {
            Level::User => times.user_ns?,
            Level::Kernel if self.part.begin.is_per_cpu => return None,
            Level::Kernel => times.system_ns?,
            // An interrupt on an idle CPU counts as system time, but is not sampled.
            _ if self.part.begin.is_per_cpu => times.user_ns?,
            _ => {
                let unstolen_ns = clock_ns.saturating_sub(self.steal_ns(clock_ns));
                let least_ns = unstolen_ns.max(procfs_ns.unwrap_or(0).min(clock_ns));
                return Some((balance(clock_ns, least_ns), most_ns));
            }
        };
        let share_ns = share_ns.saturating_sub(procfs_ns?.saturating_sub(clock_ns));
        // The kernel splits the time by where its ticks fall. This is three standard deviations of that.
        let chance_ns = (1.5 * (clock_ns as f64 * TICK_NS as f64).sqrt()) as u64;
        Some((balance(share_ns, share_ns.saturating_sub(chance_ns)), most_ns))
    }

    fn cause_of_missing_samples(&self, sampled: &Sampled<'_>, row: &Balance, period: u64) -> Cause {
        let missing = row.least.saturating_sub(row.found) / period;
        let threads = self
            .part
            .births
            .map(|births| births.threads.saturating_add(self.part.profile.threads.len() as u64));
        match threads {
            _ if self.has_caveat(&["throttled", "not watched", "buffer was full"]) => Cause::Reported,
            // Each thread leaves up to a period unsampled on each CPU that it has run on.
            Some(threads) if threads >= missing / 4 => Cause::ShortThreads,
            _ if row.found == 0 => Cause::OtherClock,
            None if !self.part.begin.is_per_cpu => Cause::ShortThreads,
            _ if sampled.is_clock && matches!(sampled.level, Level::User | Level::Kernel) => {
                Cause::TickAccounting
            }
            _ => Cause::DelayedSamples,
        }
    }

    fn check_times(&self) -> Vec<Finding> {
        let (mut of_procfs, mut of_clock) = (Vec::new(), Vec::new());
        for (pid, counters) in self.rows.iter().filter(|_| !self.part.begin.is_per_cpu) {
            let times = Times::of(counters);
            let Some((clock_ns, procfs_ns)) = times.clock_ns.zip(times.procfs_ns()) else {
                return Vec::new();
            };
            // Some kernels keep the time of interrupts out of the figures of the thread that they hit.
            let irq_ns = self.part.machine_time.map_or(0, |machine| machine.irq_ns).min(clock_ns / 2);
            let least = clock_ns.saturating_sub(self.steal_ns(clock_ns)).saturating_sub(irq_ns + 2 * TICK_NS);
            of_procfs.push(Balance { pid: *pid, expected: clock_ns, least, found: procfs_ns });
            // perf's events are off for part of each switch, and of each thread's start and end.
            let least = (procfs_ns / 2).saturating_sub(2 * TICK_NS);
            of_clock.push(Balance { pid: *pid, expected: procfs_ns, least, found: clock_ns });
        }
        let cause = match self.part.births {
            _ if self.has_caveat(&["gone before /proc"]) => Cause::EndedUnread,
            Some(births) if births.processes == 0 && self.rows.len() == 1 => Cause::StolenTime,
            _ => Cause::UnwaitedChildren,
        };
        let margin = |least: u64| least / 10 + 3 * TICK_NS;
        let mut findings = Vec::new();
        for shortfall in shortfalls(&of_procfs, 0, margin) {
            findings.push(self.finding(cause, shortfall));
        }
        for shortfall in shortfalls(&of_clock, 0, margin) {
            findings.push(self.finding(Cause::UncountedWork, shortfall));
        }
        findings
    }
}

/// What a file has samples of.
struct Sampled<'a> {
    name: &'a str,
    source: Source,
    is_clock: bool,
    level: Level,
    /// `None` if each sample has its own weight.
    period: Option<u64>,
}

impl<'a> Sampled<'a> {
    fn of(part: &'a Part) -> Option<Self> {
        let sampling = part.begin.sampling.as_ref()?;
        let source = *sampling.source.as_ref().ok()?;
        // Any other name could send the parser to this machine's sysfs.
        let is_clock = matches!(sampling.event.split(':').next(), Some("cpu-clock" | "task-clock"));
        let level = match source {
            Source::PerfUserOnly => Level::User,
            _ if is_clock => event::parse_event(&sampling.event).ok()?.level,
            _ => Level::Both,
        };
        let period = match sampling.rate {
            // The kernel's timer runs no faster than this.
            Rate::Period(period) if is_clock => Some(period.max(10_000)),
            Rate::Period(period) => Some(period),
            Rate::Hertz(hertz) => is_clock.then(|| 1_000_000_000 / hertz.max(1)),
        };
        Some(Self { name: &sampling.event, source, is_clock, level, period })
    }
}

struct Times {
    clock_ns: Option<u64>,
    user_ns: Option<u64>,
    system_ns: Option<u64>,
}

impl Times {
    fn of(counters: &[Counter]) -> Self {
        let value = |name| model::value(counters, name);
        Self {
            clock_ns: value("task-clock").or_else(|| value("cpu-clock")),
            user_ns: value("user-time"),
            system_ns: value("system-time"),
        }
    }

    fn procfs_ns(&self) -> Option<u64> {
        Some(self.user_ns?.saturating_add(self.system_ns?))
    }
}

/// Groups the findings by their cause, each group with its largest difference first.
fn by_cause(findings: &mut [Finding]) -> impl Iterator<Item = &[Finding]> {
    findings
        .sort_by_key(|finding| (finding.cause, std::cmp::Reverse(finding.expected.abs_diff(finding.found))));
    findings.chunk_by(|a, b| a.cause == b.cause)
}

/// The sums of what was found and of what was expected.
fn totals(findings: &[Finding]) -> (u64, u64) {
    let total = |of: fn(&Finding) -> u64| findings.iter().map(of).fold(0, u64::saturating_add);
    (total(|finding| finding.found), total(|finding| finding.expected))
}

/// Names the first finding's process, and counts the others.
fn place(findings: &[Finding], parts: &[RecordedPart]) -> String {
    let (first, part) = (&findings[0], &parts[findings[0].file].part);
    let Some(pid) = first.pid else { return format!("the CPUs of {}", part.begin.host) };
    let main = part.profile.threads.iter().rfind(|thread| thread.tid == pid.main_thread());
    let name = main.map_or("a process", |thread| &thread.name);
    let process = match part.rank_of(pid) {
        Some(rank) => format!("{name} (rank {rank}, pid {pid})"),
        None => format!("{name} (pid {pid})"),
    };
    let has_other_rows =
        || part.readings.keys().any(|(scope, _)| matches!(scope, Scope::Process(other) if *other != pid));
    if findings.len() > 1 {
        format!("{process} and {} more", count(findings.len() as u64 - 1))
    } else if first.is_of_file && has_other_rows() {
        format!("{process} and others")
    } else {
        process
    }
}

fn describe_samples(findings: &[Finding], parts: &[RecordedPart]) -> String {
    let ((found, expected), part) = (totals(findings), &parts[findings[0].file].part);
    let Some(sampled) = Sampled::of(part) else { return String::new() };
    let (unit, what) = match sampled.level {
        _ if !sampled.is_clock => (Unit::Events, sampled.name),
        Level::User => (Unit::Nanoseconds, "user time"),
        Level::Kernel => (Unit::Nanoseconds, "system time"),
        _ if part.begin.is_per_cpu => (Unit::Nanoseconds, "user time"),
        _ => (Unit::Nanoseconds, "CPU time"),
    };
    let cause = match findings[0].cause {
        Cause::ShortThreads => {
            let births = findings.iter().filter_map(|finding| parts[finding.file].part.births);
            let born = births.map(|births| births.threads).max().filter(|born| *born > 1);
            format!(
                "the likely cause is threads{} that each ran for less than a period, which starts anew in every \
                 thread; shares are biased towards the others, so sample more often with -F or -c",
                born.map_or(String::new(), |born| format!(" ({} were started)", count(born)))
            )
        }
        Cause::OtherClock => {
            "the likely cause is threads that each ran for less than a period, or a clock that differs \
             from the kernel's, as in a time namespace"
                .into()
        }
        Cause::TickAccounting => {
            "the likely cause is that the kernel, which splits CPU time by its ticks, has \
                                  taken system time for user time or the reverse"
                .into()
        }
        Cause::DelayedSamples => {
            "the likely cause is a rate that the kernel or the host cannot keep up; sample less often".into()
        }
        Cause::DoubleSamples => "the likely cause is threads that were sampled twice, or not counted".into(),
        _ => "the cause is given above".into(),
    };
    format!(
        "samples stand for {} against {} of {what} ({}) in {}; {cause}",
        amount(found, unit),
        amount(expected, unit),
        percent(found, expected),
        place(findings, parts)
    )
}

fn describe_times(findings: &[Finding], parts: &[RecordedPart]) -> String {
    let ((found, expected), place) = (totals(findings), place(findings, parts));
    let cause = match findings[0].cause {
        Cause::UncountedWork => {
            let (found, expected) = (time(found), ticks(expected));
            return format!(
                "task-clock has only {found} of the {expected} of user and system time in {place}, and other \
                 counters and samples lack as much; the likely cause is a set-uid program, or processes that \
                 spent their time in starting and ending"
            );
        }
        Cause::EndedUnread => "the process ended after the last look at it",
        Cause::StolenTime => {
            "the likely cause is time taken by interrupts, or by the host of a virtual machine"
        }
        _ => {
            "the likely cause is children that no parent waited for (SIGCHLD ignored, or a double fork), whose \
              times and I/O the kernel discards"
        }
    };
    let (found, expected) = (ticks(found), time(expected));
    format!(
        "/proc has only {found} of the {expected} of CPU time that task-clock counted in {place}; {cause}"
    )
}

/// Marks the usage from `/proc` as not counted where it lacks work of the job. Returns whether the
/// window's own totals are among those.
fn withdraw(findings: &[Finding], why: &str, parts: &mut [RecordedPart]) -> bool {
    let missing = Missing { status: MissingStatus::NotCounted, why: why.into() };
    let mut is_of_window = false;
    for finding in
        findings.iter().filter(|one| matches!(one.cause, Cause::UnwaitedChildren | Cause::EndedUnread))
    {
        let part = &mut parts[finding.file].part;
        if finding.is_of_file {
            for counter in part.begin.counters.iter_mut().filter(|counter| counters::is_usage(&counter.name))
            {
                counters::weaker(&mut counter.source, &Err(missing.clone()));
            }
            is_of_window = true;
        } else if let Some(pid) = finding.pid {
            part.incomplete_usage.insert(pid, missing.clone());
        }
    }
    is_of_window
}

#[cfg(test)]
mod tests {
    use super::*;

    fn short(rows: &[(u64, u64)], spare: u64) -> Vec<(u32, bool)> {
        let balance = |(pid, &(least, found))| Balance { pid: Some(Pid(pid)), expected: least, least, found };
        let rows: Vec<Balance> = (1..).zip(rows).map(balance).collect();
        let found = shortfalls(&rows, spare, |least| least / 10);
        found.into_iter().map(|(row, is_of_file)| (row.pid.unwrap().0, is_of_file)).collect()
    }

    #[test]
    fn a_small_process_is_not_hidden_by_a_large_one() {
        assert_eq!(short(&[(10_000, 10_000), (100, 0)], 0), [(2, false)]);
        assert_eq!(short(&[(100, 100), (100, 0)], 0), [(2, true)]);
    }

    #[test]
    fn what_is_found_elsewhere_is_not_missing() {
        assert_eq!(short(&[(10_000, 10_100), (100, 0)], 0), []);
        assert_eq!(short(&[(100, 0)], 95), []);
    }
}
