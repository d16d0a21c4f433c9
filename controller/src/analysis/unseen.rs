//! Says what a window could not see.

use std::collections::HashMap;

use perftap_common::rank;
use perftap_common::recording::codec::Flaw;
use perftap_common::recording::frame::Ending;

use super::model::{self, Source, Window};
use crate::recording::read::{Recorded, RecordedPart};
use crate::support::units::{count, percent, time};

/// Returns whether every agent measured until the window closed, and where they did not.
pub fn interruptions(recorded: &Recorded) -> (bool, Vec<String>) {
    let mut warnings = Vec::new();
    let mut is_whole = recorded.stillborn == 0 && !recorded.parts.is_empty();
    if recorded.stillborn > 0 {
        warnings.push("an agent ended, or ran out of disk, before it had written anything".into());
    } else if recorded.parts.is_empty() && recorded.damage.is_empty() {
        warnings
            .push("no agent recorded this window: it closed, or they ended, before any had seen it".into());
    }
    let start_unix_ns = recorded.parts.first().map_or(0, |first| first.part.begin.start_unix_ns);
    let mut gaps: Vec<u64> = Vec::new();
    let mut by_process: HashMap<_, Vec<usize>> = HashMap::new();
    for (index, RecordedPart { part, .. }) in recorded.parts.iter().enumerate() {
        by_process.entry((&part.begin.host, part.begin.process)).or_default().push(index);
    }
    for (index, RecordedPart { part, is_being_written, .. }) in recorded.parts.iter().enumerate() {
        let begin = &part.begin;
        let own = &by_process[&(&begin.host, begin.process)];
        let next = own.get(own.partition_point(|other| *other <= index)).map(|next| &recorded.parts[*next]);
        let end_unix_ns = begin.start_unix_ns.saturating_add(part.elapsed_ns.unwrap_or(0));
        let (who, until) =
            (rank::who(begin.rank, &begin.host, begin.process.pid), time(end_unix_ns - start_unix_ns));
        if index > 0 && begin.joined_late && own[0] == index {
            warnings.push(format!(
                "{who} joined {} after the window opened",
                time(begin.start_unix_ns - start_unix_ns)
            ));
        }
        let warning = match (part.ending, next) {
            (Some(Ending::Stopped), _) | (Some(Ending::JobEnded), None) => continue,
            (Some(Ending::Aborted), _) => Some(format!("{who} was measured for {until} only")),
            (Some(Ending::Suspended | Ending::JobEnded), Some(next)) => {
                gaps.push(next.part.begin.start_unix_ns.saturating_sub(end_unix_ns));
                continue;
            }
            _ if matches!(part.flaw, Some(Flaw::Damaged { .. })) => None,
            (Some(Ending::Suspended), None) => Some(format!(
                "{who} was measured for {until} only: it then changed user or namespace, or became a program \
                 that loads no preloaded library; launch it with --outside"
            )),
            (None, None) if *is_being_written => {
                Some(format!("the window has not been closed for {who}; this is its first {until}"))
            }
            (None, _) => Some(format!(
                "the recording of {who} breaks off after {until}: the job or its agent was killed, or the file was cut short"
            )),
        };
        is_whole = false;
        warnings.extend(warning);
    }
    if !gaps.is_empty() {
        let gap = time(gaps.iter().copied().fold(0, u64::saturating_add));
        warnings.push(format!(
            "{gap} in all, while the agent started anew after exec, a change of rights or the end of the first process ({}×)",
            gaps.len()
        ));
    }
    (is_whole, warnings)
}

pub fn blind_spots(window: &Window) -> Vec<String> {
    let mut warnings = Vec::new();
    let (samples, cut) =
        (window.profile.samples(), window.profile.samples() - window.profile.whole_samples());
    if window.lost_samples > 0 {
        let share = percent(window.lost_samples, window.all_samples().saturating_add(window.lost_samples));
        warnings.push(format!(
            "{} samples ({share}) were lost to full buffers; lower -F or --stack-size, or raise `ulimit -l`",
            count(window.lost_samples)
        ));
    }
    if cut > 0 {
        warnings.push(format!(
            "{} of {} stacks ({}) are cut short of their root, by --stack-size or by code with no unwind rules",
            count(cut),
            count(samples),
            percent(cut, samples)
        ));
    }
    warnings.extend(missing_ranks(window));
    warnings.extend(unseen_kernel(window));
    warnings.extend(own_reads(window));

    let sampling =
        window.sampling.iter().filter_map(|sampling| Some(("samples", sampling.source.as_ref().err()?)));
    let counters =
        window.counters.iter().filter_map(|counter| Some((&*counter.name, counter.outcome.as_ref().err()?)));
    let mut by_reason: Vec<(&str, Vec<&str>)> = Vec::new();
    for (name, missing) in sampling.chain(counters) {
        match by_reason.iter_mut().find(|(why, _)| *why == missing.why) {
            Some((_, names)) => names.push(name),
            None => by_reason.push((&missing.why, vec![name])),
        }
    }
    warnings.extend(by_reason.into_iter().map(|(why, names)| format!("{}: {why}", names.join(", "))));
    warnings
}

fn missing_ranks(window: &Window) -> Option<String> {
    let ranks = window.ranks.as_ref()?;
    let is_missing = |number: &u32| ranks.each.binary_search_by_key(number, |rank| rank.number).is_err();
    let missing: Vec<String> =
        (0..ranks.expected?).filter(is_missing).take(9).map(|number| number.to_string()).collect();
    let which = match missing.len() {
        0 => return None,
        1 => format!("rank {}", missing[0]),
        2..=8 => format!("ranks {}", missing.join(", ")),
        _ => format!("ranks {} and more", missing[..8].join(", ")),
    };
    Some(format!(
        "{which} of {}: no file of this window is here; a node with a disk of its own keeps it there",
        ranks.expected?
    ))
}

/// A thread reads its counters at each edge of a region, and the kernel takes that for its input.
fn own_reads(window: &Window) -> Option<String> {
    const BYTES_A_CALL: u64 = 200;
    let calls = window.regions.iter().map(|region| region.calls).fold(0, u64::saturating_add);
    let all = model::value(&window.counters, "read-bytes").filter(|all| *all > 0)?;
    (calls.saturating_mul(BYTES_A_CALL) > all / 100).then(|| {
        format!("read-bytes includes the regions' reads of their counters, some {BYTES_A_CALL} bytes for each call")
    })
}

fn unseen_kernel(window: &Window) -> Option<String> {
    let is_user_only =
        |counter: &&model::Counter| counter.outcome.as_ref().is_ok_and(|c| c.source == Source::PerfUserOnly);
    let counters: Vec<&str> =
        window.counters.iter().filter(is_user_only).map(|counter| &*counter.name).collect();
    let is_unsampled =
        window.sampling.as_ref().is_some_and(|sampling| sampling.source == Ok(Source::PerfUserOnly));
    let what = match (is_unsampled, counters.join(", ")) {
        (false, counters) if counters.is_empty() => return None,
        (true, counters) if counters.is_empty() => "not sampled".into(),
        (true, counters) => format!("not sampled, and left out of {counters}"),
        (false, counters) => format!("left out of {counters}"),
    };
    let share = window.kernel_share().map(|share| format!(" ({share} of the CPU time)"));
    Some(format!(
        "kernel time{} is {what}; that needs root or kernel.perf_event_paranoid=1",
        share.unwrap_or_default()
    ))
}
