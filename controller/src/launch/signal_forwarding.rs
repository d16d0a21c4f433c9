//! Stands in for a command that we are the parent of: passes on its signals, and gives its status.

use nix::errno::Errno;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{Pid, getpid};

/// These reach a shell's job as a whole, and we must stop and go on with it.
const JOB_CONTROL: [Signal; 4] = [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGCONT];

/// Holds back the signals that would end us before the command.
pub struct Relay(SigSet);

impl Relay {
    pub fn new() -> nix::Result<Self> {
        // SAFETY: the default disposition installs no code. An ignored SIGCHLD would lose the status.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        let mut signals = SigSet::all();
        JOB_CONTROL.into_iter().for_each(|signal| signals.remove(signal));
        signals.thread_block().map(|()| Self(signals))
    }

    /// Leaves the child unreaped, so that the agent can still read its last figures in `/proc`.
    pub fn wait_for_end(&self, child: Pid) -> nix::Result<u8> {
        loop {
            if let Some(status) = status_of(child)? {
                return Ok(status);
            }
            // What the terminal sends goes to the whole group, so the command has it already.
            if let Some((number, sender)) = self.next_from_a_process()
                && ![child, getpid()].contains(&sender)
            {
                // SAFETY: the call takes no memory. It fails if the command has changed user, and we wait on.
                unsafe { libc::kill(child.as_raw(), number) };
            }
        }
    }

    /// Waits for a signal. `None` if it is the kernel's.
    fn next_from_a_process(&self) -> Option<(libc::c_int, Pid)> {
        // SAFETY: `siginfo_t` is plain data, for which all zeros is a value, and both pointers are to live values.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let number = libc::sigwaitinfo(self.0.as_ref(), &raw mut info);
            let is_sent = matches!(info.si_code, libc::SI_USER | libc::SI_QUEUE | libc::SI_TKILL);
            (number > 0 && is_sent).then(|| (number, Pid::from_raw(info.si_pid())))
        }
    }

    /// Lets signals end us again, but for those that are waiting: they were meant for the command.
    pub fn release(self) -> nix::Result<()> {
        let no_time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the set and the time outlive the call, which may be given no place for the details.
        while unsafe { libc::sigtimedwait(self.0.as_ref(), std::ptr::null_mut(), &raw const no_time) } > 0 {}
        self.0.thread_unblock()
    }
}

/// As a shell gives it; `None` while it runs. `nix` would refuse an end by a real-time signal.
fn status_of(child: Pid) -> nix::Result<Option<u8>> {
    let look = libc::WEXITED | libc::WNOWAIT | libc::WNOHANG;
    // SAFETY: `siginfo_t` is plain data, for which all zeros is a value, and it outlives the call.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        Errno::result(libc::waitid(libc::P_PID, child.as_raw().cast_unsigned(), &raw mut info, look))?;
        let base = if info.si_code == libc::CLD_EXITED { 0 } else { 128 };
        Ok((info.si_pid() != 0).then(|| base + info.si_status() as u8))
    }
}
