//! Reads the basic facts about one process or thread. Files are opened through [`Kernel`], so that a test
//! can replace them.

use std::io::ErrorKind;

use nix::unistd::{geteuid, getsid};
use perftap_common::process::{Pid, Stat, Tid};

use crate::kernel::Kernel;

/// Reads a process's `stat`, whose times and faults are sums over its threads.
pub fn read_stat(kernel: &dyn Kernel, pid: Pid) -> Option<Stat> {
    read_stat_file(kernel, &format!("/proc/{pid}/stat"))
}

/// Reads the `stat` of one thread alone.
pub fn read_thread_stat(kernel: &dyn Kernel, pid: Pid, tid: Tid) -> Option<Stat> {
    read_stat_file(kernel, &format!("/proc/{pid}/task/{tid}/stat"))
}

fn read_stat_file(kernel: &dyn Kernel, path: &str) -> Option<Stat> {
    Stat::of_file(&kernel.open(path).ok()?)
}

/// Returns the threads of a process, or none if it has exited.
pub fn threads_of(kernel: &dyn Kernel, pid: Pid) -> Vec<Tid> {
    kernel.list(&format!("/proc/{pid}/task")).unwrap_or_default().into_iter().map(Tid).collect()
}

/// Returns false if the kernel keeps this user from observing `pid`. It makes the same check for the
/// process's mappings as for a perf event.
pub fn may_observe(kernel: &dyn Kernel, pid: Pid) -> bool {
    geteuid().is_root()
        || !kernel
            .open(&format!("/proc/{pid}/maps"))
            .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
}

/// Returns the leader of the POSIX session that `pid` is in.
pub fn posix_session_of(pid: Pid) -> Option<Pid> {
    let leader = getsid(Some(nix::unistd::Pid::from_raw(pid.0.cast_signed()))).ok()?;
    Some(Pid(leader.as_raw().cast_unsigned()))
}
