//! Counts of samples, and why a part of a job can have none that is worth showing.

use perftap_common::rank;
use perftap_common::recording::part::Part;

use super::model::{Missing, Process, Rank, Region, Thread, ThreadName, Window};

/// How many ranks or processes a warning names.
const MOST_NAMED: usize = 8;

/// Why a count of samples would be 0 without the job having been idle.
#[derive(Clone, Debug, PartialEq)]
pub enum NoSamples {
    /// Its agent was not asked for samples.
    Off,
    /// Its agent could take none.
    Failed(Missing),
    /// It has samples, and the filter chose none of them.
    Filtered,
}

pub type Samples = Result<u64, NoSamples>;

impl NoSamples {
    /// `None` if the agent that wrote the part took samples.
    pub fn of(part: &Part) -> Option<Self> {
        match &part.begin.sampling {
            None => Some(Self::Off),
            Some(sampling) => sampling.source.clone().err().map(Self::Failed),
        }
    }
}

fn count(chosen: u64, all: u64, unsampled: Option<&NoSamples>) -> Samples {
    match unsampled {
        Some(why) if all == 0 => Err(why.clone()),
        _ if chosen == 0 && all > 0 => Err(NoSamples::Filtered),
        _ => Ok(chosen),
    }
}

impl Window {
    /// With those that the filter left out.
    pub fn all_samples(&self) -> u64 {
        self.processes.iter().map(Process::all_samples).sum()
    }

    pub fn sample_count(&self) -> Samples {
        let unsampled = match &self.sampling {
            None => Some(NoSamples::Off),
            Some(sampling) => sampling.source.clone().err().map(NoSamples::Failed),
        };
        count(self.profile.samples(), self.all_samples(), unsampled.as_ref())
    }
}

impl Process {
    /// With those that the filter left out.
    pub fn all_samples(&self) -> u64 {
        self.threads.iter().map(|thread| thread.all_samples).sum()
    }

    pub fn sample_count(&self) -> Samples {
        count(self.samples(), self.all_samples(), self.unsampled.as_ref())
    }
}

impl Thread {
    pub fn sample_count(&self, process: &Process) -> Samples {
        count(self.samples, self.all_samples, process.unsampled.as_ref())
    }

    /// Whether some of its samples were taken under another name than its last.
    pub fn is_renamed(&self) -> bool {
        self.names.iter().any(|named| named.name != self.name)
    }
}

impl ThreadName {
    pub fn sample_count(&self) -> Samples {
        count(self.samples, self.all_samples, None)
    }
}

impl Rank {
    pub fn sample_count(&self) -> Samples {
        count(self.chosen.samples, self.all.samples, self.unsampled.as_ref())
    }
}

impl Region {
    pub fn sample_count(&self) -> Samples {
        count(self.samples, self.all_samples, self.unsampled.as_ref())
    }

    pub fn self_sample_count(&self) -> Samples {
        count(self.self_samples, self.all_self_samples, self.unsampled.as_ref())
    }
}

/// Names those that were not sampled in a window where others were.
pub fn unsampled_warning(window: &Window) -> Option<String> {
    let mut unsampled: Vec<String> = Vec::new();
    for process in window.processes.iter().filter(|process| process.unsampled.is_some()) {
        unsampled.push(rank::who(process.rank, &process.host, process.pid));
    }
    if unsampled.is_empty() || unsampled.len() == window.processes.len() {
        return None;
    }
    unsampled.dedup();
    let more = if unsampled.len() > MOST_NAMED { " and more" } else { "" };
    unsampled.truncate(MOST_NAMED);
    Some(format!(
        "no samples were taken of {}{more}, so the shares are of the others alone",
        unsampled.join(", ")
    ))
}
