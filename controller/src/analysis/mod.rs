//! Turns the files of a window into the model. It touches no file, process or shared memory.
#![forbid(unsafe_code)]

pub mod calls;
mod counters;
mod cross_check;
pub mod diff;
pub mod fail_if;
pub mod hotness;
mod metrics;
mod model;
mod processes;
mod ranks;
mod regions;
mod samples;
pub mod scripts;
mod series;
mod stacks;
mod ticks;
mod unseen;

pub use model::*;
pub use processes::thread_title;
pub use samples::{NoSamples, Samples};
pub use ticks::TickErrors;

use std::collections::BTreeMap;

use perftap_common::recording::frame;
use perftap_common::recording::part::Part;

use crate::recording::read::{Recorded, RecordedPart};
use crate::recording::symbols::Names;

pub fn window(mut recorded: Recorded, names: &Names) -> Window {
    // This withdraws counters that lack much, so it comes before anything reads them.
    let disagreements = cross_check::apply(&mut recorded.parts);
    let (blocks, cpu_samples) =
        (recorded.merged.blocks.drain().collect(), recorded.merged.cpu_samples.clone().into_iter().collect());
    let timelines = recorded.parts.iter_mut().map(timeline).collect();
    let (profile, blocked, unnamed) = stacks::profiles(std::mem::take(&mut recorded.merged), names);
    let recorded = &recorded;
    let parts: Vec<_> = recorded.parts.iter().map(|recorded| &recorded.part).collect();
    let first = parts.first().map(|part| &part.begin);
    let start_unix_ns = first.map(|begin| begin.start_unix_ns);
    let end_unix_ns =
        parts.iter().filter_map(|part| Some(part.begin.start_unix_ns.saturating_add(part.elapsed_ns?))).max();
    let last_on_time =
        parts.iter().rfind(|part| !part.begin.joined_late).map(|part| part.begin.start_unix_ns);
    let first_on_time =
        parts.iter().find(|part| !part.begin.joined_late).map(|part| part.begin.start_unix_ns);
    let (hosts, skew_doubt_ns) = clocks(&parts);
    let (is_whole, interruptions) = unseen::interruptions(recorded);
    let per_cpu = parts.iter().filter(|part| part.begin.is_per_cpu);
    let cpu_skew_ns = per_cpu.clone().map(|part| part.begin.start_span_ns).max();
    let processes = processes::of(&recorded.parts);
    let mut process_count = processes.len() as u64;
    let threads = processes.iter().flat_map(|process| &process.threads);
    let mut thread_count = threads.filter(|thread| thread.name != frame::Thread::AGENT).count() as u64;
    for births in parts.iter().filter_map(|part| part.births.as_ref()) {
        process_count = process_count.saturating_add(births.unlisted_processes);
        thread_count = thread_count.saturating_add(births.unlisted_threads);
    }
    let mut window = Window {
        number: recorded.number,
        session: first.map(|begin| begin.session.clone()).unwrap_or_default(),
        label: recorded.label.clone().or_else(|| first?.label.clone()),
        start_unix_ns,
        duration_ns: start_unix_ns.zip(end_unix_ns).map(|(start, end)| end - start),
        start_skew_ns: cpu_skew_ns
            .max(first.map(|_| last_on_time.zip(first_on_time).map_or(0, |(last, first)| last - first))),
        stop_skew_ns: per_cpu.filter(|part| part.ending.is_some()).map(|part| part.span_ns).max(),
        is_per_cpu: cpu_skew_ns.is_some(),
        own_metrics: first.map(|begin| begin.metrics.clone()).unwrap_or_default(),
        cpus: counters::of_cpus(&parts),
        series: parts.iter().map(|part| series::of(part, start_unix_ns.unwrap_or(0))).collect(),
        is_complete: is_whole && recorded.damage.is_empty(),
        counters: counters::of_window(&parts),
        sampling: stacks::sampling(&parts),
        lost_samples: parts.iter().fold(0, |sum, part| sum.saturating_add(part.lost_samples)),
        profile,
        blocked,
        timelines,
        blocks,
        cpu_samples,
        calls_left_out: parts.iter().fold(0, |sum, part| sum.saturating_add(part.regions.spans.left_out)),
        is_being_written: recorded
            .parts
            .iter()
            .any(|one| one.is_being_written && !has_sequel(one, &recorded.parts)),
        ranks: None,
        hosts,
        skew_doubt_ns,
        cause: parts.iter().find_map(|part| part.cause.clone()),
        processes,
        process_count,
        thread_count,
        regions: regions::of(&recorded.parts),
        filter: None,
        agent_cpu_ns: parts.iter().fold(0, |sum, part| sum.saturating_add(part.agent_cpu_ns)),
        warnings: Vec::new(),
        damage: recorded.damage.clone(),
    };
    window.ranks = ranks::of(&window, &recorded.parts);
    let caveats = parts.iter().flat_map(|part| part.caveats.iter().cloned());
    let all = recorded
        .damage
        .iter()
        .cloned()
        .chain(interruptions)
        .chain(caveats)
        .chain(disagreements)
        .chain(samples::unsampled_warning(&window))
        .chain(unseen::blind_spots(&window))
        .chain(unnamed);
    let mut seen = std::collections::HashSet::new();
    window.warnings = all.filter(|warning| seen.insert(warning.clone())).collect();
    window
}

fn timeline(RecordedPart { part, digest, .. }: &mut RecordedPart) -> Timeline {
    let spans = [std::mem::take(&mut part.regions.spans.ended), std::mem::take(&mut part.regions.spans.open)]
        .concat();
    Timeline {
        host: part.begin.host.clone(),
        start_unix_ns: part.begin.start_unix_ns,
        threads: part.profile.threads.iter().map(|thread| (thread.pid, thread.tid)).collect(),
        moments: std::mem::take(&mut digest.moments),
        region_names: part
            .regions
            .names
            .iter()
            .filter(|_| !spans.is_empty())
            .map(|region| region.name.clone())
            .collect(),
        spans,
    }
}

/// How many hosts there are, and how far apart two of their clocks can be.
fn clocks(parts: &[&Part]) -> (usize, Option<u64>) {
    let hosts: BTreeMap<&str, _> = parts.iter().map(|part| (&*part.begin.host, part.clock)).collect();
    let doubts: Option<Vec<u64>> = hosts.values().map(|clock| Some(clock.as_ref()?.doubt_ns)).collect();
    let of_two_worst = |mut doubts: Vec<u64>| {
        doubts.sort_unstable();
        doubts.into_iter().rev().take(2).fold(0, u64::saturating_add)
    };
    (hosts.len(), if hosts.len() < 2 { Some(0) } else { doubts.map(of_two_worst) })
}

/// Whether its process has gone on in another file, as after `exec`.
fn has_sequel(one: &RecordedPart, all: &[RecordedPart]) -> bool {
    let begin = &one.part.begin;
    let mut later =
        all.iter().map(|other| &other.part.begin).filter(|other| other.start_unix_ns > begin.start_unix_ns);
    later.any(|other| (&other.host, other.process) == (&begin.host, begin.process))
}
