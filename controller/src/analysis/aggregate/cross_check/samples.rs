//! Compares the events that a file's samples stand for with the count of the sampled event.
//!
//! For a clock the events are nanoseconds, and their count is the CPU time.

use std::collections::BTreeMap;

use perftap_common::event::{self, Level};
use perftap_common::process::Pid;
use perftap_common::recording::window_file::WindowFile;

use super::balance::{Balance, find_shortfalls};
use super::checked_file::{CheckedFile, CpuTimes};
use super::finding::{self, Finding};
use crate::analysis::model::{CounterTotal, Rate, Source, Unit};
use crate::recording::rates;
use crate::recording::read::MergedFile;
use crate::support::sum::saturating_sum;
use crate::support::units::{TICK_NS, amount, count, percent};

/// A difference of up to this many samples gets no warning.
const MAX_IGNORED_SAMPLES: u64 = 20;

/// The kernel's timer for a clock event fires no more often than this, whatever period is asked for.
const MIN_CLOCK_PERIOD_NS: u64 = 10_000;

/// The likely cause of too few or too many samples. Warnings come in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// A caveat of the agent gives the cause, but not the amount.
    Reported,
    /// Threads ended before their first sampling period did.
    ShortThreads,
    /// There are no samples at all, as when their timestamps are from another clock than the agent's.
    OtherClock,
    /// The kernel has divided the CPU time wrongly between user and system time.
    TickAccounting,
    /// The kernel or the hypervisor could not keep up with the rate.
    DelayedSamples,
    /// There are more samples than the count allows.
    DoubleSamples,
}

/// The event that a file has samples of.
struct SampledEvent<'a> {
    name: &'a str,
    source: Source,
    is_clock: bool,
    level: Level,
    /// The number of events that a sample stands for, or `None` if each sample has its own weight.
    period: Option<u64>,
}

impl<'a> SampledEvent<'a> {
    /// Returns `None` if the file's agent took no samples.
    fn of(file: &'a WindowFile) -> Option<Self> {
        let sampling = file.begin.sampling.as_ref()?;
        let source = *sampling.source.as_ref().ok()?;
        let is_clock = rates::is_clock(&sampling.event);
        let level = match source {
            Source::PerfUserOnly => Level::User,
            // Only a clock's name is parsed, since any other could make the parser read this machine's sysfs.
            _ if is_clock => event::parse_event(&sampling.event).ok()?.modifiers.level,
            _ => Level::Both,
        };
        let period = match sampling.rate {
            Rate::Period(period) if is_clock => Some(period.max(MIN_CLOCK_PERIOD_NS)),
            Rate::Period(period) => Some(period),
            Rate::Hertz(hertz) => is_clock.then(|| 1_000_000_000 / hertz.max(1)),
        };
        Some(Self { name: &sampling.event, source, is_clock, level, period })
    }
}

/// The number of events that a row's samples should stand for, and the bounds of what is plausible.
struct Expectation {
    expected: u64,
    lower_bound: u64,
    upper_bound: u64,
}

/// Returns the disagreements in one file. There are none if some row has no count to compare with.
pub fn check(file: &CheckedFile<'_>) -> Vec<Finding<Cause>> {
    let contents = file.contents;
    let Some(event) = SampledEvent::of(contents) else { return Vec::new() };
    let mut events_by_process: BTreeMap<Option<Pid>, u64> = BTreeMap::new();
    for (thread, total) in contents.profile.threads.iter().zip(file.samples_by_thread) {
        let events = event.period.map_or(total.weight, |period| total.samples.saturating_mul(period));
        let sum = events_by_process.entry((!contents.begin.is_per_cpu).then_some(thread.pid)).or_default();
        *sum = sum.saturating_add(events);
    }
    let all_events = saturating_sum(events_by_process.values().copied());
    let all_samples = saturating_sum(file.samples_by_thread.iter().map(|total| total.samples));
    let period = event.period.unwrap_or(all_events / all_samples.max(1)).max(1);

    let mut rows = Vec::new();
    let mut file_upper_bound = 0_u64;
    for (pid, counters) in &file.rows {
        let expectation = if event.is_clock {
            expect_clock(file, &event, counters)
        } else {
            expect_count(&event, counters)
        };
        let Some(Expectation { expected, lower_bound, upper_bound }) = expectation else { return Vec::new() };
        let measured = events_by_process.remove(pid).unwrap_or(0);
        rows.push(Balance { pid: *pid, is_whole_file: false, expected, lower_bound, measured });
        file_upper_bound = file_upper_bound.saturating_add(upper_bound);
    }
    // The remaining samples are of processes that were forked in the window, and so count in some row.
    let forked_events = saturating_sum(events_by_process.into_values());
    let unattributed = forked_events.saturating_add(contents.lost_samples.saturating_mul(period));
    let tolerance = |bound: u64| (bound / 5).saturating_add(MAX_IGNORED_SAMPLES.saturating_mul(period));

    let mut findings = Vec::new();
    for mut shortfall in find_shortfalls(&rows, unattributed, tolerance) {
        shortfall.measured = shortfall.measured.saturating_add(forked_events);
        findings.push(file.finding(explain_shortfall(file, &event, &shortfall, period), shortfall));
    }
    // A file that breaks off may have its last samples, but not the counts that go with them.
    if contents.ending.is_some()
        && all_events > file_upper_bound.saturating_add(tolerance(file_upper_bound))
        && let Some(largest) = rows.iter().max_by_key(|row| row.measured)
    {
        let excess = Balance {
            pid: largest.pid,
            is_whole_file: true,
            expected: file_upper_bound,
            lower_bound: 0,
            measured: all_events,
        };
        findings.push(file.finding(Cause::DoubleSamples, excess));
    }
    findings
}

/// Returns the expectation for an event that is no clock, or `None` unless it was also counted, in the same
/// modes and without multiplexing.
fn expect_count(event: &SampledEvent<'_>, counters: &[CounterTotal]) -> Option<Expectation> {
    let count = counters.iter().find(|counter| counter.name == event.name)?.outcome.as_ref().ok()?;
    let is_comparable = count.source == event.source && count.scaling.is_none();
    is_comparable.then_some(Expectation {
        expected: count.value,
        lower_bound: count.value,
        upper_bound: count.value,
    })
}

/// Returns the expectation for a clock, or `None` if the row lacks a time that it depends on.
fn expect_clock(
    file: &CheckedFile<'_>,
    event: &SampledEvent<'_>,
    counters: &[CounterTotal],
) -> Option<Expectation> {
    let is_per_cpu = file.contents.begin.is_per_cpu;
    let times = CpuTimes::of(counters);
    let procfs_ns = times.procfs_ns();
    // A whole CPU's clock also runs while that is idle.
    let busy_ns = if is_per_cpu { procfs_ns } else { times.clock_ns.or(procfs_ns) }?;
    let upper_bound = times.clock_ns.unwrap_or(busy_ns.saturating_add(2 * TICK_NS));
    let mode_ns = match event.level {
        Level::User => times.user_ns?,
        // An interrupt on an idle CPU counts as system time but is not sampled, so only user time is relied on.
        Level::Kernel if is_per_cpu => return None,
        _ if is_per_cpu => times.user_ns?,
        Level::Kernel => times.system_ns?,
        _ => {
            let unstolen_ns = busy_ns.saturating_sub(file.max_steal_ns(busy_ns));
            let lower_bound = unstolen_ns.max(procfs_ns.unwrap_or(0).min(busy_ns));
            return Some(Expectation { expected: busy_ns, lower_bound, upper_bound });
        }
    };
    // Time that `/proc` has but perf's clock lacks cannot have been sampled, and may all be in this mode.
    let expected = mode_ns.saturating_sub(procfs_ns?.saturating_sub(busy_ns));
    Some(Expectation { expected, lower_bound: least_time_in_mode(expected, busy_ns), upper_bound })
}

/// Returns the least time that a mode can really have had, if the kernel gives it `mode_ns` of `busy_ns`.
///
/// The kernel divides the time by where its ticks fall, which are `TICK_NS` apart at most. This is the lower
/// end of Wilson's interval for that share, at three standard deviations.
fn least_time_in_mode(mode_ns: u64, busy_ns: u64) -> u64 {
    const Z: f64 = 3.0;
    let ticks = (busy_ns as f64 / TICK_NS as f64).max(1.0);
    let share = (mode_ns as f64 / busy_ns.max(1) as f64).min(1.0);
    let half_width = Z * (ticks * share * (1.0 - share) + Z * Z / 4.0).sqrt();
    let least_share = (ticks * share + Z * Z / 2.0 - half_width) / (ticks + Z * Z);
    (least_share * busy_ns as f64) as u64
}

fn explain_shortfall(file: &CheckedFile<'_>, event: &SampledEvent<'_>, row: &Balance, period: u64) -> Cause {
    let contents = file.contents;
    let missing_samples = row.deficit() / period;
    let thread_count =
        contents.births.map(|births| births.threads.saturating_add(contents.profile.threads.len() as u64));
    match thread_count {
        _ if file.has_caveat(&["throttled", "not watched", "buffer was full"]) => Cause::Reported,
        // Each thread leaves up to a period unsampled on each CPU that it has run on.
        Some(threads) if threads >= missing_samples / 4 => Cause::ShortThreads,
        _ if row.measured == 0 => Cause::OtherClock,
        None if !contents.begin.is_per_cpu => Cause::ShortThreads,
        _ if event.is_clock && matches!(event.level, Level::User | Level::Kernel) => Cause::TickAccounting,
        _ => Cause::DelayedSamples,
    }
}

/// Returns the warning for a group of findings with the same cause.
pub fn describe(group: &[Finding<Cause>], files: &[MergedFile]) -> String {
    let file = &files[group[0].file].contents;
    let Some(event) = SampledEvent::of(file) else { return String::new() };
    let (unit, counted) = match event.level {
        _ if !event.is_clock => (Unit::Events, event.name),
        Level::User => (Unit::Nanoseconds, "user time"),
        Level::Kernel => (Unit::Nanoseconds, "system time"),
        _ if file.begin.is_per_cpu => (Unit::Nanoseconds, "user time"),
        _ => (Unit::Nanoseconds, "CPU time"),
    };
    let explanation = match group[0].cause {
        Cause::Reported => "the cause is given above",
        Cause::ShortThreads => {
            let births = group.iter().filter_map(|finding| files[finding.file].contents.births);
            let started = match births.map(|births| births.threads).max() {
                Some(threads @ 2..) => format!(" ({} were started)", count(threads)),
                _ => String::new(),
            };
            &format!(
                "the likely cause is threads{started} that each ran for less than a period, which starts anew \
                 in every thread; shares are biased towards the others, so sample more often with -F or -c"
            )
        }
        Cause::OtherClock => {
            "the likely cause is threads that each ran for less than a period, or a clock that differs \
             from the kernel's, as in a time namespace"
        }
        Cause::TickAccounting => {
            "the likely cause is that the kernel, which splits CPU time by its ticks, has taken system time \
             for user time or the reverse"
        }
        Cause::DelayedSamples => {
            "the likely cause is a rate that the kernel or the host cannot keep up; sample less often"
        }
        Cause::DoubleSamples => "the likely cause is threads that were sampled twice, or not counted",
    };
    let (measured, expected) = (finding::total_measured(group), finding::total_expected(group));
    format!(
        "samples stand for {} against {} of {counted} ({}) in {}; {explanation}",
        amount(measured, unit),
        amount(expected, unit),
        percent(measured, expected),
        finding::describe_processes(group, files)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_that_fell_in_a_mode_prove_some_time_there() {
        let least_ms = |mode_ms: u64, busy_ms: u64| {
            least_time_in_mode(mode_ms * 1_000_000, busy_ms * 1_000_000) / 1_000_000
        };
        assert_eq!(least_ms(0, 400), 0);
        assert_eq!(least_ms(140, 400), 68);
        assert_eq!(least_ms(400, 400), 326);
        assert_eq!(least_ms(0, 0), 0);
    }
}
