//! The *spec* of a window, which says what it measures.

mod quantity;

use serde::{Deserialize, Serialize};

use crate::condition::Condition;
use crate::cpus::Cpus;
pub use crate::event::Rate;
use crate::event::{self, Event, Scale, add_missing};
use crate::metric::{Metric, OFF_CPU};
use quantity::MAX_STACK_BYTES;
pub use quantity::{parse_hertz, parse_period, parse_stack_bytes};

const DEFAULT_COUNTERS: &str =
    "task-clock,page-faults,context-switches,cpu-migrations,cycles,instructions,branch-misses,cache-misses";

/// The default counters that matter least, in the order in which a window gives them up.
const EXPENDABLE_COUNTERS: [&str; 2] = ["cache-misses", "branch-misses"];

/// The default is just off 1000 Hz, so that samples do not fall in step with a job's own timers.
pub const DEFAULT_RATE: Rate = Rate::Hertz(999);

/// Reading Python's frames makes a sample cost about twice as much, so a Python job has a lower default.
const DEFAULT_PYTHON_RATE: Rate = Rate::Hertz(249);

/// OpenBLAS's `dgemm` has a frame of 28 KiB, so a Python job's samples copy all the stack that they can. Above this
/// rate the rings would then hold too few of them.
const MAX_HERTZ_FOR_LARGE_STACKS: u64 = 1000;

/// The sample event is in no group, so its group is a set of these bits instead. They say what nobody has chosen,
/// which needs a place on the board that the first release keeps and ignores.
const HAS_DEFAULT_RATE: u8 = 1 << 7;
const HAS_DEFAULT_STACK: u8 = 1 << 6;

const DEFAULT_STACK_BYTES: u32 = 32 * 1024;

/// Everything that a user can choose about what windows measure. It travels to agents on the board.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    /// The first set of counters.
    pub counters: Vec<Event>,
    /// The further sets. Successive windows count the sets in rotation.
    pub later_sets: Vec<Vec<Event>>,
    pub metrics: Vec<Metric>,
    /// The whole CPUs to measure, in place of the job.
    pub cpus: Option<Cpus>,
    pub sample_event: Event,
    /// The sampling rate, or `None` for counters only.
    pub rate: Option<Rate>,
    /// The bytes of stack that each sample copies.
    pub stack_bytes: u32,
    /// Whether to measure the time that threads spend off the CPU.
    pub off_cpu: bool,
    /// The counters that a trigger's condition reads. Each agent works them out, so they do not travel.
    #[serde(skip)]
    pub condition_counters: Vec<String>,
    /// This is fixed when a job is launched, so it does not travel either.
    #[serde(skip)]
    pub gpu: GpuSpec,
}

/// What a launcher has prepared for measuring GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuSpec {
    /// Whether the job's GPU runtimes load a tracer.
    pub traces: bool,
    /// A sentence, on a line of its own, for each runtime that does not.
    pub obstacles: String,
    /// The name of the monitor's socket, if the node may have a GPU.
    pub monitor: Option<String>,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            counters: event::parse_list(DEFAULT_COUNTERS).expect("the default counters are known"),
            later_sets: Vec::new(),
            metrics: Vec::new(),
            cpus: None,
            sample_event: Event {
                group: Some(HAS_DEFAULT_RATE | HAS_DEFAULT_STACK),
                ..event::parse_event("cpu-clock").expect("cpu-clock is known")
            },
            rate: Some(DEFAULT_RATE),
            stack_bytes: DEFAULT_STACK_BYTES,
            off_cpu: false,
            condition_counters: Vec::new(),
            gpu: GpuSpec::default(),
        }
    }
}

/// The options that a user has given. What is empty, `None` or false leaves a spec as it is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SpecChanges {
    /// One set of counters, or several to count in rotation.
    pub sets: Vec<Vec<Event>>,
    pub metrics: Vec<Metric>,
    pub cpus: Option<Cpus>,
    pub sample_event: Option<Event>,
    /// A frequency of 0 turns sampling off. A period, if given, overrides the frequency.
    pub hertz: Option<u64>,
    pub period: Option<u64>,
    pub stack_bytes: Option<u32>,
    pub off_cpu: bool,
}

impl SpecChanges {
    /// Returns the events that the user has asked to sample: the sample event, and then each counter that has
    /// a `period` or `freq` term. With a frequency of 0 there are none, and those terms have no effect.
    pub fn sampled_events(&self) -> impl Iterator<Item = &Event> {
        let with_rates = self.sets.iter().flatten().filter(|event| event.rate.is_some());
        self.sample_event.iter().chain(with_rates).filter(|_| self.hertz != Some(0))
    }

    /// Returns these changes with the first sampled event and its rate in the fields that are meant for them.
    /// As in perf, an event's own rate overrides the general one.
    fn without_rate_terms(&self) -> Self {
        let mut changes = self.clone();
        if let Some(event) = self.sampled_events().next() {
            changes.sample_event = Some(Event { group: None, ..event.clone() });
            match event.rate {
                Some(Rate::Period(period)) => changes.period = Some(period),
                Some(Rate::Hertz(hertz)) => (changes.period, changes.hertz) = (None, Some(hertz)),
                None => {}
            }
        }
        for event in changes.events_mut() {
            event.rate = None;
        }
        // A report shows no count for the sampled event.
        if let Some(event) = &mut changes.sample_event {
            event.scale = None;
        }
        changes
    }

    /// Returns these changes with counters that are shown as raw counts.
    pub fn without_scales(&self) -> Self {
        let mut changes = self.clone();
        for event in changes.events_mut() {
            event.scale = None;
        }
        changes
    }

    fn events_mut(&mut self) -> impl Iterator<Item = &mut Event> {
        self.sets.iter_mut().flatten().chain(&mut self.sample_event)
    }
}

impl Spec {
    /// Why the sample event of a window cannot have the modifier `S`.
    pub const NO_COUNTS_IN_SAMPLES: &str =
        "a window's samples hold no counts, as :S asks; leave it out, or use the library's Sampler";

    /// Returns this spec with the changes applied.
    pub fn with(&self, changes: &SpecChanges) -> Self {
        let changes = &changes.without_rate_terms();
        let rate = match (changes.period, changes.hertz) {
            (Some(period), _) => Some(Rate::Period(period)),
            (None, Some(0)) => None,
            (None, Some(hertz)) => Some(Rate::Hertz(hertz)),
            // A period belongs to the event that it was given for.
            (None, None) if changes.sample_event.is_some() => {
                self.rate.filter(|rate| matches!(rate, Rate::Hertz(_))).or(Some(DEFAULT_RATE))
            }
            (None, None) => self.rate,
        };
        let mut sample_event = changes.sample_event.clone().unwrap_or_else(|| self.sample_event.clone());
        let mut defaults = self.sample_event.group.unwrap_or(0);
        if changes.period.or(changes.hertz).is_some() {
            defaults &= !HAS_DEFAULT_RATE;
        }
        if changes.stack_bytes.is_some() {
            defaults &= !HAS_DEFAULT_STACK;
        }
        sample_event.group = Some(defaults);
        let (counters, later_sets) = changes.sets.split_first().unwrap_or((&self.counters, &self.later_sets));
        Self {
            counters: counters.clone(),
            later_sets: later_sets.into(),
            metrics: if changes.metrics.is_empty() { &self.metrics } else { &changes.metrics }.clone(),
            cpus: changes.cpus.clone().or_else(|| self.cpus.clone()),
            sample_event,
            rate,
            stack_bytes: changes.stack_bytes.unwrap_or(self.stack_bytes),
            off_cpu: changes.off_cpu || self.off_cpu,
            condition_counters: Vec::new(),
            gpu: GpuSpec::default(),
        }
    }

    /// Returns the spec for a job that runs Python, which has other defaults.
    pub fn for_python(&self) -> Self {
        let mut spec = self.clone();
        // A released controller leaves the bits as they are, whatever it changes.
        let defaults = self.sample_event.group.unwrap_or(0);
        if defaults & HAS_DEFAULT_RATE != 0 && self.rate == Some(DEFAULT_RATE) {
            spec.rate = Some(DEFAULT_PYTHON_RATE);
        }
        let is_slow = matches!(spec.rate, Some(Rate::Hertz(..=MAX_HERTZ_FOR_LARGE_STACKS)));
        if defaults & HAS_DEFAULT_STACK != 0 && self.stack_bytes == DEFAULT_STACK_BYTES && is_slow {
            spec.stack_bytes = MAX_STACK_BYTES as u32;
        }
        spec
    }

    /// Returns all sets of counters, in the order of their rotation.
    pub fn sets(&self) -> impl Iterator<Item = &Vec<Event>> {
        [&self.counters].into_iter().chain(&self.later_sets)
    }

    /// Returns the names of all counters. A metric can use these even if no catalog has them.
    pub fn counter_names(&self) -> Vec<&str> {
        let events = self.sets().flatten().map(|event| event.name.as_str());
        events.chain(OFF_CPU.into_iter().filter(|_| self.off_cpu)).collect()
    }

    /// Returns the name and the scale of each counter of the first set that has a scale.
    pub fn scales(&self) -> Vec<(String, Scale)> {
        self.counters.iter().filter_map(|event| Some((event.name.clone(), event.scale.clone()?))).collect()
    }

    /// Returns the name of an event that some window needs, and that an agent of the first release cannot open.
    pub fn event_beyond_first_release(&self) -> Option<String> {
        let of_metrics: Vec<Event> = self.metrics.iter().flat_map(Metric::events).collect();
        let sampled = self.rate.map(|_| &self.sample_event);
        let mut events = self.sets().flatten().chain(&of_metrics).chain(sampled);
        events.find(|event| !event.suits_first_release()).map(|event| event.name.clone())
    }

    /// Returns the spec of the window with this index in the rotation. It has one set of counters, and
    /// the events that the metrics need.
    pub fn for_window(&self, index: usize) -> Self {
        let mut counters = self.sets().nth(index % (1 + self.later_sets.len())).cloned().unwrap_or_default();
        add_missing(&mut counters, self.metrics.iter().flat_map(Metric::events));
        Self { counters, later_sets: Vec::new(), ..self.clone() }
    }

    /// Returns a spec that measures nothing, to which the counters of conditions can be added.
    pub fn without_measurements(&self) -> Self {
        Self { counters: Vec::new(), rate: None, stack_bytes: 0, off_cpu: false, ..self.for_window(0) }
    }

    /// Adds the counters that `condition` names. `origin` is the spec that was given with the condition, and has
    /// the definitions of its events.
    pub fn add_condition(&mut self, condition: &Condition, origin: &Self) {
        let names = condition.names();
        self.off_cpu |= names.iter().any(|name| OFF_CPU.contains(&name.as_str()));
        let find_in_sets = |name: &String| origin.sets().flatten().find(|event| event.name == *name).cloned();
        add_missing(
            &mut self.counters,
            names.iter().filter_map(|name| find_in_sets(name).or_else(|| event::parse_event(name).ok())),
        );
        self.condition_counters.extend(names);
    }

    /// Returns the indexes of the counters that a window may give up to make room on the PMU, in that
    /// order. They are default counters that no metric and no condition reads.
    pub fn expendable_counters(&self) -> Vec<usize> {
        if !self.counters.starts_with(&Self::default().counters) {
            return Vec::new();
        }
        let mut needed = self.condition_counters.clone();
        needed.extend(self.metrics.iter().flat_map(Metric::events).map(|event| event.name));
        let unneeded =
            EXPENDABLE_COUNTERS.into_iter().filter(|name| needed.iter().all(|other| other != name));
        unneeded.filter_map(|name| self.counters.iter().position(|event| event.name == name)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_events_own_rate_makes_it_the_sampled_one_unless_sampling_is_off() {
        let sets = event::parse_sets("cs,faults/period=7/u").unwrap();
        let changes = SpecChanges { sets, hertz: Some(99), ..SpecChanges::default() };
        let spec = Spec::default().with(&changes);
        assert_eq!((spec.sample_event.name.as_str(), spec.rate), ("page-faults:u", Some(Rate::Period(7))));
        assert_eq!(spec.event_beyond_first_release(), None);
        assert_eq!(Spec::default().with(&SpecChanges { hertz: Some(0), ..changes }).rate, None);
    }

    #[test]
    fn only_default_counters_that_nothing_reads_are_expendable() {
        let names = |spec: Spec| -> Vec<String> {
            spec.expendable_counters().iter().map(|index| spec.counters[*index].name.clone()).collect()
        };
        assert_eq!(names(Spec::default()), ["cache-misses", "branch-misses"]);
        let chosen = Spec { counters: event::parse_list("cycles,cache-misses").unwrap(), ..Spec::default() };
        assert!(names(chosen).is_empty());
        let metrics = crate::metric::parse("cache-miss-ratio", &[]).unwrap();
        assert_eq!(names(Spec { metrics, ..Spec::default() }.for_window(0)), ["branch-misses"]);
        let resolve = &mut |word: &str| crate::metric::resolve(word, &[], &[]);
        let condition = Condition::parse("branch-misses > 5", resolve).unwrap();
        let mut with_condition = Spec::default();
        with_condition.add_condition(&condition, &Spec::default());
        assert_eq!(names(with_condition), ["cache-misses"]);
    }

    #[test]
    fn python_gets_a_lower_rate_and_a_larger_stack_unless_those_were_chosen() {
        let through_board =
            |spec: Spec| -> Spec { postcard::from_bytes(&postcard::to_stdvec(&spec).unwrap()).unwrap() };
        let rate_after = |changes: &[Option<u64>]| {
            let with = |spec: Spec, hertz: &Option<u64>| {
                through_board(spec.with(&SpecChanges { hertz: *hertz, ..SpecChanges::default() }))
            };
            changes.iter().fold(Spec::default(), with).for_python().rate
        };
        assert_eq!(rate_after(&[None, None]), Some(DEFAULT_PYTHON_RATE));
        assert_eq!(rate_after(&[None, Some(999)]), Some(DEFAULT_RATE));
        assert_eq!(rate_after(&[Some(999), None]), Some(DEFAULT_RATE));
        assert_eq!(rate_after(&[Some(0), None]), None);

        let stack_after = |hertz, stack_bytes| {
            Spec::default()
                .with(&SpecChanges { hertz, stack_bytes, ..SpecChanges::default() })
                .for_python()
                .stack_bytes
        };
        assert_eq!([stack_after(None, None), stack_after(Some(999), None)], [65_528; 2]);
        assert_eq!([stack_after(None, Some(32_768)), stack_after(Some(5000), None)], [32_768; 2]);
    }

    #[test]
    fn naming_a_sample_event_turns_sampling_on() {
        let counters_only = Spec::default().with(&SpecChanges { hertz: Some(0), ..SpecChanges::default() });
        assert_eq!(counters_only.rate, None);
        let changes =
            SpecChanges { sample_event: event::parse_event("faults").ok(), ..SpecChanges::default() };
        assert_eq!(counters_only.with(&changes).rate, Some(DEFAULT_RATE));
    }
}
