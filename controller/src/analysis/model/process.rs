//! The processes and threads of a window, with their counters and their numbers of samples.

use indexmap::IndexMap;
use perftap_common::process::{Pid, Tid};

use super::counter::CounterTotal;
use super::sample_count::{NoSamples, SampleCount, sample_count};
use crate::recording::merge::Amount;
use crate::support::sum::saturating_sum;

/// A thread's title shows an earlier name only if that has more than one in this many of its samples.
const MIN_TITLE_SHARE_DIVISOR: u64 = 20;

/// What a window saw of one process.
pub struct ProcessSummary {
    pub host: String,
    pub pid: Pid,
    pub rank: Option<u32>,
    /// The last name of its main thread.
    pub command: String,
    /// A process that was forked in the window has no perf counters of its own: they are in its parent's.
    pub counters: Vec<CounterTotal>,
    /// Why it was not sampled, or `None` if it was.
    pub unsampled: Option<NoSamples>,
    /// This is never empty.
    pub threads: Vec<ThreadSummary>,
}

/// What a window saw of one thread.
pub struct ThreadSummary {
    pub tid: Tid,
    /// The last name that it had.
    pub name: String,
    /// The names under which it was sampled, in the order in which it took them.
    pub names: Vec<ThreadName>,
    pub samples: u64,
    pub all_samples: u64,
    pub counters: Vec<CounterTotal>,
}

/// A thread's samples under one name. Counters are not read when a name changes, so they are not divided.
pub struct ThreadName {
    pub name: String,
    pub samples: u64,
    /// The weight of `samples`.
    pub weight: u64,
    pub all_samples: u64,
}

impl ProcessSummary {
    /// Returns the command, followed by the rank and the host if the process is a rank.
    pub fn title(&self) -> String {
        self.title_as(&self.command)
    }

    /// Returns the [title](Self::title) with `name` in place of the command.
    pub fn title_as(&self, name: &str) -> String {
        match self.rank {
            Some(rank) => format!("{name} (rank {rank} on {})", self.host),
            None => name.into(),
        }
    }

    /// Returns the thread that the process is named after: its main thread if that was seen, or else its first.
    pub fn main_thread(&self) -> &ThreadSummary {
        self.threads.iter().find(|thread| thread.tid == self.pid.main_thread()).unwrap_or(&self.threads[0])
    }

    pub fn samples(&self) -> u64 {
        self.threads.iter().map(|thread| thread.samples).sum()
    }

    pub fn weight(&self) -> u64 {
        saturating_sum(self.threads.iter().map(ThreadSummary::weight))
    }

    pub fn all_samples(&self) -> u64 {
        self.threads.iter().map(|thread| thread.all_samples).sum()
    }

    pub fn sample_count(&self) -> SampleCount {
        sample_count(self.samples(), self.all_samples(), self.unsampled.as_ref())
    }
}

impl ThreadSummary {
    pub fn weight(&self) -> u64 {
        saturating_sum(self.names.iter().map(|name| name.weight))
    }

    pub fn sample_count(&self, process: &ProcessSummary) -> SampleCount {
        sample_count(self.samples, self.all_samples, process.unsampled.as_ref())
    }

    /// Returns whether some of its samples were taken under another name than its last.
    pub fn is_renamed(&self) -> bool {
        self.names.iter().any(|earlier| earlier.name != self.name)
    }
}

impl ThreadName {
    pub fn sample_count(&self) -> SampleCount {
        sample_count(self.samples, self.all_samples, None)
    }
}

/// Collects the names that one thread has had, with its samples under each.
#[derive(Default)]
pub struct NameHistory<'a> {
    pub last: &'a str,
    /// The names that have samples. This is a map because some threads take a new name for every request.
    pub sampled: IndexMap<&'a str, ThreadName>,
}

impl<'a> NameHistory<'a> {
    /// Adds the thread's next name, which it may have had before.
    pub fn add(&mut self, name: &'a str, selected: Amount, all_samples: u64) {
        self.last = name;
        if all_samples > 0 {
            let unseen = || ThreadName { name: name.into(), samples: 0, weight: 0, all_samples: 0 };
            let sums = self.sampled.entry(name).or_insert_with(unseen);
            sums.samples += selected.samples;
            sums.weight = sums.weight.saturating_add(selected.weight);
            sums.all_samples += all_samples;
        }
    }
}

/// Returns one title for a thread, given its summary in each of some windows. The title is the thread's
/// last name, preceded by any other names that have a substantial share of its samples.
pub fn thread_title<'a>(summaries: impl IntoIterator<Item = &'a ThreadSummary>) -> String {
    let mut history = NameHistory::default();
    for thread in summaries {
        for name in &thread.names {
            history.add(&name.name, Amount { samples: name.samples, weight: name.weight }, name.all_samples);
        }
        history.last = &thread.name;
    }
    let total: u64 = history.sampled.values().map(|name| name.all_samples).sum();
    let mut shown = Vec::new();
    for (name, sums) in &history.sampled {
        if *name != history.last && sums.all_samples > total / MIN_TITLE_SHARE_DIVISOR {
            shown.push(*name);
        }
    }
    shown.push(history.last);
    shown.join(", ")
}
