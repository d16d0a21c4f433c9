//! The processes and threads of a window.

use std::collections::{BTreeMap, HashMap};

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::part::Part;

use super::model::{Process, Thread, ThreadName};
use super::{NoSamples, counters};

use crate::recording::read::RecordedPart;

#[derive(Default)]
struct Seen<'a> {
    parts: Vec<&'a Part>,
    threads: BTreeMap<Tid, Names<'a>>,
}

#[derive(Default)]
struct Names<'a> {
    last: &'a str,
    sampled: Vec<ThreadName>,
    /// The place of each name in `sampled`. Some threads take a new name for every request.
    places: HashMap<&'a str, usize>,
}

impl<'a> Names<'a> {
    fn add(&mut self, name: &'a str, samples: u64, all_samples: u64) {
        self.last = name;
        if all_samples == 0 {
            return;
        }
        let place = *self.places.entry(name).or_insert_with(|| {
            self.sampled.push(ThreadName { name: name.into(), samples: 0, all_samples: 0 });
            self.sampled.len() - 1
        });
        self.sampled[place].samples += samples;
        self.sampled[place].all_samples += all_samples;
    }
}

pub fn of(parts: &[RecordedPart]) -> Vec<Process> {
    let mut processes: BTreeMap<(&str, Pid), Seen<'_>> = BTreeMap::new();
    for RecordedPart { part, digest, .. } in parts {
        for (place, thread) in part.profile.threads.iter().enumerate() {
            let seen = processes.entry((&part.begin.host, thread.pid)).or_default();
            if !seen.parts.last().is_some_and(|last| std::ptr::eq(*last, part)) {
                seen.parts.push(part);
            }
            let names = seen.threads.entry(thread.tid).or_default();
            names.add(&thread.name, digest.thread_samples[place], digest.thread_totals[place].samples);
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
            .map_or("", |names| names.last)
            .into(),
        counters: counters::of_process(&seen.parts, pid),
        unsampled: seen
            .parts
            .iter()
            .find_map(|part| NoSamples::of(part))
            .filter(|_| seen.threads.values().all(|names| names.sampled.is_empty())),
        threads: (seen.threads.into_iter())
            .map(|(tid, names)| Thread {
                tid,
                name: names.last.into(),
                samples: names.sampled.iter().map(|named| named.samples).sum(),
                all_samples: names.sampled.iter().map(|named| named.all_samples).sum(),
                names: names.sampled,
                counters: counters::of_thread(&seen.parts, pid, tid),
            })
            .collect(),
    };
    processes.into_iter().map(process).collect()
}

/// Names one thread, as some windows saw it, where there is room for only one text. That is its last
/// name, after any others that had a real share of its samples.
pub fn thread_title<'a>(sightings: impl IntoIterator<Item = &'a Thread>) -> String {
    const MOST_SHOWN: u64 = 20;
    let mut names = Names::default();
    for thread in sightings {
        for named in &thread.names {
            names.add(&named.name, named.samples, named.all_samples);
        }
        names.last = &thread.name;
    }
    let whole: u64 = names.sampled.iter().map(|named| named.all_samples).sum();
    let is_shown = |named: &&ThreadName| named.name != names.last && named.all_samples > whole / MOST_SHOWN;
    let earlier = names.sampled.iter().filter(is_shown).map(|named| &*named.name);
    earlier.chain([names.last]).collect::<Vec<_>>().join(", ")
}
