//! The page's time line. A lane is one thread, one depth of its regions, or one queue of a GPU.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use serde::Serialize;

use super::steps::{ByStep, Steps};
use crate::analysis::stack_sums::StackAmount;
use crate::analysis::{self, Function, Span, Timeline, Window};
use crate::output::text::names::fit_kernel;

const MAX_REGION_DEPTH: usize = 3;

/// A lane names this many of its regions or kernels, and sums the others.
const MAX_PARTS: usize = 12;

/// With this many samples of a thread in a step, their number alone tells how long it ran.
const ENOUGH_SAMPLES_PER_STEP: u64 = 20;

const KERNEL_WIDTH: usize = 60;

#[derive(Serialize)]
pub struct Lane {
    kind: LaneKind,
    title: String,
    /// A longer title, which tells apart threads of one name.
    detail: String,
    /// Each state, region or kernel, with the percentage of each step that it has taken.
    parts: Vec<(String, ByStep)>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum LaneKind {
    Thread,
    Region,
    Gpu,
}

#[derive(Serialize)]
pub struct Lanes {
    lanes: Vec<Lane>,
    /// The number of threads and queues that have no lane.
    left_out: usize,
    /// The number of calls of regions that were too short to be recorded with their times.
    calls_left_out: u64,
}

/// What one thread has done. Times are from the window's start.
#[derive(Default)]
struct ThreadEvents<'a> {
    running_ns: ByStep,
    /// The placeholder that each wait has in place of a stack, its checkpoints, and its nanoseconds.
    waits: Vec<(Option<&'a str>, Range<u64>, u64)>,
    /// A span's start is from the window's start here.
    regions: Vec<(Span, &'a str)>,
}

impl Lanes {
    /// Returns the lanes of up to `max_count` queues, and of as many threads. The busiest come first.
    pub fn of(window: &Window, steps: Steps, max_count: usize) -> Self {
        let mut lanes = gpu_lanes(window, steps);
        let mut events = collect_events(window, steps);
        let mut threads = Vec::new();
        for process in &window.processes {
            for thread in &process.threads {
                if let Some(events) = events.remove(&(&*process.host, thread.tid.0)) {
                    threads.push((process, thread, events));
                }
            }
        }
        threads
            .sort_by_cached_key(|(_, _, events)| Reverse((events.running_ns.total(), events.regions.len())));
        let left_out = lanes.len().saturating_sub(max_count) + threads.len().saturating_sub(max_count);
        lanes.truncate(max_count);
        for (process, thread, events) in threads.into_iter().take(max_count) {
            let name = analysis::thread_title([thread]);
            let detail = format!("{name}, thread {} of {}", thread.tid, process.title());
            let title = match process.rank {
                Some(rank) => format!("rank {rank}: {name}"),
                None => format!("{name} {}", thread.tid),
            };
            let regions = region_parts(events.regions, steps);
            let states = state_parts(events.running_ns, events.waits, steps);
            lanes.push(Lane::new(LaneKind::Thread, title, detail.clone(), states, steps));
            for parts in regions {
                let detail = format!("regions of {detail}");
                lanes.push(Lane::new(
                    LaneKind::Region,
                    "regions".into(),
                    detail,
                    longest_parts(parts),
                    steps,
                ));
            }
        }
        Self { lanes, left_out, calls_left_out: window.calls_left_out }
    }
}

impl Lane {
    /// Each part is given in nanoseconds.
    fn new(
        kind: LaneKind,
        title: String,
        detail: String,
        parts: Vec<(String, ByStep)>,
        steps: Steps,
    ) -> Self {
        let to_percent = |(step, time_ns): (u32, u64)| {
            let Range { start, end } = steps.range_ns(step);
            (step, (100.0 * time_ns as f64 / (end - start) as f64).round().min(100.0) as u64)
        };
        let parts = parts.into_iter().filter(|(_, time)| time.total() > 0);
        let parts = parts.map(|(name, time)| (name, time.iter().map(to_percent).collect())).collect();
        Self { kind, title, detail, parts }
    }
}

/// Returns the events of each thread that has any, by its host and its tid.
fn collect_events(window: &Window, steps: Steps) -> HashMap<(&str, u32), ThreadEvents<'_>> {
    let ns_per_weight = window.sampled().and_then(|sampling| sampling.cpu_ns_per_weight());
    let tables = &window.blocked.tables;
    let mut events: HashMap<_, ThreadEvents<'_>> = HashMap::default();
    for timeline in &window.timelines {
        let key_of = |thread: u32| (&*timeline.host, timeline.threads[thread as usize].1.0);
        if let Some(ns_per_weight) = ns_per_weight {
            for (thread, running_ns) in (0..).zip(running_times(timeline, ns_per_weight, steps)) {
                if !running_ns.is_zero() {
                    events.entry(key_of(thread)).or_default().running_ns.add_all(&running_ns);
                }
            }
        }
        for wait in &timeline.waits {
            let leaf = &*tables.innermost_function(wait.stack.node).name;
            let placeholder = [Function::NO_STACK, Function::WAITING_FOR_CPU].contains(&leaf).then_some(leaf);
            let between_ns = steps.elapsed_range_ns(timeline.start_unix_ns, &wait.between_ns);
            events.entry(key_of(wait.thread)).or_default().waits.push((
                placeholder,
                between_ns,
                wait.waited_ns,
            ));
        }
        for span in &timeline.spans {
            let start_ns = steps.elapsed_ns(timeline.start_unix_ns, span.start_ns);
            let regions = &mut events.entry((&timeline.host, span.tid.0)).or_default().regions;
            regions.push((Span { start_ns, ..*span }, &timeline.region_names[span.region as usize]));
        }
    }
    events
}

/// Returns the time for which each of a timeline's threads ran, as far as its samples tell.
fn running_times(timeline: &Timeline, ns_per_weight: u64, steps: Steps) -> Vec<ByStep> {
    let mut by_thread = vec![ByStep::default(); timeline.threads.len()];
    for sample in &timeline.samples {
        let at_ns = steps.elapsed_ns(timeline.start_unix_ns, sample.after_ns);
        let time_ns = sample.weight.saturating_mul(ns_per_weight);
        let running_ns = &mut by_thread[sample.thread as usize];
        if time_ns <= steps.length_ns / ENOUGH_SAMPLES_PER_STEP {
            running_ns.add(steps.at(at_ns), time_ns);
        } else {
            // Samples are not evenly spaced, so each is spread over twice the time that it stands for.
            let start_ns = at_ns.saturating_sub(time_ns).saturating_sub(time_ns / 2);
            running_ns.add_all(&steps.spread(time_ns, start_ns..at_ns.saturating_add(time_ns / 2)));
        }
    }
    by_thread
}

/// Returns the time in which a thread ran, was blocked, and waited for a CPU.
///
/// A wait is known only to lie between two checkpoints. So it is put where the thread did nothing else.
fn state_parts(
    running_ns: ByStep,
    mut waits: Vec<(Option<&str>, Range<u64>, u64)>,
    steps: Steps,
) -> Vec<(String, ByStep)> {
    let mut free_ns: Vec<u64> =
        (0..steps.count).map(|step| steps.range_ns(step)).map(|range| range.end - range.start).collect();
    for (step, time_ns) in running_ns.iter() {
        free_ns[step as usize] = free_ns[step as usize].saturating_sub(time_ns);
    }
    // Time without a stack can lie anywhere in the window, so it takes what the other waits leave.
    waits.sort_by_key(|(placeholder, ..)| placeholder.is_some());
    let [mut blocked, mut ready] = [ByStep::default(), ByStep::default()];
    for (placeholder, between_ns, waited_ns) in waits {
        let overlaps = steps.overlaps(between_ns);
        let room: ByStep = overlaps.map(|(step, ns)| (step, ns.min(free_ns[step as usize]))).collect();
        let placed = room.scaled_to(waited_ns.min(room.total()));
        for (step, time_ns) in placed.iter() {
            free_ns[step as usize] = free_ns[step as usize].saturating_sub(time_ns);
        }
        let state = if placeholder == Some(Function::WAITING_FOR_CPU) { &mut ready } else { &mut blocked };
        state.add_all(&placed);
    }
    vec![("running".into(), running_ns), ("waiting for a CPU".into(), ready), ("blocked".into(), blocked)]
}

/// Returns the time of each of a thread's regions, for each depth of nesting.
fn region_parts(mut regions: Vec<(Span, &str)>, steps: Steps) -> Vec<BTreeMap<&str, ByStep>> {
    regions.sort_by_key(|(span, _)| (span.stack_id, span.start_ns, Reverse(span.length_ns), span.region));
    let mut by_depth: Vec<BTreeMap<&str, ByStep>> = Vec::new();
    for nesting in regions.chunk_by(|(one, _), (other, _)| one.stack_id == other.stack_id) {
        let mut open_ends_ns: Vec<u64> = Vec::new();
        for (span, name) in nesting {
            while open_ends_ns.pop_if(|end_ns| *end_ns <= span.start_ns).is_some() {}
            let (depth, end_ns) = (open_ends_ns.len(), span.start_ns.saturating_add(span.length_ns));
            open_ends_ns.push(end_ns);
            if depth < MAX_REGION_DEPTH {
                by_depth.resize(by_depth.len().max(depth + 1), BTreeMap::new());
                by_depth[depth].entry(name).or_default().extend(steps.overlaps(span.start_ns..end_ns));
            }
        }
    }
    by_depth
}

/// Returns a lane for each queue, the busiest first.
fn gpu_lanes(window: &Window, steps: Steps) -> Vec<Lane> {
    let Some(gpu) = &window.gpu else { return Vec::new() };
    let mut lanes = Vec::new();
    for queue in &gpu.sums.queues {
        let mut by_name: BTreeMap<&str, ByStep> = BTreeMap::new();
        for work in &queue.work {
            let time_ns = steps.elapsed_range_ns(work.start_unix_ns, &(0..work.length_ns));
            by_name.entry(&work.name).or_default().extend(steps.overlaps(time_ns));
        }
        let busy_ns = by_name.values().map(ByStep::total).fold(0, u64::saturating_add);
        let parts =
            longest_parts(by_name).into_iter().map(|(name, time)| (fit_kernel(&name, KERNEL_WIDTH), time));
        let title = format!("{}, queue {}", gpu.title(queue.device), queue.queue);
        let detail = format!("{title} of process {}", queue.pid);
        lanes.push((busy_ns, Lane::new(LaneKind::Gpu, title, detail, parts.collect(), steps)));
    }
    lanes.sort_by_key(|(busy_ns, _)| Reverse(*busy_ns));
    lanes.into_iter().map(|(_, lane)| lane).collect()
}

fn longest_parts(by_name: BTreeMap<&str, ByStep>) -> Vec<(String, ByStep)> {
    let mut parts: Vec<(String, ByStep)> =
        by_name.into_iter().map(|(name, time)| (name.into(), time)).collect();
    parts.sort_by_cached_key(|(_, time)| Reverse(time.total()));
    if parts.len() > MAX_PARTS + 1 {
        let others = parts.split_off(MAX_PARTS);
        let time = others.iter().flat_map(|(_, time)| time.iter()).collect();
        parts.push((format!("({} others)", others.len()), time));
    }
    parts
}
