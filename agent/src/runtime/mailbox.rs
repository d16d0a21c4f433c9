//! Passes requests from the job's threads to the agent's control thread.
//!
//! A request may come from a signal handler, or from a `vfork` child that shares the job's memory. So
//! the mailbox uses only atomics and futexes, every wait has a timeout, and a request from any process
//! but the agent's own is ignored.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use perftap_common::control::futex;

use crate::kernel::current_tid;

/// The longest that a request holds up the job. It is enough to close a window on a thousand threads,
/// and adds little to a job's end if the agent is stuck on a dead file system.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const WAKE_INTERVAL: Duration = Duration::from_millis(1);
#[cfg(feature = "preload")]
const EXIT_CHECK_INTERVAL: Duration = Duration::from_micros(50);

/// The longest that the agent waits for an `exec`. The hooks of the `execl` family cannot report a failure.
const EXEC_TIMEOUT: Duration = Duration::from_secs(1);

pub static MAILBOX: Mailbox = Mailbox {
    process: AtomicU32::new(0),
    thread: AtomicU32::new(0),
    pending: AtomicU32::new(0),
    board_futex: AtomicUsize::new(0),
};

/// What a thread of the job can ask for, in order of precedence. Each value is a bit of `Mailbox::pending`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// The job is ending.
    EndWithJob = 1,
    /// The job goes on without an agent.
    Leave = 2,
    /// The agent's threads must end for a moment, and a new agent will then take over its slot.
    EndForRestart = 4,
    /// The process may be replaced at any moment from now.
    PrepareForExec = 8,
    /// The `exec` has failed, so the process goes on.
    Resume = 16,
    /// The process that an outside agent follows has ended, and another process of the job still runs.
    NoteSurvivor = 32,
}

pub struct Mailbox {
    /// The process whose agent this is, or 0.
    process: AtomicU32,
    /// The id of the control thread, or 0.
    thread: AtomicU32,
    /// The requests that have been made and not yet carried out.
    pending: AtomicU32,
    /// The address of the board's futex, on which an agent with a slot sleeps, or 0.
    board_futex: AtomicUsize,
}

impl Mailbox {
    /// Returns whether an agent runs in this process.
    pub fn has_agent(&self) -> bool {
        let process = self.process.load(SeqCst);
        process != 0 && process == std::process::id()
    }

    /// Returns the agent's control thread, if this process has one.
    #[cfg(feature = "preload")]
    pub fn thread(&self) -> Option<perftap_common::process::Tid> {
        self.has_agent().then(|| perftap_common::process::Tid(self.thread.load(SeqCst)))
    }

    /// Claims the mailbox for a new agent, and returns false if this process has one already. A claim that
    /// a forked child has inherited does not count.
    pub fn reserve(&self) -> bool {
        let is_ours = self.process.swap(std::process::id(), SeqCst) != std::process::id();
        if is_ours {
            self.pending.store(0, SeqCst);
            self.thread.store(0, SeqCst);
            self.board_futex.store(0, SeqCst);
        }
        is_ours
    }

    /// Makes a request, and waits until it is carried out or [`REQUEST_TIMEOUT`] has passed.
    pub fn ask(&self, request: Request) {
        // The agent's own threads would wait for themselves.
        if !self.has_agent() || self.thread.load(SeqCst) == current_tid().0 {
            return;
        }
        let began = Instant::now();
        let mut pending = self.pending.fetch_or(request as u32, SeqCst) | request as u32;
        while pending & request as u32 != 0 && self.has_agent() && began.elapsed() < REQUEST_TIMEOUT {
            // The wake-up is repeated, since the agent may have been just about to sleep.
            self.wake();
            futex::wait(self.pending_address(), pending, WAKE_INTERVAL);
            pending = self.pending.load(SeqCst);
        }
    }

    /// Makes a request that ends the agent, and also waits until its thread no longer exists in the kernel.
    #[cfg(feature = "preload")]
    pub fn ask_and_await_exit(&self, request: Request) {
        if !self.has_agent() {
            return;
        }
        self.ask(request);
        let began = Instant::now();
        let exists = || {
            // SAFETY: signal 0 only asks whether the thread exists.
            unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), self.thread.load(SeqCst), 0) == 0 }
        };
        while exists() && began.elapsed() < REQUEST_TIMEOUT {
            std::thread::sleep(EXIT_CHECK_INTERVAL);
        }
    }

    /// Wakes the control thread. The wake-up is lost if that thread is just about to sleep.
    pub fn wake(&self) {
        futex::wake(self.board_futex.load(SeqCst));
        futex::wake(self.pending_address());
    }

    fn pending_address(&self) -> usize {
        self.pending.as_ptr().addr()
    }
}

/// The control thread's side of the mailbox.
impl Mailbox {
    /// Registers the calling thread as the control thread.
    pub fn open(&self) {
        self.thread.store(current_tid().0, SeqCst);
    }

    /// Sets the address of the board's futex, so that requests wake a control thread that sleeps on it.
    pub fn set_board_futex(&self, board_futex: usize) {
        self.board_futex.store(board_futex, SeqCst);
    }

    /// Returns the pending request with the highest precedence. It stays pending until [`Mailbox::done`].
    pub fn next(&self) -> Option<Request> {
        let pending = self.pending.load(SeqCst);
        let all = [
            Request::EndWithJob,
            Request::Leave,
            Request::EndForRestart,
            Request::PrepareForExec,
            Request::Resume,
            Request::NoteSurvivor,
        ];
        all.into_iter().find(|request| pending & *request as u32 != 0)
    }

    /// Sleeps until a request comes, or `timeout` has passed.
    pub fn sleep(&self, timeout: Duration) {
        futex::wait(self.pending_address(), 0, timeout);
    }

    /// Marks a request as carried out, and wakes the threads that wait for it.
    pub fn done(&self, request: Request) {
        self.pending.fetch_and(!(request as u32), SeqCst);
        futex::wake(self.pending_address());
    }

    /// Lets the job go on with its `exec`, and then does nothing, since the `exec` would cut short any work.
    /// Returns at the next request, or after [`EXEC_TIMEOUT`].
    pub fn await_exec(&self) {
        self.done(Request::PrepareForExec);
        let began = Instant::now();
        while self.next().is_none()
            && let Some(left) = EXEC_TIMEOUT.checked_sub(began.elapsed())
        {
            self.sleep(left);
        }
    }

    /// Gives up the claim of [`Mailbox::reserve`], and releases every thread that waits.
    pub fn close(&self) {
        self.board_futex.store(0, SeqCst);
        self.pending.store(0, SeqCst);
        self.process.store(0, SeqCst);
        futex::wake(self.pending_address());
    }
}
