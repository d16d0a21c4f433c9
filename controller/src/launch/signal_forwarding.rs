//! Stands in for a child process: forwards the signals that this process gets, and returns the child's
//! status.

use nix::errno::Errno;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{Pid, getpid};

use crate::support::failure::ExitStatus;

/// A shell sends these to its whole job, and this process must stop and continue together with the child.
const JOB_CONTROL: [Signal; 4] = [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGCONT];

/// A shell's status for a command that a signal has killed is this plus the number of the signal.
const SIGNAL_STATUS_BASE: u8 = 128;

/// Blocks the signals that would kill this process before its child has ended.
pub struct SignalForwarder {
    blocked: SigSet,
}

struct SentSignal {
    number: libc::c_int,
    sender: Pid,
}

impl SignalForwarder {
    pub fn new() -> nix::Result<Self> {
        // If SIGCHLD stayed ignored, the kernel would discard the child's status.
        // SAFETY: The default disposition installs no handler.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        let mut blocked = SigSet::all();
        for signal in JOB_CONTROL {
            blocked.remove(signal);
        }
        blocked.thread_block()?;
        Ok(Self { blocked })
    }

    /// Forwards signals until `child` has ended, and returns its status. The child is left unreaped, so that
    /// the agent can still read its final counts in `/proc`.
    pub fn forward_until_exit(&self, child: Pid) -> nix::Result<ExitStatus> {
        loop {
            if let Some(status) = peek_status(child)? {
                return Ok(status);
            }
            if let Some(signal) = self.wait_for_signal()
                && ![child, getpid()].contains(&signal.sender)
            {
                // The call fails if the child has changed its user, and then this goes on waiting.
                // SAFETY: The call takes no pointers.
                unsafe { libc::kill(child.as_raw(), signal.number) };
            }
        }
    }

    /// Waits for a signal, and returns it if a process has sent it. The kernel's need no forwarding: a
    /// terminal signals the whole process group, which includes the child.
    fn wait_for_signal(&self) -> Option<SentSignal> {
        // SAFETY: All zeros is a valid `siginfo_t`, and both pointers are to live values. The sender is read
        // only for the codes that set it.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let number = libc::sigwaitinfo(self.blocked.as_ref(), &raw mut info);
            let is_from_process = matches!(info.si_code, libc::SI_USER | libc::SI_QUEUE | libc::SI_TKILL);
            (number > 0 && is_from_process)
                .then(|| SentSignal { number, sender: Pid::from_raw(info.si_pid()) })
        }
    }

    /// Unblocks the signals. Pending ones are discarded first, since they were meant for the child.
    pub fn finish(self) -> nix::Result<()> {
        let no_wait = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: The set and the timeout outlive the call, and the pointer for the details may be null.
        while unsafe { libc::sigtimedwait(self.blocked.as_ref(), std::ptr::null_mut(), &raw const no_wait) }
            > 0
        {}
        self.blocked.thread_unblock()
    }
}

/// Returns the status of `child` as a shell would give it, or `None` while it runs, without reaping it.
///
/// This calls libc because `nix` returns an error for a child that a real-time signal has killed.
fn peek_status(child: Pid) -> nix::Result<Option<ExitStatus>> {
    let flags = libc::WEXITED | libc::WNOWAIT | libc::WNOHANG;
    // SAFETY: All zeros is a valid `siginfo_t`, and it outlives the call.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        Errno::result(libc::waitid(libc::P_PID, child.as_raw().cast_unsigned(), &raw mut info, flags))?;
        let base = if info.si_code == libc::CLD_EXITED { 0 } else { SIGNAL_STATUS_BASE };
        Ok((info.si_pid() != 0).then(|| ExitStatus(base + info.si_status() as u8)))
    }
}
