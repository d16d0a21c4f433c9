//! The processes and threads of a window.

use std::collections::BTreeMap;

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::part::Part;

use super::counters;
use super::model::{Process, Thread};

use crate::reading::RecordedPart;

#[derive(Default)]
struct Seen<'a> {
    parts: Vec<&'a Part>,
    /// Each thread's latest name, and its samples.
    threads: BTreeMap<Tid, (&'a str, u64)>,
}

pub fn of(parts: &[RecordedPart]) -> Vec<Process> {
    let mut processes: BTreeMap<(&str, Pid), Seen<'_>> = BTreeMap::new();
    for RecordedPart { part, digest, .. } in parts {
        for (thread, samples) in part.profile.threads.iter().zip(&digest.thread_samples) {
            let seen = processes.entry((&part.begin.host, thread.pid)).or_default();
            if !seen.parts.last().is_some_and(|last| std::ptr::eq(*last, part)) {
                seen.parts.push(part);
            }
            let known = seen.threads.entry(thread.tid).or_default();
            *known = (&thread.name, known.1 + samples);
        }
    }
    let process = |((host, pid), seen): ((&str, Pid), Seen<'_>)| Process {
        host: host.into(),
        pid,
        rank: seen.parts.iter().find_map(|part| part.rank_of(pid)),
        command: seen
            .threads
            .get(&pid.main_thread())
            .or(seen.threads.values().next())
            .map_or("", |known| known.0)
            .into(),
        counters: counters::of_process(&seen.parts, pid),
        threads: (seen.threads.iter())
            .map(|(&tid, &(name, samples))| Thread {
                tid,
                name: name.into(),
                samples,
                counters: counters::of_thread(&seen.parts, pid, tid),
            })
            .collect(),
    };
    processes.into_iter().map(process).collect()
}
