//! A perf descriptor in the job's own table, where the job may close it and reuse its number.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::Resource;
use perf_event_open_sys::ioctls;

use super::{Kernel, Linux};

/// Above the numbers that programs choose for themselves, and low enough to keep the table small.
const FIRST_NUMBER: u64 = 700;

/// From `linux/fcntl.h`.
const F_SETSIG: libc::c_int = 10;
const F_GETSIG: libc::c_int = 11;

/// Nobody asks for this signal when a file is ready, and it is never sent without `O_ASYNC`.
const MARK: libc::c_int = libc::SIGSTOP;

#[derive(Debug)]
pub struct Held {
    number: RawFd,
    /// The kernel's id of the event, which no other event ever has.
    pub id: u64,
}

impl Held {
    /// Moves the event out of the way of the numbers that the job would get.
    pub fn new(event: OwnedFd) -> Option<Self> {
        let id = event_id(event.as_raw_fd())?;
        // SAFETY: the request takes no memory, and the descriptor is ours.
        unsafe { libc::fcntl(event.as_raw_fd(), F_SETSIG, MARK) };
        let first = FIRST_NUMBER.min(Linux.soft_limit(Resource::RLIMIT_NOFILE) / 2) as RawFd;
        let moved = fcntl(event.as_fd(), FcntlArg::F_DUPFD_CLOEXEC(first));
        Some(Self { number: moved.unwrap_or_else(|_| event.into_raw_fd()), id })
    }

    /// Whether the number still means one of our events, by the cheapest call that tells.
    pub fn is_marked(&self) -> bool {
        // SAFETY: the request takes no memory and changes nothing, whatever the number means.
        unsafe { libc::syscall(libc::SYS_fcntl, self.number, F_GETSIG) == MARK.into() }
    }

    /// `None` once the job has closed it.
    pub fn get(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the number has just been seen to be open, and ours.
        (self.is_marked() && event_id(self.number) == Some(self.id))
            .then(|| unsafe { BorrowedFd::borrow_raw(self.number) })
    }

    /// For a caller that has other grounds to trust it.
    pub fn number(&self) -> RawFd {
        self.number
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.get().is_some() {
            // SAFETY: it is still ours, and this is its last use.
            unsafe { libc::close(self.number) };
        }
    }
}

pub fn event_id(event: RawFd) -> Option<u64> {
    let mut id = 0;
    // SAFETY: the request writes one word, to `id`.
    (unsafe { ioctls::ID(event, &raw mut id) } == 0).then_some(id)
}
