//! A thread that does something whenever one of some descriptors becomes readable.

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use perftap_common::process::{Pid, Tid};

use crate::guest;
use crate::kernel::current_tid;

/// Dropping it ends the thread, and waits for that.
#[derive(Debug)]
pub struct Poller {
    pub tid: Tid,
    process: Pid,
    stop: Arc<EventFd>,
    thread: Option<JoinHandle<()>>,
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
        let stop = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        let (stopped, (report, started)) = (Arc::clone(&stop), mpsc::channel());
        let thread = guest::spawn(move || {
            let _ = report.send(current_tid());
            // SAFETY: the caller keeps them open.
            let watched = descriptors.iter().map(|fd| unsafe { BorrowedFd::borrow_raw(*fd) });
            let all = [stopped.as_fd()].into_iter().chain(watched);
            let mut waits: Vec<PollFd<'_>> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            let is_gone = |wait: &PollFd<'_>| {
                wait.revents()
                    .is_some_and(|events| events.intersects(PollFlags::POLLHUP | PollFlags::POLLNVAL))
            };
            while matches!(poll(&mut waits, serve()), Ok(_) | Err(Errno::EINTR))
                && waits[0].any() != Some(true)
                && !waits.iter().any(is_gone)
            {}
        })?;
        let tid = started.recv().map_err(std::io::Error::other)?;
        Ok(Self { tid, process: Pid::current(), stop, thread: Some(thread) })
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        match self.thread.take() {
            // A forked child has no such thread.
            thread if self.process != Pid::current() => std::mem::forget(thread),
            // What a panic there has cost is reported by whoever misses it.
            Some(thread) if self.stop.write(1).is_ok() => drop(thread.join()),
            _ => {}
        }
    }
}
