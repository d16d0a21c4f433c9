//! Groups the disagreements that the checks have found, so that one warning covers all with the same cause.

use std::cmp::Reverse;

use perftap_common::recording::frame::Scope;

use super::balance::Balance;
use crate::recording::read::MergedFile;
use crate::support::sum::saturating_sum;
use crate::support::units::count;

/// Two measurements that disagree. Each check has its own type for the likely `Cause`.
pub struct Finding<Cause> {
    pub cause: Cause,
    /// An index into the window's files.
    pub file: usize,
    pub balance: Balance,
}

/// Returns the findings in groups of the same cause, each with its largest difference first.
pub fn group_by_cause<Cause: Copy + Ord>(
    findings: &mut [Finding<Cause>],
) -> impl Iterator<Item = &[Finding<Cause>]> {
    findings.sort_by_key(|Finding { cause, balance, .. }| {
        (*cause, Reverse(balance.expected.abs_diff(balance.measured)))
    });
    findings.chunk_by(|a, b| a.cause == b.cause)
}

pub fn total_measured<Cause>(group: &[Finding<Cause>]) -> u64 {
    saturating_sum(group.iter().map(|finding| finding.balance.measured))
}

pub fn total_expected<Cause>(group: &[Finding<Cause>]) -> u64 {
    saturating_sum(group.iter().map(|finding| finding.balance.expected))
}

/// Says which processes a group is about: it names the first finding's, and counts the others.
pub fn describe_processes<Cause>(group: &[Finding<Cause>], files: &[MergedFile]) -> String {
    let first = &group[0];
    let file = &files[first.file].contents;
    let Some(pid) = first.balance.pid else { return format!("the CPUs of {}", file.begin.host) };
    let main_thread = file.profile.threads.iter().rfind(|thread| thread.tid == pid.main_thread());
    let name = main_thread.map_or("a process", |thread| &thread.name);
    let process = match file.rank_of(pid) {
        Some(rank) => format!("{name} (rank {rank}, pid {pid})"),
        None => format!("{name} (pid {pid})"),
    };
    let has_other_processes =
        || file.readings.keys().any(|(scope, _)| matches!(scope, Scope::Process(other) if *other != pid));
    if group.len() > 1 {
        format!("{process} and {} more", count(group.len() as u64 - 1))
    } else if first.balance.is_whole_file && has_other_processes() {
        format!("{process} and others")
    } else {
        process
    }
}
