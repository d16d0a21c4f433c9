//! Notices that the job's main thread has ended by the `exit` system call, as it must under strict seccomp.
//!
//! No hook sees that call, and it ends only one thread. The agent's thread would then keep the process
//! alive forever, with every signal blocked.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::sys::signal::{SigHandler, SigSet, Signal, raise, signal};
use perftap_common::process::Pid;

use crate::kernel::Linux;
use crate::proc::tasks::{read_thread_stat, threads_of};
use crate::runtime::isolation::is_perftaps;

/// A handle on the main thread of this process.
pub struct MainThread {
    /// A thread that has ended has no memory, and `statm` is the quickest file to read that shows this.
    statm: File,
}

impl MainThread {
    pub fn open() -> Option<Self> {
        File::open("/proc/self/statm").ok().map(|statm| Self { statm })
    }

    pub fn has_ended(&self) -> bool {
        let mut total_pages = [0; 2];
        self.statm.read_exact_at(&mut total_pages, 0).is_ok() && total_pages == *b"0 "
    }
}

/// Returns whether this process has a thread that is neither its main thread nor one of the agent's.
pub fn has_job_threads() -> bool {
    let pid = Pid::current();
    let others = threads_of(&Linux, pid).into_iter().filter(|tid| *tid != pid.main_thread());
    others.filter_map(|tid| read_thread_stat(&Linux, pid, tid)).any(|thread| !is_perftaps(&thread))
}

/// Ends the calling thread with the main thread's status, because Linux 6.0 and later give a process the
/// status of its last thread. Returns if that status is 0, or if the job still has other threads.
///
/// # Safety
/// The thread ends without unwinding, so no other thread may still use anything on its stack or wait
/// for it to release anything.
pub unsafe fn exit_with_same_status() {
    let pid = Pid::current();
    let status = read_thread_stat(&Linux, pid, pid.main_thread()).map_or(0, |stat| stat.exit_code);
    if status == 0 || has_job_threads() {
        return;
    }
    // Seccomp kills only the offending thread while there are others, so the signal is raised again.
    if libc::WIFSIGNALED(status)
        && let Ok(fatal) = Signal::try_from(libc::WTERMSIG(status))
    {
        // SAFETY: the default disposition installs no code.
        let _ = unsafe { signal(fatal, SigHandler::SigDfl) };
        let _ = SigSet::from(fatal).thread_unblock().and_then(|()| raise(fatal));
    }
    // SAFETY: the caller guarantees that nothing depends on this thread, and the process ends with it.
    unsafe { libc::syscall(libc::SYS_exit, libc::WEXITSTATUS(status)) };
}
