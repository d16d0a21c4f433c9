//! Finds the processes and threads of a window that were not sampled.

use std::collections::HashSet;

use perftap_common::recording::window_file::WindowFile;

use crate::analysis::model::{NoSamples, ThreadShare, Unsampled, UnsampledProcess, Window};

/// Returns what was not sampled, by its reasons. The window's processes must be built.
pub fn find_unsampled(window: &Window, files: &[&WindowFile]) -> Vec<Unsampled> {
    if window.sampling.is_none() {
        return Vec::new();
    }
    let mut parts = Vec::new();
    let mut named = HashSet::new();
    for file in files {
        let Some(unsampled) = &file.unsampled else { continue };
        let host = &file.begin.host;
        let mut processes = Vec::new();
        for pid in &unsampled.processes {
            if named.insert((host, *pid)) {
                processes.push(UnsampledProcess { host: host.clone(), pid: pid.0, rank: file.rank_of(*pid) });
            }
        }
        // A process that has called `exec` is in several files, and counts once.
        if !processes.is_empty() {
            let threads = ThreadShare::of_some(unsampled.threads, unsampled.of);
            parts.push(Unsampled { processes, threads, why: unsampled.why.clone() });
        }
    }
    for process in &window.processes {
        let why = match &process.unsampled {
            Some(NoSamples::Failed(missing)) => &missing.why,
            Some(NoSamples::Off) => "sampling was turned off with -F 0",
            Some(NoSamples::Filtered) | None => continue,
        };
        if !named.contains(&(&process.host, process.pid)) {
            let process =
                UnsampledProcess { host: process.host.clone(), pid: process.pid.0, rank: process.rank };
            parts.push(Unsampled { processes: vec![process], threads: None, why: why.into() });
        }
    }
    Unsampled::join(parts)
}
