//! The options that say what to measure. All of them are checked before anything opens.

mod counter_file;

use std::path::{Path, PathBuf};

use clap::Args;
use perftap_common::cpus::{self, Cpus};
use perftap_common::event::{Event, MAX_EVENTS};
use perftap_common::metric;
use perftap_common::spec::{self, Changes, Spec};

use serde::{Deserialize, Serialize};

use super::libpfm;
use crate::support::failure::Failure;

#[derive(Args, Clone, Debug, Default, Serialize, Deserialize)]
#[command(next_help_heading = "What to measure")]
pub struct What {
    /// The events to count, in perf's syntax, separated by commas
    #[arg(short, long = "events", visible_alias = "event", value_name = "EVENTS")]
    pub events: Vec<String>,
    /// Sets of events that windows take in turn: `pmc:` lines, or rocprofv3's YAML or JSON
    #[arg(short, long, value_name = "FILE", conflicts_with = "events")]
    input: Option<PathBuf>,
    /// The file's text, for a node that may not have the file.
    #[arg(skip)]
    input_text: Option<String>,
    /// A metric to derive, as in 'faults-per-ms=page-faults/task-clock*1e6'
    #[arg(long = "metric", value_name = "NAME=FORMULA")]
    pub metrics: Vec<String>,
    /// Samples a second; max for the most that the kernel allows, 0 for counters only [default: 999]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = spec::parse_hertz)]
    pub frequency: Option<u64>,
    /// Sample every so many events instead, as in 5000 or 1M
    #[arg(short = 'c', long, conflicts_with = "frequency", value_parser = spec::parse_period)]
    pub period: Option<u64>,
    /// The event to sample on [default: cpu-clock]
    #[arg(long, value_name = "EVENT", value_parser = |text: &str| libpfm::catalog().event(text))]
    pub sample_event: Option<Event>,
    /// How much of the stack to unwind, up to 64K [default: 32K]
    #[arg(long, value_name = "BYTES", value_parser = spec::parse_stack_bytes)]
    stack_size: Option<u32>,
    /// Also measure how long each thread is blocked or waits for a CPU
    #[arg(long, conflicts_with_all = ["all_cpus", "cpus"])]
    pub off_cpu: bool,
    /// Measure every CPU, whatever runs on it
    #[arg(short, long)]
    all_cpus: bool,
    /// Measure these CPUs, as in 0,2-5
    #[arg(short = 'C', long, visible_alias = "cpu", value_name = "CPUS", value_parser = Cpus::parse)]
    cpus: Option<Cpus>,
}

impl What {
    pub fn has_events(&self) -> bool {
        !self.events.is_empty() || self.input.is_some()
    }

    pub fn cpus(&self) -> Option<Cpus> {
        self.cpus.clone().or(self.all_cpus.then_some(Cpus::Online))
    }

    /// `defaults` is what the changes will be put over; a metric may use its counters.
    pub fn changes(&self, defaults: &Spec) -> Result<Changes, Failure> {
        self.read(defaults).map_err(Failure::Usage)
    }

    /// Names are left for each node to look up, since its CPU may not be this one's.
    pub fn portable(&self) -> Result<Self, Failure> {
        let read = |path: &PathBuf| {
            self.text_of(path).map_err(|why| Failure::Usage(format!("{}: {why}", path.display())))
        };
        Ok(Self { input_text: self.input.as_ref().map(read).transpose()?, ..self.clone() })
    }

    fn text_of(&self, path: &Path) -> Result<String, String> {
        self.input_text.clone().map_or_else(|| counter_file::read_text(path), Ok)
    }

    fn read(&self, defaults: &Spec) -> Result<Changes, String> {
        let sets = match &self.input {
            Some(path) => self
                .text_of(path)
                .and_then(|text| counter_file::read_sets(path, &text))
                .map_err(|why| format!("{}: {why}", path.display()))?,
            None if self.events.is_empty() => Vec::new(),
            None => libpfm::catalog().sets(&self.events.join(",")).map_err(|error| error.to_string())?,
        };
        if let Some(wanted) = self.cpus()
            && let Some(online) = online_cpus()
        {
            wanted.among(&online)?;
        }
        let mut changes = Changes {
            sets,
            metrics: Vec::new(),
            cpus: self.cpus(),
            sample_event: self.sample_event.clone(),
            hertz: self.frequency,
            period: self.period,
            stack_bytes: self.stack_size,
            off_cpu: self.off_cpu,
        };
        changes.metrics = metric::parse(&self.metrics.join(";"), &defaults.with(&changes).counter_names())?;
        let spec = defaults.with(&changes);
        if spec.off_cpu && spec.cpus.is_some() {
            return Err(
                "--off-cpu is about a job's threads, and -a and -C about whole CPUs; choose one".into()
            );
        }
        if (0..spec.sets().count()).any(|turn| spec.for_window(turn).counters.len() > MAX_EVENTS) {
            return Err(format!(
                "with those that the metrics need, there are more than {MAX_EVENTS} events; give fewer"
            ));
        }
        Ok(changes)
    }
}

fn online_cpus() -> Option<std::collections::BTreeSet<u32>> {
    cpus::parse_list(&std::fs::read_to_string(cpus::ONLINE).ok()?)
}
