//! Notices that the job's main thread has ended by the `exit` system call, as it must under strict seccomp.
//!
//! No hook sees that call, and it ends only one thread. The agent's would keep the process alive for
//! ever, with every signal blocked.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::sys::signal::{SigHandler, SigSet, Signal, raise, signal};
use perftap_common::process::Pid;

use crate::kernel::Linux;
use crate::proc::tree::{read_thread_stat, threads_of};
use crate::runtime::isolation::THREAD_NAME;

pub struct MainThread {
    /// This is the quickest file to read that tells: a thread that has ended has no memory.
    statm: File,
}

impl MainThread {
    pub fn open() -> Option<Self> {
        File::open("/proc/self/statm").ok().map(|statm| Self { statm })
    }

    pub fn has_ended(&self) -> bool {
        let mut pages = [0; 2];
        self.statm.read_exact_at(&mut pages, 0).is_ok() && pages == *b"0 "
    }
}

/// Returns whether any thread but the agent's still runs in this process.
pub fn has_job_threads() -> bool {
    let pid = Pid::current();
    let others = threads_of(&Linux, pid).into_iter().filter(|tid| *tid != pid.main_thread());
    others.filter_map(|tid| read_thread_stat(&Linux, pid, tid)).any(|thread| thread.name != THREAD_NAME)
}

/// Ends the calling thread as the main thread has ended, because Linux 6.0 and later give a process
/// the status of its last thread. Returns if that status is 0, or is not ours to give.
pub fn end_with_same_status() {
    let Some(status) = wait_status().filter(|status| *status != 0 && !has_job_threads()) else { return };
    // Seccomp kills a single thread, unless that is the only one.
    if libc::WIFSIGNALED(status)
        && let Ok(fatal) = Signal::try_from(libc::WTERMSIG(status))
    {
        // SAFETY: the default disposition installs no code.
        let _ = unsafe { signal(fatal, SigHandler::SigDfl) };
        let _ = SigSet::from(fatal).thread_unblock().and_then(|()| raise(fatal));
    }
    // SAFETY: the process ends with this thread, so nothing is left to use what it holds.
    unsafe { libc::syscall(libc::SYS_exit, libc::WEXITSTATUS(status)) };
}

/// Reads the main thread's `exit_code`, which is field 52 in proc_pid_stat(5).
fn wait_status() -> Option<libc::c_int> {
    let stat = std::fs::read(format!("/proc/self/task/{}/stat", Pid::current())).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    stat.rsplit_once(") ")?.1.split_whitespace().nth(52 - 3)?.parse().ok()
}
