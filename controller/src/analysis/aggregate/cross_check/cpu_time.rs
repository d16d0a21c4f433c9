//! Compares the CPU time from `/proc` with that of `task-clock`. Either one can miss part of a job's work.

use perftap_common::recording::frame::CgroupChangeKind;

use super::balance::{Balance, find_shortfalls};
use super::checked_file::{CheckedFile, CpuTimes};
use super::finding::{self, Finding};
use crate::analysis::aggregate::counters;
use crate::recording::read::MergedFile;
use crate::support::units::{TICK_NS, ticks, time};

/// The likely cause of a difference between the two times. Warnings come in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// `/proc` is short, because the kernel discards the usage of children that no parent waits for.
    UnwaitedChildren,
    /// `/proc` is short, because the process ended after the agent last read it.
    EndedUnread,
    /// `/proc` is short, because interrupts or a hypervisor took time that perf's clock counts.
    StolenTime,
    /// `task-clock` is short, because perf's events were off for part of the work.
    UncountedWork,
}

/// Returns the disagreements in one file. There are none in a per-CPU window, whose clocks count idle time.
pub fn check(file: &CheckedFile<'_>) -> Vec<Finding<Cause>> {
    if file.contents.begin.is_per_cpu {
        return Vec::new();
    }
    let mut procfs_rows = Vec::new();
    let mut clock_rows = Vec::new();
    for (pid, counters) in &file.rows {
        let times = CpuTimes::of(counters);
        let (Some(clock_ns), Some(procfs_ns)) = (times.clock_ns, times.procfs_ns()) else {
            return Vec::new();
        };
        let row = Balance { pid: *pid, ..Balance::default() };
        // Some kernels leave the time of interrupts out of the times of the thread that they hit.
        let irq_ns = file.contents.machine_time.map_or(0, |machine| machine.irq_ns).min(clock_ns / 2);
        let lower_bound =
            clock_ns.saturating_sub(file.max_steal_ns(clock_ns)).saturating_sub(irq_ns + 2 * TICK_NS);
        procfs_rows.push(Balance { expected: clock_ns, lower_bound, measured: procfs_ns, ..row });
        // perf's events are off for part of each context switch, and of each thread's start and end.
        let lower_bound = (procfs_ns / 2).saturating_sub(2 * TICK_NS);
        clock_rows.push(Balance { expected: procfs_ns, lower_bound, measured: clock_ns, ..row });
    }
    let procfs_cause = match file.contents.births {
        _ if file.has_caveat(&["gone before /proc"]) || has_ended_in_cgroup(file) => Cause::EndedUnread,
        Some(births) if births.processes == 0 && file.rows.len() == 1 => Cause::StolenTime,
        _ => Cause::UnwaitedChildren,
    };
    let tolerance = |lower_bound: u64| lower_bound / 10 + 3 * TICK_NS;
    let mut findings = Vec::new();
    for (rows, cause) in [(procfs_rows, procfs_cause), (clock_rows, Cause::UncountedWork)] {
        for shortfall in find_shortfalls(&rows, 0, tolerance) {
            findings.push(file.finding(cause, shortfall));
        }
    }
    findings
}

fn has_ended_in_cgroup(file: &CheckedFile<'_>) -> bool {
    let mut changes = file.contents.cgroup.iter().flat_map(|cgroup| &cgroup.changes);
    changes.any(|change| change.kind == CgroupChangeKind::Ended)
}

/// Returns the warning for a group of findings with the same cause.
pub fn describe(group: &[Finding<Cause>], files: &[MergedFile]) -> String {
    let (measured_ns, expected_ns) = (finding::total_measured(group), finding::total_expected(group));
    let processes = finding::describe_processes(group, files);
    let explanation = match group[0].cause {
        Cause::UncountedWork => {
            return format!(
                "task-clock has only {} of the {} of user and system time in {processes}, and other \
                 counters and samples lack as much; the likely cause is a set-uid program, or processes that \
                 spent their time in starting and ending",
                time(measured_ns),
                ticks(expected_ns)
            );
        }
        Cause::EndedUnread => "the process ended after the last look at it",
        Cause::StolenTime => {
            "the likely cause is time taken by interrupts, or by the host of a virtual machine"
        }
        Cause::UnwaitedChildren => {
            "the likely cause is children that no parent waited for (SIGCHLD ignored, or a double fork), whose \
             times and I/O the kernel discards"
        }
    };
    format!(
        "/proc has only {} of the {} of CPU time that task-clock counted in {processes}; {explanation}",
        ticks(measured_ns),
        time(expected_ns)
    )
}

/// Marks the times and the I/O from `/proc` as not counted, with `warning` as the reason, wherever the
/// findings show that they lack some of the job's work. Returns whether that affects the window's own totals.
pub fn withdraw_usage(group: &[Finding<Cause>], warning: &str, files: &mut [MergedFile]) -> bool {
    let missing = counters::not_counted(warning);
    let mut is_window_affected = false;
    for Finding { cause, file, balance } in group {
        if !matches!(cause, Cause::UnwaitedChildren | Cause::EndedUnread) {
            continue;
        }
        let file = &mut files[*file].contents;
        if balance.is_whole_file {
            for counter in file.begin.counters.iter_mut().filter(|counter| counters::is_usage(&counter.name))
            {
                counters::weaken_source(&mut counter.source, &Err(missing.clone()));
            }
            is_window_affected = true;
        } else if let Some(pid) = balance.pid {
            file.incomplete_usage.insert(pid, missing.clone());
        }
    }
    is_window_affected
}
