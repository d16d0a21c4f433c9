//! What a window has not sampled, in the JSON.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::analysis::{Unsampled, UnsampledProcess};

/// Processes that lack samples for one reason.
#[derive(Serialize)]
pub struct UnsampledJson<'a> {
    rank_count: usize,
    ranks: BTreeSet<u32>,
    processes: Vec<UnsampledProcessJson<'a>>,
    /// This and the next are null if the processes are not sampled at all.
    threads: Option<u64>,
    of_threads: Option<u64>,
    why: &'a str,
}

#[derive(Serialize)]
struct UnsampledProcessJson<'a> {
    host: &'a str,
    pid: u32,
    rank: Option<u32>,
}

impl<'a> UnsampledJson<'a> {
    pub fn of(unsampled: &'a Unsampled) -> Self {
        let ranks = unsampled.ranks();
        let mut processes = Vec::new();
        for UnsampledProcess { host, pid, rank } in &unsampled.processes {
            processes.push(UnsampledProcessJson { host, pid: *pid, rank: *rank });
        }
        Self {
            rank_count: ranks.len(),
            ranks,
            processes,
            threads: unsampled.threads.map(|threads| threads.unsampled),
            of_threads: unsampled.threads.map(|threads| threads.of),
            why: &unsampled.why,
        }
    }
}
