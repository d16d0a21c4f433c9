//! Says what the window of a cgroup has missed.
//!
//! The agent of a cgroup continues a window in a new file whenever processes have entered or left, and when
//! the cgroup has become empty. The file of an empty cgroup has no readings.

use perftap_common::metric::{SYSTEM_TIME, USER_TIME};
use perftap_common::recording::frame::{CgroupChange, CgroupChangeKind};
use perftap_common::recording::window_file::WindowFile;

use super::counters;
use crate::analysis::model;
use crate::recording::read::MergedFile;
use crate::support::sum::saturating_sum;
use crate::support::units::{TICK_NS, count, list_first, time};

const EMPTY: &str = "the cgroup had no process to measure";

/// The number of processes that one warning names, at most.
const MAX_NAMED: usize = 4;

/// Returns the warnings about `files`, which are sorted by their start. If the cgroup was empty throughout,
/// this withdraws the counters and the samples instead.
pub fn check_window(files: &mut [MergedFile]) -> Vec<String> {
    if files.iter().all(|file| is_of_empty_cgroup(&file.contents)) {
        let missing = Err(counters::not_counted(EMPTY));
        for MergedFile { contents, .. } in files.iter_mut() {
            let counters = contents.begin.counters.iter_mut().map(|counter| &mut counter.source);
            for source in
                counters.chain(contents.begin.sampling.as_mut().map(|sampling| &mut sampling.source))
            {
                counters::weaken_source(source, &missing);
            }
        }
    } else {
        // An agent with no process may have got no ring, which must not make the other files' samples missing.
        for file in files.iter_mut().filter(|file| is_of_empty_cgroup(&file.contents)) {
            file.contents.begin.sampling = None;
        }
    }
    let files: Vec<&WindowFile> = files.iter().map(|file| &file.contents).collect();
    let of_cgroup: Vec<&WindowFile> = files.iter().copied().filter(|file| file.cgroup.is_some()).collect();
    if of_cgroup.is_empty() {
        return Vec::new();
    }
    let activities = of_cgroup.iter().filter_map(|file| file.cgroup.as_ref());
    let changes: Vec<&CgroupChange> = activities.flat_map(|activity| &activity.changes).collect();
    let warnings = [
        describe_entered(&changes),
        describe_missed(&changes),
        describe_left(&changes),
        describe_ended(&changes),
        describe_empty_time(&of_cgroup, files.len()),
        describe_gaps(&of_cgroup),
        describe_uncounted_cpu(&files),
    ];
    warnings.into_iter().flatten().collect()
}

fn is_of_empty_cgroup(file: &WindowFile) -> bool {
    file.cgroup.is_some() && file.readings.is_empty()
}

fn describe_entered(changes: &[&CgroupChange]) -> Option<String> {
    let mut entered = Vec::new();
    let (mut longest_ns, mut total_cpu_ns, mut total_faults) = (0, 0_u64, 0_u64);
    for change in changes {
        if let CgroupChangeKind::Entered { delay_ns, cpu_ns, faults } = change.kind {
            entered.push(*change);
            longest_ns = delay_ns.max(longest_ns);
            total_cpu_ns = total_cpu_ns.saturating_add(cpu_ns);
            total_faults = total_faults.saturating_add(faults);
        }
    }
    Some(format!(
        "{} appeared in the cgroup, and measuring began within {}; up to {} of CPU time and {} page faults \
         from before that are not counted",
        name_processes(&entered)?,
        time(longest_ns),
        time(total_cpu_ns),
        count(total_faults)
    ))
}

fn describe_left(changes: &[&CgroupChange]) -> Option<String> {
    let (mut left, mut longest_ns) = (Vec::new(), 0);
    for change in changes {
        if let CgroupChangeKind::Left { delay_ns } = change.kind {
            left.push(*change);
            longest_ns = delay_ns.max(longest_ns);
        }
    }
    Some(format!(
        "{} left the cgroup, and measuring ended within {}",
        name_processes(&left)?,
        time(longest_ns)
    ))
}

fn describe_missed(changes: &[&CgroupChange]) -> Option<String> {
    let names = name_processes(&of_kind(changes, CgroupChangeKind::Missed))?;
    Some(format!("{names} appeared in the cgroup, but went before measuring could begin"))
}

fn describe_ended(changes: &[&CgroupChange]) -> Option<String> {
    let names = name_processes(&of_kind(changes, CgroupChangeKind::Ended))?;
    Some(format!(
        "{names} ended in the window, so user and system time, I/O and memory may lack the last flush \
         interval before that"
    ))
}

fn of_kind<'a>(changes: &[&'a CgroupChange], kind: CgroupChangeKind) -> Vec<&'a CgroupChange> {
    changes.iter().copied().filter(|change| change.kind == kind).collect()
}

/// Names the first few processes, or returns `None` if there are none.
fn name_processes(changes: &[&CgroupChange]) -> Option<String> {
    let names = changes.iter().map(|change| format!("pid {} ({})", change.pid, change.name));
    (!changes.is_empty()).then(|| list_first(names, MAX_NAMED))
}

/// Returns `None` if all the window's `file_count` files are of an empty cgroup, since its counters then say so.
fn describe_empty_time(of_cgroup: &[&WindowFile], file_count: usize) -> Option<String> {
    let empty: Vec<_> = of_cgroup.iter().filter(|file| is_of_empty_cgroup(file)).collect();
    let empty_ns = saturating_sum(empty.iter().filter_map(|file| file.elapsed_ns));
    (!empty.is_empty() && empty.len() < file_count).then(|| format!("{EMPTY} for about {}", time(empty_ns)))
}

/// Sums the time between two files that both have processes, since only then can one have run unmeasured.
fn describe_gaps(of_cgroup: &[&WindowFile]) -> Option<String> {
    let mut gaps_ns = Vec::new();
    for (index, file) in of_cgroup.iter().enumerate() {
        let is_same_agent = |other: &&&WindowFile| {
            other.begin.host == file.begin.host && other.begin.process == file.begin.process
        };
        if let Some(next) = of_cgroup[index + 1..].iter().find(is_same_agent)
            && !is_of_empty_cgroup(file)
            && !is_of_empty_cgroup(next)
        {
            let end_ns = file.begin.start_unix_ns.saturating_add(file.elapsed_ns.unwrap_or(0));
            gaps_ns.push(next.begin.start_unix_ns.saturating_sub(end_ns));
        }
    }
    (!gaps_ns.is_empty()).then(|| {
        format!(
            "nothing was measured for {} in all, while the agent changed over to the cgroup's new set of \
             processes ({}×)",
            time(saturating_sum(gaps_ns.iter().copied())),
            gaps_ns.len()
        )
    })
}

/// Compares the kernel's own account of the cgroup with the window. Only that shows a process which came and
/// went between two of the agent's checks.
fn describe_uncounted_cpu(files: &[&WindowFile]) -> Option<String> {
    let charged_ns = saturating_sum(files.iter().filter_map(|file| Some(file.cgroup.as_ref()?.cpu_ns)));
    let totals = counters::sum_window(files);
    let procfs = [USER_TIME, SYSTEM_TIME].map(|name| model::counter_value(&totals, name).unwrap_or(0));
    let counted_ns = model::clock_ns(&totals).unwrap_or(0).max(saturating_sum(procfs));
    // The kernel charges a running thread only at each tick, and `/proc` rounds down.
    let tolerance_ns = counted_ns / 20 + 3 * TICK_NS;
    (charged_ns.saturating_sub(counted_ns) > tolerance_ns).then(|| {
        format!(
            "the cgroup used {} of CPU time, of which the window has {}; the rest is that of processes which \
             were measured late or not at all",
            time(charged_ns),
            time(counted_ns)
        )
    })
}
