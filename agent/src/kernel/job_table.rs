//! Perf descriptors in the job's own descriptor table, where the job may close one and reuse its number.
//!
//! Each such descriptor is *marked* by `F_SETSIG` with a signal that no program would choose. Reading
//! the mark back is the cheapest way to check that the number still refers to one of our events.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::Resource;

use super::calls::{Kernel, Linux};

/// The lowest number that an event is moved to. It is above the numbers that programs choose for
/// themselves, and low enough to keep the table small.
const FIRST_NUMBER: u64 = 700;

/// These two requests are from `linux/fcntl.h`.
const F_SETSIG: libc::c_int = 10;
pub(super) const F_GETSIG: libc::c_int = 11;

/// No program asks for this signal when a file is ready, and it is never sent without `O_ASYNC`.
pub(super) const MARK: libc::c_int = libc::SIGSTOP;

/// An event in the job's descriptor table. Dropping it closes the descriptor only if that is still the event.
#[derive(Debug)]
pub struct JobTableEvent {
    number: RawFd,
    /// The kernel's id of the event, which no other event ever has.
    pub id: u64,
}

impl JobTableEvent {
    /// Marks the event, and moves it above the numbers that the job would get next.
    /// Returns `None` if the descriptor is not a perf event.
    pub fn new(event: OwnedFd) -> Option<Self> {
        let id = Linux.event_id(event.as_raw_fd())?;
        // SAFETY: the request takes no pointer, and we own the descriptor.
        unsafe { libc::fcntl(event.as_raw_fd(), F_SETSIG, MARK) };
        let first = FIRST_NUMBER.min(Linux.soft_limit(Resource::RLIMIT_NOFILE) / 2) as RawFd;
        let moved = fcntl(event.as_fd(), FcntlArg::F_DUPFD_CLOEXEC(first));
        Some(Self { number: moved.unwrap_or_else(|_| event.into_raw_fd()), id })
    }

    /// Whether the number still refers to one of our events, though not necessarily to this one.
    pub fn is_marked(&self) -> bool {
        // SAFETY: the request takes no pointer and changes nothing, whatever the number refers to.
        unsafe { libc::syscall(libc::SYS_fcntl, self.number, F_GETSIG) == MARK.into() }
    }

    /// Returns the descriptor, or `None` once the job has closed it.
    pub fn get(&self) -> Option<BorrowedFd<'_>> {
        if !self.is_marked() || Linux.event_id(self.number) != Some(self.id) {
            return None;
        }
        // SAFETY: the number has just been seen to refer to this event.
        Some(unsafe { BorrowedFd::borrow_raw(self.number) })
    }

    /// Returns the number without checking it, for a caller that has other grounds to trust it.
    pub fn number(&self) -> RawFd {
        self.number
    }
}

impl Drop for JobTableEvent {
    fn drop(&mut self) {
        if self.get().is_some() {
            // SAFETY: the descriptor is still ours, and this is its last use.
            unsafe { libc::close(self.number) };
        }
    }
}
