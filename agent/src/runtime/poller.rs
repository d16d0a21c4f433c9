//! Runs a callback on a thread of its own whenever one of a set of descriptors becomes readable.

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use perftap_common::process::{Pid, Tid};

use super::channel::channel;
use super::threads::{self, AgentThread};
use crate::kernel::current_tid;

/// A polling thread. Dropping this ends the thread and joins it.
#[derive(Debug)]
pub struct Poller {
    pub tid: Tid,
    process: Pid,
    pub waker: Arc<Waker>,
    thread: Option<AgentThread>,
}

/// The way to wake the thread.
#[derive(Debug)]
pub struct Waker {
    event: EventFd,
    must_end: AtomicBool,
}

impl Waker {
    /// Makes the thread run `serve` now.
    pub fn wake(&self) {
        let _ = self.event.write(1);
    }
}

/// The descriptors that the thread polls, besides its waker's.
pub struct Polled {
    descriptors: Vec<RawFd>,
    /// Those that the next `poll` leaves out.
    pub skipped_once: Vec<RawFd>,
}

impl Polled {
    pub fn remove(&mut self, descriptor: RawFd) {
        self.descriptors.retain(|polled| *polled != descriptor);
    }
}

impl Poller {
    /// Starts the thread. `serve` runs once at the start and then after each wake-up, and returns the timeout
    /// of the next `poll`. The thread shares the caller's descriptor table, and ends when a descriptor
    /// hangs up.
    ///
    /// # Safety
    /// The descriptors must stay open for as long as the poller, or `serve`, lives.
    pub unsafe fn start(
        descriptors: Vec<RawFd>,
        mut serve: impl FnMut(&mut Polled) -> PollTimeout + Send + 'static,
    ) -> std::io::Result<Self> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
        let waker = Arc::new(Waker { event, must_end: false.into() });
        let (thread_waker, (report, started)) = (Arc::clone(&waker), channel());
        let thread = threads::spawn(move || {
            let _ = report.send(current_tid());
            let (mut polled, mut waits) = (Polled { descriptors, skipped_once: Vec::new() }, Vec::new());
            let has_hung_up = |wait: &PollFd<'_>| {
                wait.revents()
                    .is_some_and(|events| events.intersects(PollFlags::POLLHUP | PollFlags::POLLNVAL))
            };
            loop {
                polled.skipped_once.clear();
                let timeout = serve(&mut polled);
                waits.clear();
                waits.push(PollFd::new(thread_waker.event.as_fd(), PollFlags::POLLIN));
                for descriptor in polled.descriptors.iter().filter(|fd| !polled.skipped_once.contains(fd)) {
                    // SAFETY: the caller keeps the descriptors open.
                    waits
                        .push(PollFd::new(unsafe { BorrowedFd::borrow_raw(*descriptor) }, PollFlags::POLLIN));
                }
                if poll(&mut waits, timeout).is_err_and(|errno| errno != Errno::EINTR) {
                    break;
                }
                // Reading the eventfd resets it.
                if waits[0].any() == Some(true) && thread_waker.event.read().is_err() {
                    break;
                }
                if thread_waker.must_end.load(Ordering::SeqCst) || waits.iter().any(has_hung_up) {
                    break;
                }
            }
        })?;
        let tid = started.recv().map_err(std::io::Error::other)?;
        Ok(Self { tid, process: Pid::current(), waker, thread: Some(thread) })
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.waker.must_end.store(true, Ordering::SeqCst);
        // A forked child has no such thread.
        if let Some(thread) = self.thread.take().filter(|_| self.process == Pid::current())
            && self.waker.event.write(1).is_ok()
        {
            thread.join();
        }
    }
}
