//! Counting events with no agent.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::resource::{UsageWho, getrusage};
use perftap_common::event::{self, Code, Event};
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{Reading, Source};
use perftap_common::spec::Spec;

use super::error::Error;
use crate::kernel::explain::{self, Attempt};
use crate::kernel::held::Held;
use crate::kernel::{self, Attr, Kernel, Linux, current_tid};
use crate::perf::plan::{Plan, Planned};
use crate::proc::tasks::{read_thread_stat, threads_of};
use crate::runtime::isolation::THREAD_NAME;

/// For how long we start over because threads were born while the events were being opened.
const PATIENCE: Duration = Duration::from_secs(2);

/// A set of events that are counted between [`enable`](Self::enable) and [`disable`](Self::disable).
/// The pairs nest, and each gives its own counts.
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
/// Names are spelled as for `perftap start -e`. An event that this machine lacks is no error until
/// its count is asked for.
#[derive(Debug)]
pub struct Counters {
    process: Pid,
    /// `None` for the whole process.
    thread: Option<Tid>,
    counters: Vec<Counter>,
    /// What each pair that is still open began with.
    open: Vec<Vec<kernel::Count>>,
}

#[derive(Debug)]
struct Counter {
    given: String,
    name: String,
    is_user_only: bool,
    may_take_turns: bool,
    meter: Result<Meter, String>,
}

#[derive(Debug)]
enum Meter {
    /// For each thread, an event for each kind of core.
    Perf(Vec<Vec<Held>>),
    /// The kernel's own counter of context switches says 0 to an ordinary user.
    Usage,
}

/// What one pair of [`Counters::enable`] and [`Counters::disable`] has counted.
#[derive(Clone, Debug, PartialEq)]
pub struct Counts(Vec<Count>);

/// One event's count.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Count {
    /// The event, as it was named.
    pub name: String,
    /// The count, or why there is none. Clocks count nanoseconds.
    pub value: Result<u64, Error>,
    /// Below 1 if the event took turns on the PMU. The value is then an estimate from this share of the time.
    pub share_of_time: f64,
    /// Whether the kernel's share is left out, because this user may not see it.
    pub is_user_only: bool,
    usual_name: String,
}

impl Counts {
    /// The count of an event, by the name that it was given, or the one that reports use.
    pub fn get(&self, name: &str) -> Result<u64, Error> {
        let count = self.0.iter().find(|count| count.name == name || count.usual_name == name);
        let absent = || Error::UnknownEvent(format!("{name:?} was not counted; add it to the set"));
        count.ok_or_else(absent)?.value.clone()
    }

    /// In the order in which the events were named.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Count> {
        self.0.iter()
    }
}

impl Counters {
    /// Counts the calling thread alone, which is also the one to enable and disable them.
    pub fn for_thread(names: &[impl AsRef<str>]) -> Result<Self, Error> {
        Self::open(names, Some(current_tid()))
    }

    /// Counts every thread of this process, also those born later. Before Linux 5.13 that includes
    /// child processes that are born later.
    pub fn for_process(names: &[impl AsRef<str>]) -> Result<Self, Error> {
        Self::open(names, None)
    }

    fn open(names: &[impl AsRef<str>], thread: Option<Tid>) -> Result<Self, Error> {
        let mut plan =
            Plan::new(&Linux, &Spec { counters: parse(names)?, rate: None, ..Spec::default() }, None);
        plan.trials.clear();
        let listing = || thread.map_or_else(own_threads, |tid| [tid].into());
        let began = Instant::now();
        loop {
            let threads = listing();
            let counter = |(planned, given): (&Planned, &_)| Counter {
                given: AsRef::<str>::as_ref(given).into(),
                name: planned.counter.name.clone(),
                is_user_only: planned.counter.source == Ok(Source::PerfUserOnly),
                may_take_turns: planned.may_take_turns,
                meter: Meter::open(planned, &threads, thread.is_none()),
            };
            let counters = plan.counters.iter().zip(names).map(counter).collect();
            // A thread that was born meanwhile may or may not have inherited, and nothing tells which.
            if listing().is_subset(&threads) {
                return Ok(Self { process: Pid::current(), thread, counters, open: Vec::new() });
            }
            if began.elapsed() > PATIENCE {
                let why = "threads kept being born while the counters opened; open them at a quieter moment";
                return Err(Error::System(why.into()));
            }
        }
    }

    /// Begins a pair.
    pub fn enable(&mut self) -> Result<(), Error> {
        // All that allocates comes before the read, so that none of it is counted.
        self.open.reserve(1);
        let mut counts = self.room();
        self.read(&mut counts)?;
        self.open.push(counts);
        Ok(())
    }

    /// Ends the innermost pair, and returns what was counted since it began.
    pub fn disable(&mut self) -> Result<Counts, Error> {
        let unbalanced = || Error::Misuse("the counters are not enabled; call enable first".into());
        let mut counts = self.open.pop().ok_or_else(unbalanced)?;
        let half = counts.len() / 2;
        counts.copy_within(..half, half);
        self.read(&mut counts)?;
        let (now, then) = counts.split_at(half);
        let mut deltas = now.iter().zip(then);
        let count = |counter: &Counter| {
            let own = deltas.by_ref().take(counter.meter.as_ref().map_or(0, Meter::readings));
            counter
                .count(&own.map(|(now, then)| now.since(*then, counter.may_take_turns)).collect::<Vec<_>>())
        };
        Ok(Counts(self.counters.iter().map(count).collect()))
    }

    /// Twice what a read takes, and written once, so that `disable` touches no new page.
    fn room(&self) -> Vec<kernel::Count> {
        let readings: usize =
            self.counters.iter().flat_map(|counter| &counter.meter).map(Meter::readings).sum();
        vec![kernel::Count { value: 1, ..kernel::Count::default() }; 2 * readings]
    }

    fn read(&self, counts: &mut [kernel::Count]) -> Result<(), Error> {
        if self.process != Pid::current() || self.thread.is_some_and(|thread| thread != current_tid()) {
            return Err(Error::Misuse(
                "these counters are another thread's or process's; open a set here".into(),
            ));
        }
        let closed =
            || Error::Misuse("the program has closed the counters' descriptors; open a new set".into());
        let mut places = counts.iter_mut();
        for meter in self.counters.iter().flat_map(|counter| &counter.meter) {
            match meter {
                Meter::Usage => places.by_ref().take(1).for_each(|place| place.value = self.switches()),
                Meter::Perf(threads) => {
                    for (events, place) in threads.iter().zip(&mut places) {
                        let counts = events.iter().map(|event| Linux.read_event(event.get()?).ok());
                        *place = counts
                            .reduce(|a, b| Some(a?.with_other_core(b?)))
                            .flatten()
                            .ok_or_else(closed)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn switches(&self) -> u64 {
        let usage =
            getrusage(if self.thread.is_some() { UsageWho::RUSAGE_THREAD } else { UsageWho::RUSAGE_SELF });
        usage.map_or(0, |usage| {
            (usage.voluntary_context_switches() + usage.involuntary_context_switches()) as u64
        })
    }
}

impl Counter {
    fn count(&self, readings: &[Reading]) -> Count {
        let shares = readings.iter().filter_map(|reading| reading.shared);
        let (enabled, running) = shares.fold((0, 0), |sum, share| (sum.0 + share.0, sum.1 + share.1));
        let value = readings.iter().map(|reading| reading.estimate()).sum();
        let value = match &self.meter {
            Err(why) => Err(why.clone()),
            Ok(_) if enabled > 0 && running == 0 && value == 0 => Err(Reading::NEVER_SCHEDULED.into()),
            Ok(_) => Ok(value),
        };
        Count {
            name: self.given.clone(),
            value: value.map_err(|why| Error::Unavailable { event: self.given.clone(), why }),
            share_of_time: if enabled == 0 { 1.0 } else { running as f64 / enabled as f64 },
            is_user_only: self.is_user_only,
            usual_name: self.name.clone(),
        }
    }
}

impl Meter {
    fn open(planned: &Planned, threads: &BTreeSet<Tid>, with_later_threads: bool) -> Result<Self, String> {
        let opener = match (&planned.counter.source, &planned.opener) {
            (Err(missing), _) => return Err(missing.why.clone()),
            (Ok(_), Some(opener)) => opener,
            (Ok(_), None) if planned.code == Code::CONTEXT_SWITCHES => return Ok(Self::Usage),
            (Ok(_), None) => return Err(explain::hidden_kernel(&Linux, planned.code).why),
        };
        let open = |mut attr: Attr, tid: Tid| {
            attr.set_inherit(with_later_threads.into());
            let mut without_children = attr;
            without_children.set_inherit_thread(with_later_threads.into());
            let event = Linux
                .open_event(&without_children, tid, None)
                .or_else(|_| Linux.open_event(&attr, tid, None));
            Held::new(event?).ok_or(Errno::ENOTTY)
        };
        let of_threads = threads.iter().map(|tid| opener.on(None).map(|attr| open(*attr, *tid)).collect());
        // A thread that has ended counts nothing.
        let events =
            of_threads.filter(|events| !matches!(events, Err(Errno::ESRCH))).collect::<nix::Result<_>>();
        events
            .map(Self::Perf)
            .map_err(|errno| explain::refusal(&Linux, errno, planned.code, Attempt::OwnUserCode).why)
    }

    fn readings(&self) -> usize {
        match self {
            Self::Perf(threads) => threads.len(),
            Self::Usage => 1,
        }
    }
}

/// One event for each name.
pub(crate) fn parse(names: &[impl AsRef<str>]) -> Result<Vec<Event>, Error> {
    let names: Vec<&str> = names.iter().map(|name| name.as_ref().trim()).collect();
    if names.contains(&"") {
        return Err(Error::NoEvent);
    }
    let events = event::parse_list(&names.join(","))?;
    if events.len() != names.len() {
        return Err(Error::UnknownEvent(
            "a name holds several events; give each as a name of its own".into(),
        ));
    }
    Ok(events)
}

fn own_threads() -> BTreeSet<Tid> {
    let threads = threads_of(&Linux, Pid::current()).into_iter();
    let is_agents = |tid: &Tid| {
        read_thread_stat(&Linux, Pid::current(), *tid).is_some_and(|stat| stat.name == THREAD_NAME)
    };
    threads.filter(|tid| !is_agents(tid)).chain([current_tid()]).collect()
}
