//! Turns the files of a window into the model. It touches no file, process or shared memory.
#![forbid(unsafe_code)]

mod counters;
pub mod hotness;
mod metrics;
mod model;
mod processes;
mod series;
mod stacks;
mod unseen;

pub use model::*;

use crate::reading::Recorded;
use crate::symbols::Names;

pub fn window(recorded: &Recorded, names: &Names) -> Window {
    let parts: Vec<_> = recorded.parts.iter().map(|recorded| &recorded.part).collect();
    let first = parts.first().map(|part| &part.begin);
    let start_unix_ns = first.map(|begin| begin.start_unix_ns);
    let end_unix_ns =
        parts.iter().filter_map(|part| Some(part.begin.start_unix_ns.saturating_add(part.elapsed_ns?))).max();
    let last_on_time =
        parts.iter().rfind(|part| !part.begin.joined_late).map(|part| part.begin.start_unix_ns);
    let first_on_time =
        parts.iter().find(|part| !part.begin.joined_late).map(|part| part.begin.start_unix_ns);
    let (profile, unnamed) = stacks::profile(&parts, names);
    let (is_whole, interruptions) = unseen::interruptions(recorded);
    let per_cpu = parts.iter().filter(|part| part.begin.is_per_cpu);
    let cpu_skew_ns = per_cpu.clone().map(|part| part.begin.start_span_ns).max();
    let mut window = Window {
        number: recorded.number,
        session: first.map(|begin| begin.session.clone()).unwrap_or_default(),
        label: first.and_then(|begin| begin.label.clone()),
        start_unix_ns,
        duration_ns: start_unix_ns.zip(end_unix_ns).map(|(start, end)| end - start),
        start_skew_ns: cpu_skew_ns
            .or(first.map(|_| last_on_time.zip(first_on_time).map_or(0, |(last, first)| last - first))),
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
        processes: processes::of(&parts),
        agent_cpu_ns: parts.iter().fold(0, |sum, part| sum.saturating_add(part.agent_cpu_ns)),
        warnings: Vec::new(),
        damage: recorded.damage.clone(),
    };
    let caveats = parts.iter().flat_map(|part| part.caveats.iter().cloned());
    let all = recorded
        .damage
        .iter()
        .cloned()
        .chain(interruptions)
        .chain(caveats)
        .chain(unseen::blind_spots(&window))
        .chain(unnamed);
    let mut seen = std::collections::HashSet::new();
    window.warnings = all.filter(|warning| seen.insert(warning.clone())).collect();
    window
}
