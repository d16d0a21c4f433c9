//! The facts about a window that several export formats need.

use std::collections::HashMap;

use perftap_common::process::{Pid, Tid};

use crate::analysis::gpu::places::Place;
use crate::analysis::{Gpu, Profile, QueueTimeline, ThreadSummary, Window, WindowSampling, thread_title};

/// Returns the stacks in which threads blocked if `is_off_cpu`, and otherwise the stacks of the samples.
pub fn profile_of(window: &Window, is_off_cpu: bool) -> &Profile {
    if is_off_cpu { &window.blocked } else { &window.profile }
}

/// Returns the name of the last window's session. An output directory can hold those of several sessions.
pub fn session_name(windows: &[Window]) -> &str {
    windows.last().map_or("", |window| &window.session)
}

/// Returns the start of the earliest window, or 0 if no window's start is known.
pub fn first_start_unix_ns(windows: &[Window]) -> u64 {
    windows.iter().filter_map(|window| window.start_unix_ns).min().unwrap_or(0)
}

pub fn window_title(window: &Window) -> String {
    match &window.label {
        Some(label) => format!("window {}: {label}", window.numbers()),
        None => format!("window {}", window.numbers()),
    }
}

pub fn queue_title(gpu: &Gpu, queue: &QueueTimeline) -> String {
    format!("GPU {}, queue {}", gpu.numbers[queue.device], queue.queue)
}

/// Returns the title of the track that has a device's idle time.
pub fn idle_title(gpu: &Gpu, device: usize) -> String {
    format!("GPU {}, idle", gpu.numbers[device])
}

/// Returns the name of a gap, as in `idle: blocked in next_batch`.
pub fn gap_title(cause: &Place<'_>) -> String {
    match cause.caller.name {
        name if !cause.is_known() => format!("idle: {name}"),
        name if cause.is_blocked => format!("idle: blocked in {name}"),
        name => format!("idle: running in {name}"),
    }
}

/// Returns the CPU time that a sample at the window's highest rate stands for, if the sampled event is a clock.
pub fn cpu_ns_per_sample(window: &Window) -> Option<u64> {
    window.sampling.as_ref()?.cpu_ns_per_sample()
}

/// Returns the CPU time that a weight of 1 stands for, if the sampled event is a clock.
pub fn cpu_ns_per_weight(window: &Window) -> Option<u64> {
    window.sampling.as_ref()?.cpu_ns_per_weight()
}

/// Returns sentences that say what an export of the window leaves out, and what the window could not see.
pub fn caveats(window: &Window) -> Vec<String> {
    let mut caveats = Vec::new();
    if let Some(filter) = &window.filter {
        caveats.push(format!("only the samples of {filter} are here"));
    }
    caveats.extend(
        window.time_kind().map(|kind| format!("stacks and functions are weighted by {}", kind.describe())),
    );
    if window.sampling.is_none() {
        caveats.push("no samples were taken".into());
    }
    if let Some(rates) = window.sampling.as_ref().and_then(WindowSampling::describe_mixed_rates) {
        caveats.push(format!(
            "processes were sampled at {rates}, so compare their weights and not their samples"
        ));
    }
    caveats.extend_from_slice(&window.warnings);
    caveats
}

/// Identifies a thread across hosts and windows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ThreadKey<'a> {
    pub host: &'a str,
    pub pid: Pid,
    pub tid: Tid,
}

/// Returns a title for each thread. A timeline has one track for a thread, so the title covers the names
/// that the thread had in all of the windows.
pub fn thread_titles(windows: &[Window]) -> HashMap<ThreadKey<'_>, String> {
    let mut appearances: HashMap<ThreadKey<'_>, Vec<&ThreadSummary>> = HashMap::new();
    for process in windows.iter().flat_map(|window| &window.processes) {
        for thread in &process.threads {
            let key = ThreadKey { host: &process.host, pid: process.pid, tid: thread.tid };
            appearances.entry(key).or_default().push(thread);
        }
    }
    appearances.into_iter().map(|(key, threads)| (key, thread_title(threads))).collect()
}
