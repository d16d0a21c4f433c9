//! Processes and threads in the JSON.

use perftap_common::process::{Pid, Tid};
use serde::Serialize;

use super::availability::{Availability, samples_field};
use super::counter::{CounterJson, CountersJson};
use crate::analysis::{ProcessSummary, ThreadName, ThreadSummary};

#[derive(Serialize)]
pub struct ProcessJson<'a> {
    pub host: &'a str,
    pub pid: Pid,
    pub rank: Option<u32>,
    pub command: &'a str,
    pub samples: Option<u64>,
    /// The weight of the samples, if the window's processes were sampled at different rates.
    #[serde(skip_serializing_if = "Option::is_none")]
    weight: Option<u64>,
    pub samples_status: Availability,
    pub counters: CountersJson<'a>,
    pub threads: Vec<ThreadJson<'a>>,
}

impl<'a> ProcessJson<'a> {
    pub fn of(process: &'a ProcessSummary, window_has_samples: bool, has_mixed_rates: bool) -> Self {
        let samples = process.sample_count();
        let threads = process
            .threads
            .iter()
            .map(|thread| ThreadJson::of(thread, process, window_has_samples, has_mixed_rates));
        Self {
            host: &process.host,
            pid: process.pid,
            rank: process.rank,
            command: &process.command,
            samples_status: Availability::of_samples(&samples),
            samples: samples_field(samples, window_has_samples),
            weight: has_mixed_rates.then(|| process.weight()),
            counters: CounterJson::by_name(&process.counters),
            threads: threads.collect(),
        }
    }
}

#[derive(Serialize)]
pub struct ThreadJson<'a> {
    pub tid: Tid,
    /// The last name that the thread had.
    pub name: &'a str,
    /// The names under which the thread was sampled.
    pub names: Vec<ThreadNameJson<'a>>,
    pub samples: Option<u64>,
    /// The weight of the samples, if the window's processes were sampled at different rates.
    #[serde(skip_serializing_if = "Option::is_none")]
    weight: Option<u64>,
    pub samples_status: Availability,
    pub counters: CountersJson<'a>,
}

impl<'a> ThreadJson<'a> {
    fn of(
        thread: &'a ThreadSummary,
        process: &ProcessSummary,
        window_has_samples: bool,
        has_mixed_rates: bool,
    ) -> Self {
        let samples = thread.sample_count(process);
        Self {
            tid: thread.tid,
            name: &thread.name,
            names: thread.names.iter().map(ThreadNameJson::of).collect(),
            samples_status: Availability::of_samples(&samples),
            samples: samples_field(samples, window_has_samples),
            weight: has_mixed_rates.then(|| thread.weight()),
            counters: CounterJson::by_name(&thread.counters),
        }
    }
}

/// The samples that a thread had under one of its names.
#[derive(Serialize)]
pub struct ThreadNameJson<'a> {
    pub name: &'a str,
    pub samples: Option<u64>,
}

impl<'a> ThreadNameJson<'a> {
    fn of(name: &'a ThreadName) -> Self {
        Self { name: &name.name, samples: name.sample_count().ok() }
    }
}
