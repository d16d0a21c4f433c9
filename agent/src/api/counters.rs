//! Counts events with no agent. An *interval* lasts from a call of `enable` to the matching `disable`.

use std::collections::BTreeSet;
use std::hint::black_box;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::resource::{UsageWho, getrusage};
use perftap_common::cpus::Cpus;
use perftap_common::event::EventCode;
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{Reading, Source};
use perftap_common::sort;
use perftap_common::spec::Spec;

use super::error::Error;
use super::event_names;
use crate::kernel::counter_page::{self, CounterPage};
use crate::kernel::explain::{self, Attempt};
use crate::kernel::job_table::JobTableEvent;
use crate::kernel::{self, Attr, EVERY_THREAD, Kernel, Linux, current_tid};
use crate::perf::per_cpu::{self, PerCpuError};
use crate::perf::plan::{Plan, PlannedCounter};
use crate::proc::tasks::{read_thread_stat, threads_of};
use crate::runtime::isolation::is_perftaps;

/// Opening starts over if a thread is created meanwhile, and gives up after this long.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);

/// This stands for the count of a pinned event that has found no free counter.
const LOST: kernel::Count = kernel::Count { value: 0, enabled_ns: u64::MAX, running_ns: 0 };

/// A set of events that are counted between [`enable`](Self::enable) and [`disable`](Self::disable).
///
/// ```
/// use perftap_agent::Counters;
///
/// let mut counters = Counters::for_thread(&["page-faults", "instructions"])?;
/// counters.enable()?;
/// let pages = std::hint::black_box(vec![1_u8; 64 << 20]);
/// let counts = counters.disable()?;
///
/// assert!(counts.get("page-faults")? > 0);
/// match counts.get("instructions") {
///     Ok(instructions) => println!("{instructions} instructions"),
///     Err(why) => println!("{why}"),
/// }
/// # Ok::<(), perftap_agent::Error>(())
/// ```
///
/// Calls of `enable` and `disable` can be nested, and each pair returns its own counts.
///
/// Events have the same names as in `perftap start -e`. If this machine cannot count one, opening the set
/// still succeeds, and [`Counts::get`] returns the reason for that event.
#[derive(Debug)]
pub struct Counters {
    process: Pid,
    scope: Scope,
    counters: Vec<EventCounter>,
    /// The values at the start of each open interval, outermost first.
    baselines: Vec<Vec<kernel::Count>>,
}

/// Whose events a set counts.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Scope {
    Thread(Tid),
    Process,
    Cpu(u32),
}

#[derive(Debug)]
struct EventCounter {
    /// The name as the caller has spelled it.
    given_name: String,
    /// The name that reports use.
    canonical_name: String,
    is_user_only: bool,
    may_be_multiplexed: bool,
    source: Result<CountSource, Unavailable>,
}

/// The reason that an event cannot be counted.
#[derive(Debug)]
struct Unavailable(String);

#[derive(Debug)]
enum CountSource {
    /// Each thread has one perf event for each kind of core.
    Perf(Vec<Vec<JobTableEvent>>),
    /// A thread's hardware event, which that thread reads in user space whenever it can.
    Mapped(JobTableEvent, CounterPage),
    /// Context switches come from `getrusage`, because perf's count of them is 0 for an ordinary user.
    Rusage,
}

/// The counts between one call of [`Counters::enable`] and the matching [`Counters::disable`].
#[derive(Clone, Debug, PartialEq)]
pub struct Counts(Vec<Count>);

/// The count of one event.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Count {
    /// The name that the caller gave for the event.
    pub name: String,
    /// The count, or the reason that there is none. Clocks count nanoseconds.
    pub value: Result<u64, Error>,
    /// The share of the time in which the event was counted. It is below 1 if the event was multiplexed with
    /// others on the PMU, and the value is then an estimate for the whole time.
    pub share_of_time: f64,
    /// Whether events in the kernel are left out, because this user is not allowed to count them.
    pub is_user_only: bool,
    canonical_name: String,
}

impl Counts {
    /// Returns the count of an event. `name` can be the name that it was opened with, or the one that
    /// perftap's reports use for it.
    pub fn get(&self, name: &str) -> Result<u64, Error> {
        let count = self.0.iter().find(|count| count.name == name || count.canonical_name == name);
        let absent = || Error::UnknownEvent(format!("{name:?} was not counted; add it to the set"));
        count.ok_or_else(absent)?.value.clone()
    }

    /// Returns the counts in the order in which the events were named.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Count> {
        self.0.iter()
    }
}

impl Counters {
    /// Opens counters for the calling thread alone. Only that thread can enable and disable them.
    ///
    /// Where the kernel allows it, hardware events are read in user space, with no system call.
    pub fn for_thread(names: &[impl AsRef<str>]) -> Result<Self, Error> {
        Self::open(names, Scope::Thread(current_tid()), true)
    }

    pub(super) fn for_thread_without_pages(names: &[&str]) -> Result<Self, Error> {
        Self::open(names, Scope::Thread(current_tid()), false)
    }

    /// Opens counters for every thread of this process, including threads that are created later. Before
    /// Linux 5.13, they also count child processes that are created later.
    pub fn for_process(names: &[impl AsRef<str>]) -> Result<Self, Error> {
        Self::open(names, Scope::Process, false)
    }

    /// Opens counters for all that runs on one CPU, in any process. Any thread can enable and disable them.
    ///
    /// This needs root, `CAP_PERFMON`, or `kernel.perf_event_paranoid` at 0, and otherwise fails with
    /// [`Error::Unavailable`]. The clocks of a CPU count its idle time too.
    pub fn for_cpu(names: &[impl AsRef<str>], cpu: u32) -> Result<Self, Error> {
        Self::open(names, Scope::Cpu(cpu), false)
    }

    fn open(names: &[impl AsRef<str>], scope: Scope, wants_pages: bool) -> Result<Self, Error> {
        let spec = Spec { counters: event_names::parse(names)?, rate: None, ..Spec::default() };
        let cpus = if let Scope::Cpu(cpu) = scope { Some(check_cpu(cpu)?) } else { None };
        let mut plan = Plan::new(&Linux, &spec, cpus.as_ref());
        plan.trials.clear();
        let may_map = wants_pages
            && plan.counters.iter().any(|planned| planned.code.needs_pmu_counter())
            && counter_page::is_offered(&Linux);
        let list_threads = || match scope {
            Scope::Thread(tid) => [tid].into(),
            Scope::Process => program_threads(),
            Scope::Cpu(_) => [EVERY_THREAD].into(),
        };
        let began = Instant::now();
        loop {
            let threads = list_threads();
            let mut counters = Vec::new();
            for (planned, name) in plan.counters.iter().zip(names) {
                counters.push(EventCounter {
                    given_name: name.as_ref().into(),
                    canonical_name: planned.counter.name.clone(),
                    is_user_only: planned.counter.source == Ok(Source::PerfUserOnly),
                    may_be_multiplexed: planned.may_be_multiplexed,
                    source: match may_map.then(|| CountSource::open_mapped(planned)).flatten() {
                        Some(source) => Ok(source),
                        None => CountSource::open(planned, &threads, scope),
                    },
                });
            }
            // A thread that was created meanwhile may or may not have inherited the events, and nothing
            // tells which.
            if list_threads().is_subset(&threads) {
                let mut set = Self { process: Pid::current(), scope, counters, baselines: Vec::new() };
                set.warm_up()?;
                return Ok(set);
            }
            if began.elapsed() > OPEN_TIMEOUT {
                let why = "threads kept starting while the counters opened; open them at a quieter moment";
                return Err(Error::System(why.into()));
            }
        }
    }

    /// Counts an empty interval. A first call can fault its own code in, which the caller's first interval must
    /// not count. `black_box` keeps the compiler from running an inlined copy of that code instead.
    fn warm_up(&mut self) -> Result<(), Error> {
        black_box(Self::enable as fn(&mut Self) -> Result<(), Error>)(self)?;
        black_box(Self::disable as fn(&mut Self) -> Result<Counts, Error>)(self).map(drop)
    }

    /// Begins to count.
    pub fn enable(&mut self) -> Result<(), Error> {
        // Every allocation comes before the read, so that none is counted.
        self.baselines.reserve(1);
        let mut counts = self.allocate_values();
        self.read(&mut counts)?;
        self.baselines.push(counts);
        Ok(())
    }

    /// Returns what has been counted since the latest call of [`enable`](Self::enable) that has not been
    /// matched yet.
    pub fn disable(&mut self) -> Result<Counts, Error> {
        let unbalanced = || Error::Misuse("the counters are not enabled; call enable first".into());
        let mut counts = self.baselines.pop().ok_or_else(unbalanced)?;
        // The baselines move to the second half, and the new values are read into the first.
        let half = counts.len() / 2;
        counts.copy_within(..half, half);
        if let Err(error) = self.read(&mut counts) {
            // A call from the wrong thread must not end the interval, or the next would get the outer one's counts.
            self.baselines.push(counts);
            return Err(error);
        }
        let (now, then) = counts.split_at(half);
        let mut pairs = now.iter().zip(then);
        let mut results = Vec::with_capacity(self.counters.len());
        for counter in &self.counters {
            let value_count = counter.source.as_ref().map_or(0, CountSource::value_count);
            let is_lost = pairs.clone().take(value_count).any(|(now, _)| *now == LOST);
            let own_pairs = pairs.by_ref().take(value_count);
            let readings: Vec<Reading> =
                own_pairs.map(|(now, then)| now.since(*then, counter.may_be_multiplexed)).collect();
            results.push(counter.sum((!is_lost).then_some(&readings)));
        }
        Ok(Counts(results))
    }

    fn sources(&self) -> impl Iterator<Item = &CountSource> {
        self.counters.iter().filter_map(|counter| counter.source.as_ref().ok())
    }

    /// Returns the perf events that are read with a system call.
    pub(super) fn events(&self) -> impl Iterator<Item = &JobTableEvent> {
        let by_source = self.sources().filter_map(|source| match source {
            CountSource::Perf(threads) => Some(threads),
            CountSource::Mapped(..) | CountSource::Rusage => None,
        });
        by_source.flatten().flatten()
    }

    /// Returns whether the calling thread may use this set.
    fn is_callers(&self) -> bool {
        // A page knows its thread without a system call.
        for source in self.sources() {
            if let CountSource::Mapped(_, page) = source {
                return page.is_callers();
            }
        }
        self.process == Pid::current() && !matches!(self.scope, Scope::Thread(tid) if tid != current_tid())
    }

    /// Allocates room for the values at both ends of an interval. It is not filled with zeros, so that its
    /// pages are touched now and `disable` causes no page fault.
    fn allocate_values(&self) -> Vec<kernel::Count> {
        let values: usize = self.sources().map(CountSource::value_count).sum();
        vec![kernel::Count { value: 1, ..kernel::Count::default() }; 2 * values]
    }

    /// Reads every source into the start of `counts`.
    fn read(&self, counts: &mut [kernel::Count]) -> Result<(), Error> {
        if !self.is_callers() {
            return Err(Error::Misuse(
                "these counters are another thread's or process's; open a set here".into(),
            ));
        }
        let closed =
            || Error::Misuse("the program has closed the counters' descriptors; open a new set".into());
        let mut outputs = counts.iter_mut();
        for source in self.sources() {
            match source {
                CountSource::Rusage => {
                    if let Some(output) = outputs.next() {
                        output.value = self.context_switches();
                    }
                }
                CountSource::Mapped(event, page) => {
                    if let Some(output) = outputs.next() {
                        let read_by_call = || read_all_cores(std::slice::from_ref(event));
                        *output = page.read().or_else(read_by_call).ok_or_else(closed)?;
                    }
                }
                CountSource::Perf(threads) => {
                    for (events, output) in threads.iter().zip(&mut outputs) {
                        *output = read_all_cores(events).ok_or_else(closed)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn context_switches(&self) -> u64 {
        let usage = getrusage(if self.scope == Scope::Process {
            UsageWho::RUSAGE_SELF
        } else {
            UsageWho::RUSAGE_THREAD
        });
        usage.map_or(0, |usage| {
            (usage.voluntary_context_switches() + usage.involuntary_context_switches()) as u64
        })
    }
}

/// Returns the set of this one CPU, if it is online and this user may measure it.
fn check_cpu(cpu: u32) -> Result<BTreeSet<u32>, Error> {
    per_cpu::resolve(&Linux, &Cpus::Listed([cpu].into())).map_err(|error| match error {
        PerCpuError::Offline(_) => Error::Setting(error.to_string()),
        _ => Error::Unavailable { event: format!("CPU {cpu}"), why: error.to_string() },
    })
}

/// Reads one thread's events for each kind of core as one count. Returns `None` if the job has closed one,
/// and [`LOST`] if the kernel has turned one off.
fn read_all_cores(events: &[JobTableEvent]) -> Option<kernel::Count> {
    let mut sum: Option<kernel::Count> = None;
    for event in events {
        let count = match Linux.read_event(event.get()?) {
            Err(Errno::ENODATA) => return Some(LOST),
            outcome => outcome.ok()?,
        };
        sum = Some(sum.map_or(count, |sum| sum.with_other_core(count)));
    }
    sum
}

impl EventCounter {
    /// Adds up the readings of all threads, which are `None` if the kernel has turned the event off.
    fn sum(&self, readings: Option<&[Reading]>) -> Count {
        let (is_lost, readings) = (readings.is_none(), readings.unwrap_or_default());
        let (mut enabled, mut running) = (0, 0);
        for (enabled_ns, running_ns) in readings.iter().filter_map(|reading| reading.shared) {
            enabled += enabled_ns;
            running += running_ns;
        }
        let value = readings.iter().map(|reading| reading.estimate()).sum();
        let value = match &self.source {
            Err(Unavailable(why)) => Err(why.clone()),
            Ok(_) if is_lost => Err(explain::LOST_PINNED.into()),
            Ok(_) if enabled > 0 && running == 0 && value == 0 => Err(Reading::NEVER_SCHEDULED.into()),
            Ok(_) => Ok(value),
        };
        Count {
            name: self.given_name.clone(),
            value: value.map_err(|why| Error::Unavailable { event: self.given_name.clone(), why }),
            share_of_time: if enabled == 0 { 1.0 } else { running as f64 / enabled as f64 },
            is_user_only: self.is_user_only,
            canonical_name: self.canonical_name.clone(),
        }
    }
}

impl CountSource {
    /// Opens an event that the calling thread can read in user space, if this is such an event.
    fn open_mapped(planned: &PlannedCounter) -> Option<Self> {
        let mut attr = *planned.attrs.as_ref()?.attr();
        attr.set_inherit(0);
        if !counter_page::request_access(&Linux, &mut attr) {
            return None;
        }
        let event = Linux.open_event(&attr, current_tid(), None).ok()?;
        let page = CounterPage::map(event.as_fd())?;
        Some(Self::Mapped(JobTableEvent::new(event)?, page))
    }

    fn open(planned: &PlannedCounter, threads: &BTreeSet<Tid>, scope: Scope) -> Result<Self, Unavailable> {
        let with_later_threads = scope == Scope::Process;
        let (cpu, attempt) = match scope {
            Scope::Cpu(cpu) => (Some(cpu), Attempt::WholeCpu),
            Scope::Thread(_) | Scope::Process => (None, Attempt::OwnUserCode),
        };
        let attrs = match (&planned.counter.source, &planned.attrs) {
            (Err(missing), _) => return Err(Unavailable(missing.why.clone())),
            (Ok(_), Some(attrs)) => attrs,
            (Ok(_), None) if planned.code == EventCode::CONTEXT_SWITCHES => return Ok(Self::Rusage),
            (Ok(_), None) => return Err(Unavailable(explain::hidden_kernel(&Linux, planned.code).why)),
        };
        if with_later_threads && attrs.attr().pinned() != 0 {
            let why = "the kernel does not say when a later thread loses a pinned counter; leave out :D, or \
                       count one thread";
            return Err(Unavailable(why.into()));
        }
        let open = |mut attr: Attr, tid: Tid| {
            attr.set_inherit(with_later_threads.into());
            let mut without_children = attr;
            without_children.set_inherit_thread(with_later_threads.into());
            // Kernels before 5.13 refuse `inherit_thread`.
            let event =
                Linux.open_event(&without_children, tid, cpu).or_else(|_| Linux.open_event(&attr, tid, cpu));
            JobTableEvent::new(event?).ok_or(Errno::ENOTTY)
        };
        let mut events_by_thread = Vec::new();
        for tid in threads {
            match attrs.for_cpu(cpu).map(|attr| open(*attr, *tid)).collect() {
                Ok(events) => events_by_thread.push(events),
                // A thread that has ended has nothing to count.
                Err(Errno::ESRCH) => {}
                Err(errno) => {
                    return Err(Unavailable(explain::refusal(&Linux, errno, planned.code, attempt).why));
                }
            }
        }
        Ok(Self::Perf(events_by_thread))
    }

    /// Returns the number of values that one read yields.
    fn value_count(&self) -> usize {
        match self {
            Self::Perf(threads) => threads.len(),
            Self::Mapped(..) | Self::Rusage => 1,
        }
    }
}

/// Returns the threads of this process, other than an agent's.
fn program_threads() -> BTreeSet<Tid> {
    let threads = threads_of(&Linux, Pid::current()).into_iter();
    let is_agent_thread =
        |tid: &Tid| read_thread_stat(&Linux, Pid::current(), *tid).is_some_and(|stat| is_perftaps(&stat));
    sort::set_of(threads.filter(|tid| !is_agent_thread(tid)).chain([current_tid()]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disable_from_another_thread_leaves_the_interval_open() {
        let mut counters = Counters::for_thread(&["page-faults"]).unwrap();
        counters.enable().unwrap();
        let elsewhere = std::thread::scope(|scope| scope.spawn(|| counters.disable()).join().unwrap());
        assert!(matches!(elsewhere, Err(Error::Misuse(_))), "{elsewhere:?}");

        assert!(counters.disable().is_ok());
        assert!(matches!(counters.disable(), Err(Error::Misuse(_))));
    }
}
