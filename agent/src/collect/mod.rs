//! Measures a process tree, from inside it or from outside, or whole CPUs, and turns what it finds
//! into frames. It knows nothing of sessions, commands or files.

mod attach;
pub mod code;
pub mod cpus;
pub mod interner;
mod kit;
mod ledger;
mod off_cpu;
pub mod per_cpu;
pub mod plan;
mod prepare;
mod proc_files;
mod profiler;
mod ranks;
pub mod record;
mod route;
mod shelf;
pub mod streams;
mod switches;
pub mod tree;
pub mod unwind;
pub mod usage;

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::os::fd::{AsRawFd, RawFd};

use nix::time::ClockId;
use perftap_common::clock;
use perftap_common::metric::OFF_CPU;
use perftap_common::process::Tid;
use perftap_common::recording::frame::{
    Counter, Counts, Frame, Missing, MissingStatus, Profile, Reading, Row, Sampling, Scope, Source, Thread,
};

use self::attach::Founder;
use self::cpus::Watched;
use self::kit::Key;
use self::off_cpu::OffCpu;
use self::plan::Plan;
use self::prepare::Standby;
use self::profiler::Profiler;
use self::ranks::Ranks;
use self::record::{Record, Task};
use self::shelf::Shelf;
pub use self::shelf::spare_descriptors;
use self::streams::{Item, Kind, Streams};
use self::switches::Switches;
use crate::kernel::{Count, Kernel};

/// For what is looked up at every sample. Its seed is fixed, since a `fork` could catch the making of one half done.
type QuickMap<K, V> = HashMap<K, V, foldhash::fast::FixedState>;

/// Where the figures from `/proc` come from.
enum Figures {
    Tree(Box<usage::Meter>),
    Cpus(per_cpu::Meter),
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
            Figures::Cpus(_) => per_cpu::Meter::counters(),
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
    pub fn code(&self) -> Option<&code::Atlas> {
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

    pub fn drain(&mut self) {
        self.drain_until(clock::monotonic_ns());
    }

    fn drain_until(&mut self, horizon_ns: u64) {
        let Self {
            standby,
            streams,
            profiler,
            switches,
            off_cpu,
            start_ns,
            lost_samples,
            lost_departures,
            was_throttled,
            ..
        } = self;
        streams.drain(horizon_ns, |origin, item| match (origin.kind, item) {
            (Kind::Samples, Item::Record(Record::Sample(sample))) if origin.time_ns >= *start_ns => {
                profiler.iter_mut().for_each(|profiler| profiler.sample(&sample, &origin, *start_ns));
            }
            (Kind::Samples, Item::Record(Record::Lost(count))) => *lost_samples += count,
            (Kind::Samples, Item::Record(Record::Throttled)) => *was_throttled = true,
            (Kind::Departures, Item::Record(Record::Sample(sample))) => {
                if let Some((off_cpu, profiler)) = off_cpu.as_mut().zip(profiler.as_mut())
                    && let Some(site) = profiler.site(&sample, &origin)
                {
                    off_cpu.leaves_at(sample.task.tid, site);
                }
            }
            (Kind::Departures, Item::Record(Record::Lost(count))) => *lost_departures += count,
            (Kind::Samples | Kind::Departures, _) => {}
            (Kind::Tracker, Item::Record(record)) => {
                standby.has_changed |= !matches!(record, Record::Switched { .. } | Record::Mapped { .. });
                switches.iter_mut().for_each(|s| s.note(&record, origin.cpu, origin.time_ns >= *start_ns));
                profiler.iter_mut().for_each(|profiler| profiler.note(&record, origin.time_ns));
                if let Some((off_cpu, profiler)) = off_cpu.as_mut().zip(profiler.as_mut()) {
                    off_cpu.note(&record, origin.time_ns);
                    if let Record::Born { task, .. } | Record::Named { task, .. } = record
                        && off_cpu.has_row(task)
                    {
                        profiler.thread_number(task);
                    }
                }
            }
            (Kind::Tracker, Item::Gap) => {
                standby.has_changed = true;
                switches.iter_mut().for_each(|switches| switches.has_lost_records = true);
                profiler.iter_mut().for_each(Profiler::forget_code);
            }
        });
        profiler.iter_mut().for_each(Profiler::end_pass);
        self.drained_until_ns = horizon_ns;
    }

    /// The frames that bring a recording up to now. If `is_last`, they say all that is left to say.
    pub fn checkpoint(&mut self, is_last: bool) -> Vec<Frame> {
        let now_ns = clock::monotonic_ns();
        let counts = self.shelf.read();
        let span_ns = clock::monotonic_ns() - now_ns;
        let figures = match &mut self.figures {
            Figures::Tree(meter) => {
                let mut figures = meter.read(&self.helpers, is_last);
                for founder in self.founders.iter_mut().filter(|_| is_last) {
                    let now = tree::read_thread_stat(self.kernel, founder.pid, founder.tid);
                    let Some(now) = now.filter(|now| now.id == founder.stat.id) else { continue };
                    figures.extend(meter.of_thread(founder, &now));
                    self.has_named_founders &= now.name == founder.stat.name;
                    founder.stat.name = now.name;
                }
                figures
            }
            Figures::Cpus(meter) => meter.read(),
        };
        self.drain_until(now_ns);

        self.off_cpu
            .iter_mut()
            .for_each(|off_cpu| off_cpu.settle(now_ns, |task| run_delay_ns(self.kernel, task)));

        let mut withdrawn = Vec::new();
        let mut readings = self.perf_readings(counts, &mut withdrawn);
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
        let profile = self.take_profile().map(Frame::Profile);
        profile.into_iter().chain(self.plan.caveats.drain(..).map(Frame::Caveat)).collect()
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
        counts: shelf::Readings,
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
            let online =
                cpus::choose(self.kernel, self.founders.iter().map(|founder| (founder.pid, founder.tid)));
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
                matches!(&self.figures, Figures::Tree(meter) if meter.has_lost_root()),
                "the process was gone before /proc could be read a last time, so user and system time, \
                 I/O and memory lack up to one flush interval",
            ),
        ];
        let of_code = self.code().map(code::Atlas::caveats).unwrap_or_default();
        caveats.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into()).chain(of_code).collect()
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
