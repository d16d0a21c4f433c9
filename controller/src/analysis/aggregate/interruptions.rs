//! Finds the times during a window at which some agent was not measuring, from how its files begin and end.

use std::collections::HashMap;

use perftap_common::rank;
use perftap_common::recording::codec::Flaw;
use perftap_common::recording::frame::Ending;

use crate::recording::read::{MergedFile, ReadProblems};
use crate::support::sum::saturating_sum;
use crate::support::units::time;

pub struct Interruptions {
    /// Whether every agent measured until the window closed. A late start, and the short gap at an `exec`,
    /// have a warning but do not count against this.
    pub is_uninterrupted: bool,
    pub warnings: Vec<String>,
}

/// Examines a window's `files`, which are sorted by their start.
pub fn find_interruptions(files: &[MergedFile], problems: &ReadProblems) -> Interruptions {
    let mut warnings = Vec::new();
    let mut is_uninterrupted = problems.empty_files == 0 && !files.is_empty();
    if problems.empty_files > 0 {
        warnings.push("an agent ended, or ran out of disk, before it had written anything".into());
    } else if files.is_empty() && problems.damage.is_empty() {
        warnings
            .push("no agent recorded this window: it closed, or they ended, before any had seen it".into());
    }

    let window_start_ns = files.first().map_or(0, |first| first.contents.begin.start_unix_ns);
    let mut indices_by_process: HashMap<_, Vec<usize>> = HashMap::new();
    for (index, MergedFile { contents, .. }) in files.iter().enumerate() {
        indices_by_process.entry((&contents.begin.host, contents.begin.process)).or_default().push(index);
    }
    let mut gaps_ns: Vec<u64> = Vec::new();
    for (index, MergedFile { contents, is_being_written, .. }) in files.iter().enumerate() {
        let begin = &contents.begin;
        let who = match contents.cgroup {
            Some(_) => format!("the cgroup on {}", begin.host),
            None => rank::describe_process(begin.rank, &begin.host, begin.process.pid),
        };
        let of_same_process = &indices_by_process[&(&begin.host, begin.process)];
        if index > 0 && begin.joined_late && of_same_process[0] == index {
            let delay = time(begin.start_unix_ns - window_start_ns);
            warnings.push(format!("{who} joined {delay} after the window opened"));
        }

        let next_index = of_same_process.get(of_same_process.partition_point(|other| *other <= index));
        let next_start_ns = next_index.map(|next| files[*next].contents.begin.start_unix_ns);
        let end_ns = begin.start_unix_ns.saturating_add(contents.elapsed_ns.unwrap_or(0));
        let until = time(end_ns - window_start_ns);
        let warning = match (contents.ending, next_start_ns) {
            (Some(Ending::Stopped), _) | (Some(Ending::JobEnded), None) => continue,
            (Some(Ending::Aborted), _) => Some(format!("{who} was measured for {until} only")),
            // The gaps between a cgroup's files have a warning of their own.
            (Some(Ending::Suspended), Some(_)) if contents.cgroup.is_some() => continue,
            (Some(Ending::Suspended), None) if contents.cgroup.is_some() => {
                Some(format!("{who} was measured for {until} only"))
            }
            (Some(Ending::Suspended | Ending::JobEnded), Some(next_start_ns)) => {
                gaps_ns.push(next_start_ns.saturating_sub(end_ns));
                continue;
            }
            // Damage has a warning of its own.
            _ if matches!(contents.flaw, Some(Flaw::Damaged { .. })) => None,
            (Some(Ending::Suspended), None) => Some(format!(
                "{who} was measured for {until} only: it then changed user or namespace, or became a program \
                 that loads no preloaded library; launch it with --outside"
            )),
            (None, None) if *is_being_written => {
                Some(format!("the window has not been closed for {who}; this is its first {until}"))
            }
            (None, _) => Some(format!(
                "the recording of {who} breaks off after {until}: the job or its agent was killed, or the file \
                 was cut short"
            )),
        };
        is_uninterrupted = false;
        warnings.extend(warning);
    }
    if !gaps_ns.is_empty() {
        warnings.push(format!(
            "{} in all, while the agent started anew after exec, a change of rights or the end of the first \
             process ({}×)",
            time(saturating_sum(gaps_ns.iter().copied())),
            gaps_ns.len()
        ));
    }
    Interruptions { is_uninterrupted, warnings }
}
