//! How the job's threads ask things of the agent's.
//!
//! They may ask from a signal handler, or from a `vfork` child that shares our memory. So this is
//! atomics and futexes only, every wait has an end, and a process that is not the agent's own finds
//! nobody home.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use perftap_common::control::futex;

use crate::kernel::current_tid;

/// Enough to close a window on a thousand threads, and little to add to a job's end if the agent
/// is stuck on a dead file system.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(1);

/// `execl` and its kin cannot tell us that they have failed.
const EXEC_PATIENCE: Duration = Duration::from_secs(1);

pub static MAILBOX: Mailbox = Mailbox {
    process: AtomicU32::new(0),
    thread: AtomicU32::new(0),
    pending: AtomicU32::new(0),
    bell: AtomicUsize::new(0),
};

/// In order of precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// The job is ending.
    EndWithJob = 1,
    /// The job goes on without an agent.
    Leave = 2,
    /// The agent must be gone for a moment, and another will take its place.
    StepAside = 4,
    /// The process may be replaced at any moment from now.
    PrepareForExec = 8,
    /// It was not replaced after all.
    Resume = 16,
    /// The process that an outside agent follows has ended, and another of the job runs on.
    NoteSurvivor = 32,
}

pub struct Mailbox {
    /// The process whose agent this is, or 0.
    process: AtomicU32,
    thread: AtomicU32,
    pending: AtomicU32,
    /// The futex that the agent sleeps on, if it is not `pending`.
    bell: AtomicUsize,
}

impl Mailbox {
    pub fn has_agent(&self) -> bool {
        let process = self.process.load(SeqCst);
        process != 0 && process == std::process::id()
    }

    /// Returns the agent's control thread, if this process has one.
    #[cfg(feature = "preload")]
    pub fn thread(&self) -> Option<perftap_common::process::Tid> {
        self.has_agent().then(|| perftap_common::process::Tid(self.thread.load(SeqCst)))
    }

    /// Claims the process's one agent. A forked child finds its parent's claim, which is void.
    pub fn reserve(&self) -> bool {
        let is_ours = self.process.swap(std::process::id(), SeqCst) != std::process::id();
        if is_ours {
            self.pending.store(0, SeqCst);
            self.thread.store(0, SeqCst);
            self.bell.store(0, SeqCst);
        }
        is_ours
    }

    /// Returns once the request is carried out, or could not be in time.
    pub fn ask(&self, request: Request) {
        // The agent's own threads would wait for themselves.
        if !self.has_agent() || self.thread.load(SeqCst) == current_tid().0 {
            return;
        }
        let began = Instant::now();
        let mut pending = self.pending.fetch_or(request as u32, SeqCst) | request as u32;
        while pending & request as u32 != 0 && self.has_agent() && began.elapsed() < PATIENCE {
            // Woken again and again, since the agent may have been just about to sleep.
            self.wake();
            futex::wait(self.pending_address(), pending, RETRY);
            pending = self.pending.load(SeqCst);
        }
    }

    /// Like [`Mailbox::ask`], but also waits until the kernel has let go of the agent's thread.
    #[cfg(feature = "preload")]
    pub fn dismiss(&self, request: Request) {
        if !self.has_agent() {
            return;
        }
        self.ask(request);
        let began = Instant::now();
        // SAFETY: signal 0 only asks whether the thread exists.
        let exists = || unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), self.thread.load(SeqCst), 0) } == 0;
        while exists() && began.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    /// Has the agent's thread take a turn, unless it is just about to sleep.
    pub fn wake(&self) {
        futex::wake(self.bell.load(SeqCst));
        futex::wake(self.pending_address());
    }

    fn pending_address(&self) -> usize {
        self.pending.as_ptr().addr()
    }

    // The rest is for the agent's thread.

    pub fn open(&self) {
        self.thread.store(current_tid().0, SeqCst);
    }

    pub fn wake_me_at(&self, bell: usize) {
        self.bell.store(bell, SeqCst);
    }

    pub fn next(&self) -> Option<Request> {
        let pending = self.pending.load(SeqCst);
        let all = [
            Request::EndWithJob,
            Request::Leave,
            Request::StepAside,
            Request::PrepareForExec,
            Request::Resume,
            Request::NoteSurvivor,
        ];
        all.into_iter().find(|request| pending & *request as u32 != 0)
    }

    pub fn sleep(&self, timeout: Duration) {
        futex::wait(self.pending_address(), 0, timeout);
    }

    pub fn done(&self, request: Request) {
        self.pending.fetch_and(!(request as u32), SeqCst);
        futex::wake(self.pending_address());
    }

    /// Lets the job go on with its `exec`, and keeps still, since whatever this thread began would be
    /// cut short. Returns at the next request.
    pub fn await_exec(&self) {
        self.done(Request::PrepareForExec);
        let began = Instant::now();
        while self.next().is_none()
            && let Some(left) = EXEC_PATIENCE.checked_sub(began.elapsed())
        {
            self.sleep(left);
        }
    }

    pub fn close(&self) {
        self.bell.store(0, SeqCst);
        self.pending.store(0, SeqCst);
        self.process.store(0, SeqCst);
        futex::wake(self.pending_address());
    }
}
