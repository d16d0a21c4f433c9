//! What each agent saw over time: its counters by interval, and its single samples and calls of regions.

use std::ops::Range;

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::Span;

use crate::recording::merge::{TimedSample, TimedWait};

/// The counters of one window file, by interval. Times are from the window's start.
pub struct CounterSeries {
    pub host: String,
    /// The root of the process tree that the agent measured.
    pub pid: Pid,
    /// The start of the first interval.
    pub start_ns: u64,
    /// The end of each interval, which is also the start of the next.
    pub end_ns: Vec<u64>,
    /// Each counter's name, and its amount in each interval.
    pub counters: Vec<(String, Vec<u64>)>,
}

impl CounterSeries {
    /// Returns the start and the end of each interval.
    pub fn intervals_ns(&self) -> impl Iterator<Item = Range<u64>> {
        let starts = std::iter::once(&self.start_ns).chain(&self.end_ns);
        starts.zip(&self.end_ns).map(|(start, end)| *start..*end)
    }
}

/// The single samples, waits and calls of regions in one window file. Times are from the file's own start.
pub struct Timeline {
    pub host: String,
    pub start_unix_ns: u64,
    /// A sample's `thread` is an index into this.
    pub threads: Vec<(Pid, Tid)>,
    pub samples: Vec<TimedSample>,
    pub waits: Vec<TimedWait>,
    /// A span's `region` is an index into this.
    pub region_names: Vec<String>,
    pub spans: Vec<Span>,
}
