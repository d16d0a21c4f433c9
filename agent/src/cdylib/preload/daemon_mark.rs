//! Marks a daemon as part of its job, when it calls `setsid`, or starts as a session leader or an orphan.
//!
//! An agent finds orphans by `PERFTAP_LAUNCH` in their environment, but daemons often overwrite that. The
//! [mark](job_mark) is a mapping, which stays, and which the daemon's forks inherit.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use perftap_common::process::ProcessId;

use super::environment;
use crate::kernel::seccomp;
use crate::proc::job_mark;

/// The job's first process, whose agent goes on measuring this one if it is orphaned.
static JOB_ROOT: OnceLock<ProcessId> = OnceLock::new();

pub fn set_job_root(root: ProcessId) {
    let _ = JOB_ROOT.set(root);
}

/// Marks this process, unless it is marked already or belongs to no job.
pub fn mark_this_process() {
    static IS_MARKED: AtomicBool = AtomicBool::new(false);
    let Some(root) = JOB_ROOT.get() else { return };
    if IS_MARKED.swap(true, SeqCst) {
        return;
    }
    // A seccomp filter that `perftap run` has not tried may kill the process for the mark's system calls.
    // Without the variable nothing is known of the filters, and the mark is set all the same.
    let tried = environment::with_variable(c"PERFTAP_SECCOMP", |filters| {
        Some(filters.to_string_lossy().into_owned())
    });
    if tried.is_none_or(|tried| seccomp::filters().is_none_or(|filters| filters == tried)) {
        let _ = job_mark::set(*root);
    }
}
