//! A thread that does something whenever one of some descriptors becomes readable.

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use perftap_common::process::{Pid, Tid};

use super::threads::{self, Thread};
use crate::kernel::current_tid;

/// Dropping it ends the thread, and waits for that.
#[derive(Debug)]
pub struct Poller {
    pub tid: Tid,
    process: Pid,
    bell: Arc<Bell>,
    thread: Option<Thread>,
}

#[derive(Debug)]
struct Bell {
    event: EventFd,
    is_the_end: AtomicBool,
}

impl Poller {
    /// `serve` runs once at first, and returns how long it may be left waiting. The thread shares
    /// the caller's descriptor table, and ends by itself when a descriptor hangs up.
    ///
    /// # Safety
    /// The descriptors must stay open for as long as the poller, or `serve`, lives.
    pub unsafe fn start(
        descriptors: Vec<RawFd>,
        mut serve: impl FnMut() -> PollTimeout + Send + 'static,
    ) -> std::io::Result<Self> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
        let bell = Arc::new(Bell { event, is_the_end: false.into() });
        let (heard, (report, started)) = (Arc::clone(&bell), mpsc::channel());
        let thread = threads::spawn(move || {
            let _ = report.send(current_tid());
            // SAFETY: the caller keeps them open.
            let watched = descriptors.iter().map(|fd| unsafe { BorrowedFd::borrow_raw(*fd) });
            let all = [heard.event.as_fd()].into_iter().chain(watched);
            let mut waits: Vec<PollFd<'_>> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            let is_gone = |wait: &PollFd<'_>| {
                wait.revents()
                    .is_some_and(|events| events.intersects(PollFlags::POLLHUP | PollFlags::POLLNVAL))
            };
            while matches!(poll(&mut waits, serve()), Ok(_) | Err(Errno::EINTR))
                && (waits[0].any() != Some(true) || heard.event.read().is_ok())
                && !heard.is_the_end.load(Ordering::SeqCst)
                && !waits.iter().any(is_gone)
            {}
        })?;
        let tid = started.recv().map_err(std::io::Error::other)?;
        Ok(Self { tid, process: Pid::current(), bell, thread: Some(thread) })
    }

    /// Has `serve` run now.
    pub fn nudge(&self) {
        let _ = self.bell.event.write(1);
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.bell.is_the_end.store(true, Ordering::SeqCst);
        // A forked child has no such thread.
        if let Some(thread) = self.thread.take().filter(|_| self.process == Pid::current())
            && self.bell.event.write(1).is_ok()
        {
            thread.join();
        }
    }
}
