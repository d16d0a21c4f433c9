//! Measures a process tree, from inside it or from outside, or whole CPUs, and turns what it finds
//! into frames. It knows nothing of sessions, commands or files.

mod drain;
mod lineage;
mod off_cpu;
mod other_agents;
mod pacing;
mod prepare;
mod profiler;
mod reopen;
mod switches;
pub mod usage;
pub mod usage_accounting;

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::os::fd::{AsRawFd, RawFd};

use nix::time::ClockId;
use perftap_common::clock;
use perftap_common::metric::OFF_CPU;
use perftap_common::process::Tid;
use perftap_common::recording::frame::{
    Births, Counter, Counts, Frame, MachineTime, Missing, MissingStatus, Profile, Reading, Row, Sampling,
    Scope, Source, Thread,
};

use crate::kernel::{Count, Kernel};
use crate::perf::attach::Founder;
use crate::perf::descriptor_pool::Shelf;
pub use crate::perf::descriptor_pool::spare_descriptors;
use crate::perf::event_set::Key;
use crate::perf::plan::Plan;
use crate::perf::record::Task;
use crate::perf::ring_cpus::Watched;
use crate::perf::streams::Streams;
use crate::proc::ranks::Ranks;
use lineage::Lineage;
use off_cpu::OffCpu;
use other_agents::Ancestor;
use pacing::Pacing;
use prepare::Standby;
use profiler::Profiler;
use switches::Switches;

/// Where the figures from `/proc` come from.
enum Figures {
    Tree(Box<usage::Meter>),
    Cpus(crate::perf::per_cpu::Meter),
}

/// A sample, by its number in the recording.
pub struct Sampled {
    pub number: u64,
    pub tid: Tid,
    pub time_ns: u64,
}

pub struct Collector {
    kernel: &'static dyn Kernel,
    /// The end of time until the window has begun.
    pub start_ns: u64,
    pub start_unix_ns: u64,
    pub start_span_ns: u64,
    plan: Plan,
    standby: Standby,
    watched: Watched,
    shelf: Shelf,
    /// The threads that were there at the start; none in a per-CPU window.
    founders: Vec<Founder>,
    /// What each row of the shelf's keys stands for.
    scopes: Vec<Scope>,
    streams: Streams,
    /// Present if a tree has trackers.
    lineage: Option<Lineage>,
    /// Whether every founder has them, so that no birth goes unreported.
    has_all_trackers: bool,
    written_births: Option<Births>,
    machine_time_before: Option<MachineTime>,
    pacing: Option<Pacing>,
    profiler: Option<Profiler>,
    switches: Option<Switches>,
    off_cpu: Option<OffCpu>,
    lost_departures: u64,
    ranks: Ranks,
    figures: Figures,
    /// The agent's threads, besides the one that calls [`Collector::checkpoint`].
    helpers: Vec<Tid>,
    baseline: HashMap<Key, Count>,
    written: HashMap<(Scope, usize), Reading>,
    drained_until_ns: u64,
    lost_samples: u64,
    agent_cpu_before_ns: u64,
    was_throttled: bool,
    has_named_founders: bool,
}

impl Collector {
    pub fn counters(&self) -> Vec<Counter> {
        let figures = match &self.figures {
            Figures::Tree(meter) => meter.counters().collect(),
            Figures::Cpus(_) => crate::perf::per_cpu::Meter::counters(),
        };
        self.plan.counters.iter().map(|planned| planned.counter.clone()).chain(figures).collect()
    }

    pub fn sampling(&self) -> Option<Sampling> {
        self.plan.sampling.clone()
    }

    /// Each becomes readable when its ring wants draining. They live as long as the collector.
    pub fn ring_descriptors(&self) -> Vec<RawFd> {
        self.streams.iter().map(|stream| stream.fd().as_raw_fd()).collect()
    }

    /// Keeps a new thread's use of time and I/O out of the job's figures.
    pub fn enlist(&mut self, helper: Tid) {
        self.helpers.push(helper);
    }

    /// `None` unless stacks are sampled.
    pub fn code(&self) -> Option<&crate::code::Atlas> {
        self.profiler.as_ref().map(Profiler::code)
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The samples since the last call, and a time before which no more will come.
    pub fn take_sampled(&mut self) -> (Vec<Sampled>, u64) {
        let sampled = self.profiler.as_mut().map(|profiler| std::mem::take(&mut profiler.sampled));
        (sampled.unwrap_or_default(), self.drained_until_ns)
    }

    /// The frames that bring a recording up to now. If `is_last`, they say all that is left to say.
    pub fn checkpoint(&mut self, is_last: bool) -> Vec<Frame> {
        let now_ns = clock::monotonic_ns();
        let counts = self.shelf.read();
        let span_ns = clock::monotonic_ns() - now_ns;
        self.drain_until(now_ns);
        let figures = match &mut self.figures {
            Figures::Tree(meter) => {
                meter.announce(self.lineage.iter().flat_map(Lineage::processes));
                let mut figures = meter.read(&self.helpers, is_last);
                for founder in self.founders.iter_mut().filter(|_| is_last) {
                    let now = crate::proc::tree::read_thread_stat(self.kernel, founder.pid, founder.tid);
                    let Some(now) = now.filter(|now| now.id == founder.stat.id) else { continue };
                    figures.extend(meter.of_thread(founder, &now));
                    self.has_named_founders &= now.name == founder.stat.name;
                    founder.stat.name = now.name;
                }
                figures
            }
            Figures::Cpus(meter) => meter.read(),
        };

        self.off_cpu
            .iter_mut()
            .for_each(|off_cpu| off_cpu.settle(now_ns, |task| run_delay_ns(self.kernel, task)));

        let mut withdrawn = Vec::new();
        let mut readings = self.perf_readings(counts, &mut withdrawn);
        self.subtract_other_agents(&mut readings);
        readings.extend(self.switch_readings(is_last, &mut withdrawn));
        let first_figure = self.plan.counters.len();
        readings.extend(
            figures.into_iter().map(|(scope, at, value)| (scope, first_figure + at, Reading::exact(value))),
        );
        readings.retain(|(scope, counter, reading)| {
            self.written.insert((*scope, *counter), *reading) != Some(*reading)
        });
        let counts = Counts {
            elapsed_ns: now_ns - self.start_ns,
            span_ns,
            lost_samples: self.lost_samples,
            agent_cpu_ns: cpu_ns(&self.helpers).saturating_sub(self.agent_cpu_before_ns),
            rows: readings
                .into_iter()
                .map(|(scope, at, reading)| Row { scope, counter: at as u32, reading })
                .collect(),
            withdrawn,
        };

        let mut frames = self.take_news();
        frames.push(Frame::Counts(counts));
        if let Some(births) = self.lineage.as_ref().filter(|_| self.has_all_trackers).map(Lineage::births)
            && self.written_births.replace(births) != Some(births)
        {
            frames.push(Frame::Births(births));
        }
        if let Some(then) = self.machine_time_before.filter(|_| is_last) {
            frames.extend(crate::proc::machine_time::since(self.kernel, then).map(Frame::MachineTime));
        }
        frames.extend(
            self.off_cpu.as_mut().map(OffCpu::take_waits).filter(|waits| !waits.is_empty()).map(Frame::Waits),
        );
        if let Figures::Tree(meter) = &self.figures {
            frames.extend(
                Some(self.ranks.news(meter.descendants()))
                    .filter(|ranks| !ranks.is_empty())
                    .map(Frame::Ranks),
            );
        }
        frames
    }

    /// For a flight recorder, just after a checkpoint: memory is then given as it is at the next, and
    /// with `is_crowded` the tables begin anew.
    pub fn forget_past(&mut self, is_crowded: bool) {
        if let Figures::Tree(meter) = &mut self.figures {
            meter.forget_peak();
        }
        if is_crowded {
            self.profiler.iter_mut().for_each(Profiler::begin_new_tables);
            self.off_cpu.iter_mut().for_each(OffCpu::forget_sites);
        }
    }

    /// The threads, samples and caveats that the recording does not have yet.
    pub fn take_news(&mut self) -> Vec<Frame> {
        let profile = self.take_profile();
        if let Some(lineage) = &mut self.lineage {
            lineage.note_listed(profile.as_ref().map_or(&[], |profile| &profile.threads));
        }
        profile
            .map(Frame::Profile)
            .into_iter()
            .chain(self.plan.caveats.drain(..).map(Frame::Caveat))
            .collect()
    }

    fn take_profile(&mut self) -> Option<Profile> {
        let is_first = !std::mem::replace(&mut self.has_named_founders, true);
        let profile = match &mut self.profiler {
            Some(profiler) => profiler.take(),
            None if is_first => {
                let thread = |f: &Founder| Thread { pid: f.pid, tid: f.tid, name: f.stat.name.clone() };
                Profile { threads: self.founders.iter().map(thread).collect(), ..Profile::default() }
            }
            None => return None,
        };
        (profile != Profile::default()).then_some(profile)
    }

    fn withdraw(&mut self, counter: usize, why: String, withdrawn: &mut Vec<(u32, Missing)>) {
        let source = &mut self.plan.counters[counter].counter.source;
        if source.is_ok() {
            let missing = Missing { status: MissingStatus::NotCounted, why };
            *source = Err(missing.clone());
            withdrawn.push((counter as u32, missing));
        }
    }

    fn perf_readings(
        &mut self,
        counts: crate::perf::descriptor_pool::Readings,
        withdrawn: &mut Vec<(u32, Missing)>,
    ) -> Vec<(Scope, usize, Reading)> {
        let mut readings = Vec::new();
        for (key @ (founder, counter), count) in counts {
            let (Ok(now), Some(then)) = (count, self.baseline.get(&key)) else {
                self.withdraw(counter, "the kernel failed a read of the counter".into(), withdrawn);
                continue;
            };
            let reading = now.since(*then, self.plan.counters[counter].may_take_turns);
            readings.push((self.scopes[founder], counter, reading));
        }
        readings
    }

    /// Takes what other agents' threads have added to inherited counters out of the job's rows.
    fn subtract_other_agents(&self, readings: &mut [(Scope, usize, Reading)]) {
        let Figures::Tree(meter) = &self.figures else { return };
        for (ancestor, events) in meter.other_agents.events() {
            let is_ancestor = |scope: Scope| match ancestor {
                Ancestor::Row(row) => self.scopes.get(row) == Some(&scope),
                Ancestor::Process(founder) => matches!(scope, Scope::Thread(pid, _) if pid == founder),
            };
            for (counter, planned) in self.plan.counters.iter().enumerate() {
                let count =
                    planned.opener.as_ref().and_then(|opener| events.count_of(planned.code, opener.attr()));
                let rows = readings.iter_mut().filter(|(scope, at, _)| *at == counter && is_ancestor(*scope));
                if let Some((count, (_, _, reading))) =
                    count.zip(rows.max_by_key(|(_, _, reading)| reading.value))
                {
                    reading.value = reading.value.saturating_sub(count);
                }
            }
        }
    }

    /// Names the counters from which other agents' threads cannot be subtracted, if those did much.
    fn other_agents_caveat(&self) -> Option<String> {
        const NEGLIGIBLE_MS: u64 = 10;
        let Figures::Tree(meter) = &self.figures else { return None };
        let (_, events) = meter.other_agents.events().next()?;
        let cpu_ms = meter.other_agents.events().map(|(_, events)| events.cpu_ns).sum::<u64>() / 1_000_000;
        let mut names = Vec::new();
        for planned in self.plan.counters.iter().filter(|planned| planned.counter.source.is_ok()) {
            if planned
                .opener
                .as_ref()
                .is_some_and(|opener| events.count_of(planned.code, opener.attr()).is_none())
            {
                names.push(planned.counter.name.as_str());
            }
        }
        (cpu_ms >= NEGLIGIBLE_MS && !names.is_empty()).then(|| {
            format!(
                "{}: {cpu_ms} ms of work by agents that began in the window is included; open the window \
                 after they have begun",
                names.join(", ")
            )
        })
    }

    fn switch_readings(
        &mut self,
        is_last: bool,
        withdrawn: &mut Vec<(u32, Missing)>,
    ) -> Vec<(Scope, usize, Reading)> {
        let Some(switches) = &self.switches else { return Vec::new() };
        let mut readings = Vec::new();
        let mut derived = Vec::new();
        for (counter, planned) in self.plan.counters.iter().enumerate() {
            if planned.counter.source != Ok(Source::SwitchRecords) {
                continue;
            }
            derived.push(counter);
            if let Some((off_cpu, at)) =
                self.off_cpu.as_ref().zip(OFF_CPU.iter().position(|name| *name == planned.counter.name))
            {
                readings.extend(off_cpu.rows().map(|(task, times)| {
                    (Scope::Thread(task.pid, task.tid), counter, Reading::exact(times[at]))
                }));
            } else {
                let counts = switches.counts(planned.code).enumerate();
                readings.extend(
                    counts.map(|(founder, count)| (self.scopes[founder], counter, Reading::exact(count))),
                );
            }
        }
        let why = if switches.has_lost_records {
            "the job switched faster than its records could be read; raise `ulimit -l`, or measure as root"
        } else if is_last && self.has_left_watched_cpus() {
            "the job moved to CPUs that were not watched; open the window after it has bound itself"
        } else {
            return readings;
        };
        derived.into_iter().for_each(|counter| self.withdraw(counter, why.into(), withdrawn));
        Vec::new()
    }

    fn has_left_watched_cpus(&self) -> bool {
        self.watched.is_narrowed && {
            let online = crate::perf::ring_cpus::choose(
                self.kernel,
                self.founders.iter().map(|founder| (founder.pid, founder.tid)),
            );
            online.cpus.iter().any(|cpu| !self.watched.cpus.contains(cpu))
        }
    }

    pub fn last_caveats(&self) -> Vec<String> {
        let caveats = [
            (
                self.lost_departures > 0,
                "threads switched faster than their stacks could be read, so some blocked time has none",
            ),
            (self.was_throttled, "the kernel throttled sampling for a while; lower the rate with -F or -c"),
            (
                self.streams.owes_lost_samples(),
                "a sample buffer was full at the end, so more samples may be lost than are counted",
            ),
            (
                self.profiler.as_ref().is_some_and(Profiler::has_forgotten_code),
                "news of loaded code came faster than it could be read, so some samples have no names",
            ),
            (
                self.plan.sampler.is_some() && self.has_left_watched_cpus(),
                "the job moved to CPUs that were not watched, and has no samples from there",
            ),
            (
                self.lineage
                    .as_ref()
                    .is_some_and(|lineage| lineage.has_lost_records && lineage.births().threads > 0),
                "news of threads came faster than it could be read, so there may have been more than are counted",
            ),
            (
                matches!(&self.figures, Figures::Tree(meter) if meter.has_lost_root()),
                "the process was gone before /proc could be read a last time, so user and system time, \
                 I/O and memory lack up to one flush interval",
            ),
        ];
        let of_code = self.code().map(crate::code::Atlas::caveats).unwrap_or_default();
        let texts = caveats.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into());
        texts.chain(self.other_agents_caveat()).chain(of_code).collect()
    }
}

/// For how long the thread has been ready to run but has had no CPU, in all its life.
fn run_delay_ns(kernel: &dyn Kernel, Task { pid, tid }: Task) -> Option<u64> {
    kernel.read_text(&format!("/proc/{pid}/task/{tid}/schedstat")).ok()?.split(' ').nth(1)?.parse().ok()
}

/// The CPU time of the calling thread and of `helpers`.
fn cpu_ns(helpers: &[Tid]) -> u64 {
    // The kernel's encoding of a thread's CPU clock, which pthread_getcpuclockid(3) also returns.
    let clock_of = |tid: &Tid| ClockId::from_raw((!tid.0.cast_signed() << 3) | 6);
    helpers.iter().map(clock_of).chain([ClockId::CLOCK_THREAD_CPUTIME_ID]).filter_map(clock::read).sum()
}
