//! The options that say what to measure.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use perftap_common::cpus::{self, Cpus};
use perftap_common::event::{Event, MAX_EVENTS};
use perftap_common::metric;
use perftap_common::spec::{Spec, SpecChanges};
use serde::{Deserialize, Serialize};

use super::counter_file::{self, CounterFileError};
use crate::session::libpfm;
use crate::support::failure::Failure;

/// What to measure, where that differs from the session's settings. Each field is the flag of that name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MeasureOptions {
    /// Lists of events in perf's syntax. They stay text, so that each node looks them up for its own CPU.
    pub events: Vec<String>,
    /// A counter file, whose sets of events successive windows rotate through.
    pub input: Option<PathBuf>,
    /// The contents of `input`, for a node that may not have the file.
    pub input_text: Option<String>,
    /// Definitions of the form `NAME=FORMULA`.
    pub metrics: Vec<String>,
    pub frequency: Option<u64>,
    pub period: Option<u64>,
    pub sample_event: Option<Event>,
    pub stack_size: Option<u32>,
    pub off_cpu: bool,
    pub all_cpus: bool,
    pub cpus: Option<Cpus>,
    /// Whether a job is being launched with `--gpu`. Only then can the counters of a GPU be collected.
    #[serde(skip)]
    pub traces_gpu: bool,
}

impl MeasureOptions {
    /// Returns whether the options choose the events to count.
    pub fn has_events(&self) -> bool {
        !self.events.is_empty() || self.input.is_some()
    }

    /// Returns the CPUs of a per-CPU measurement, or `None` if the job's threads are measured.
    pub fn cpus(&self) -> Option<Cpus> {
        self.cpus.clone().or(self.all_cpus.then_some(Cpus::Online))
    }

    /// Returns a copy that another node can use, because it holds the contents of the counter file.
    pub fn with_file_contents(&self) -> Result<Self, Failure> {
        let input_text = self.input.as_deref().map(|path| self.read_counter_file(path)).transpose()?;
        Ok(Self { input_text, ..self.clone() })
    }

    /// Checks the options, and returns them as changes to `defaults`, whose counters a metric may use.
    pub fn changes(&self, defaults: &Spec) -> Result<SpecChanges, Failure> {
        let sets = self.event_sets()?;
        if let Some(wanted) = self.cpus()
            && let Some(online) = online_cpus()
        {
            wanted.resolve(&online).map_err(Failure::usage)?;
        }
        let mut changes = SpecChanges {
            sets,
            metrics: Vec::new(),
            cpus: self.cpus(),
            sample_event: self.sample_event.clone(),
            hertz: self.frequency,
            period: self.period,
            stack_bytes: self.stack_size,
            off_cpu: self.off_cpu,
        };
        changes.metrics = metric::parse(&self.metrics.join(";"), &defaults.with(&changes).counter_names())
            .map_err(Failure::usage)?;
        check_sampled_events(&changes)?;
        check_spec(&defaults.with(&changes))?;
        Ok(changes)
    }

    /// Returns the counter file's sets of a GPU's counters.
    pub fn gpu_counter_sets(&self) -> Result<Vec<Vec<String>>, Failure> {
        let Some(path) = &self.input else { return Ok(Vec::new()) };
        let counters = counter_file::parse(path, &self.read_counter_file(path)?);
        Ok(counters.map_err(|error| counter_file_failure(path, &error))?.gpu_sets)
    }

    fn event_sets(&self) -> Result<Vec<Vec<Event>>, Failure> {
        match &self.input {
            Some(path) => counter_file::parse_sets(path, &self.read_counter_file(path)?, self.traces_gpu)
                .map_err(|error| counter_file_failure(path, &error)),
            None if self.events.is_empty() => Ok(Vec::new()),
            None => libpfm::catalog().parse_sets(&self.events.join(",")).map_err(Failure::usage),
        }
    }

    fn read_counter_file(&self, path: &Path) -> Result<String, Failure> {
        match &self.input_text {
            Some(text) => Ok(text.clone()),
            None => counter_file::read_text(path).map_err(|error| counter_file_failure(path, &error)),
        }
    }
}

fn counter_file_failure(path: &Path, error: &CounterFileError) -> Failure {
    Failure::Usage(format!("{}: {error}", path.display()))
}

/// Refuses to sample in a way that `perf record` can and a window cannot.
fn check_sampled_events(changes: &SpecChanges) -> Result<(), Failure> {
    let mut sampled = changes.sampled_events();
    let Some(first) = sampled.next() else { return Ok(()) };
    if first.modifiers.reads_group {
        return Err(Failure::Usage(format!(
            "cannot sample on {}: {}",
            first.name,
            Spec::NO_COUNTS_IN_SAMPLES
        )));
    }
    match sampled
        .find(|other| (other.code, other.modifiers, other.rate) != (first.code, first.modifiers, first.rate))
    {
        Some(second) => Err(Failure::Usage(format!(
            "a window samples on one event, and both {} and {} ask for samples; keep period=, freq= or \
             --sample-event for one of them, or give -F 0 to only count",
            first.name, second.name
        ))),
        None => Ok(()),
    }
}

/// Refuses what is wrong only once the options and the session's settings are combined.
fn check_spec(spec: &Spec) -> Result<(), Failure> {
    if spec.off_cpu && spec.cpus.is_some() {
        return Err(Failure::usage(
            "--off-cpu is about a job's threads, and -a and -C about whole CPUs; choose one",
        ));
    }
    if (0..spec.sets().count()).any(|set| spec.for_window(set).counters.len() > MAX_EVENTS) {
        return Err(Failure::Usage(format!(
            "with those that the metrics need, there are more than {MAX_EVENTS} events; give fewer"
        )));
    }
    Ok(())
}

fn online_cpus() -> Option<BTreeSet<u32>> {
    cpus::parse_list(&std::fs::read_to_string(cpus::ONLINE).ok()?)
}
