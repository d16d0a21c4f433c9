//! Builds the summaries of a window's processes and threads. A process can be in several files, as after `exec`.

use std::collections::BTreeMap;

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{Missing, MissingStatus};
use perftap_common::recording::window_file::WindowFile;

use super::counters;
use super::profiles::why_unsampled;
use crate::analysis::model::{NameHistory, NoSamples, ProcessSummary, ThreadSummary};
use crate::recording::read::MergedFile;

/// What the files say of one process.
#[derive(Default)]
struct CollectedProcess<'a> {
    /// The files that list one of its threads.
    files: Vec<&'a WindowFile>,
    threads: BTreeMap<Tid, NameHistory<'a>>,
}

/// Returns the processes, sorted by host and pid.
pub fn summarize_processes(files: &[MergedFile]) -> Vec<ProcessSummary> {
    let mut processes: BTreeMap<(&str, Pid), CollectedProcess<'_>> = BTreeMap::new();
    for MergedFile { contents, samples, .. } in files {
        for (index, thread) in contents.profile.threads.iter().enumerate() {
            let process = processes.entry((&contents.begin.host, thread.pid)).or_default();
            if !process.files.last().is_some_and(|last| std::ptr::eq(*last, contents)) {
                process.files.push(contents);
            }
            let (selected, all) = (samples.selected.by_thread[index], samples.all.by_thread[index]);
            process.threads.entry(thread.tid).or_default().add(&thread.name, selected, all.samples);
        }
    }
    processes.into_iter().map(|((host, pid), process)| summarize_process(host, pid, process)).collect()
}

fn summarize_process(
    host: &str,
    pid: Pid,
    CollectedProcess { files, threads }: CollectedProcess<'_>,
) -> ProcessSummary {
    let main_thread = threads.get(&pid.main_thread()).or(threads.values().next());
    let has_samples = threads.values().any(|history| !history.sampled.is_empty());
    let summarize_thread = |(tid, history): (Tid, NameHistory<'_>)| ThreadSummary {
        tid,
        name: history.last.into(),
        samples: history.sampled.values().map(|name| name.samples).sum(),
        all_samples: history.sampled.values().map(|name| name.all_samples).sum(),
        names: history.sampled.into_values().collect(),
        counters: counters::sum_thread(&files, pid, tid),
    };
    ProcessSummary {
        host: host.into(),
        pid,
        rank: files.iter().find_map(|file| file.rank_of(pid)),
        command: main_thread.map_or("", |history| history.last).into(),
        counters: counters::sum_process(&files, pid),
        unsampled: if has_samples {
            None
        } else {
            files.iter().find_map(|file| why_process_unsampled(file, pid))
        },
        threads: threads.into_iter().map(summarize_thread).collect(),
    }
}

/// Returns why a process that has no samples may not have been idle.
fn why_process_unsampled(file: &WindowFile, pid: Pid) -> Option<NoSamples> {
    why_unsampled(file).or_else(|| {
        let unsampled = file.unsampled.as_ref().filter(|unsampled| unsampled.processes.contains(&pid))?;
        Some(NoSamples::Failed(Missing { status: MissingStatus::NotCounted, why: unsampled.why.clone() }))
    })
}
