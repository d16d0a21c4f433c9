//! Starts the agent's control thread, and makes sure that no failure on that thread reaches the job.

use std::io;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use perftap_common::control;
use perftap_common::process::ProcessId;
use perftap_common::settings::Settings;

use super::control_loop::ControlLoop;
use super::handover::Successor;
use super::main_thread::{self, MainThread};
use super::membership::Membership;
use crate::kernel::Linux;
use crate::proc::tree::ProcessTree;
use crate::runtime::channel::{Sender, channel};
use crate::runtime::diagnostics::{self, note};
use crate::runtime::forks::PerProcess;
use crate::runtime::mailbox::{MAILBOX, Request};
use crate::runtime::threads::{self, AgentThread};
use crate::runtime::{affinity, isolation, panics};

/// A job is held up for at most this long while its agent starts. A slower agent joins late.
const START_TIMEOUT: Duration = Duration::from_secs(5);

/// The latest control thread. Its stack is freed after it has ended.
static CONTROL_THREAD: PerProcess<Option<AgentThread>> = PerProcess::new();

/// Which processes an agent measures.
pub enum Role {
    /// The agent measures the process that it runs in, and that process's descendants.
    Inside { process: ProcessId, successor: Option<Successor> },
    /// The agent runs in a process of its own, and measures this tree.
    Outside(ProcessTree),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartOutcome {
    Serving,
    /// The process has an agent in this session already.
    Redundant,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("this process runs an agent already")]
    AlreadyRunning,
    #[error("/proc is not mounted for this process's pid namespace; mount it")]
    NoProc,
    #[error("cannot start the agent's thread: {0}; raise `ulimit -u`, or use `perftap attach`")]
    Thread(io::Error),
    #[error(
        "the agent cannot keep its descriptors apart from the job's, since both close_range and unshare \
         are refused ({0}); use `perftap run --outside` or `perftap attach`"
    )]
    NoPrivateTable(io::Error),
    #[error(transparent)]
    Control(#[from] control::Error),
    #[error("{0}; please report that")]
    Panicked(String),
}

/// The channel on which the control thread tells its starter how the start has gone.
type OutcomeSender = Sender<Result<StartOutcome, StartError>>;

/// Starts the control thread. Returns once the agent has carried out the session's current state, or
/// has to wait for the board's lock before it can join.
pub fn start(settings: Settings, role: Role) -> Result<StartOutcome, StartError> {
    free_ended_thread();
    if !MAILBOX.reserve() {
        return Err(StartError::AlreadyRunning);
    }
    panics::forget();
    let (sender, receiver) = channel();
    // SAFETY: this call is all that the new thread does, and none of its arguments holds a descriptor.
    match threads::spawn(move || unsafe { run_control_thread(&settings, role, &sender) }) {
        Ok(thread) => *CONTROL_THREAD.lock() = Some(thread),
        Err(error) => {
            MAILBOX.close();
            return Err(StartError::Thread(error));
        }
    }
    let outcome = receiver.recv_timeout(START_TIMEOUT).unwrap_or_else(|error| match error {
        RecvTimeoutError::Timeout => Ok(StartOutcome::Serving),
        RecvTimeoutError::Disconnected => Err(StartError::Panicked(panics::first().unwrap_or_default())),
    });
    if !matches!(outcome, Ok(StartOutcome::Serving)) {
        MAILBOX.ask(Request::Leave);
    }
    outcome
}

/// Frees the stack of a control thread that has closed its mailbox.
pub fn free_ended_thread() {
    if let Some(thread) = CONTROL_THREAD.lock().take_if(|_| !MAILBOX.has_agent()) {
        thread.join();
    }
}

/// Has the agent close an open window and leave, because the process is about to end.
pub extern "C" fn end_with_job() {
    MAILBOX.ask(Request::EndWithJob);
}

/// Runs an agent from start to end.
///
/// # Safety
/// This may close every descriptor of the calling thread, and may end it without unwinding. The thread
/// must therefore be new, must hold no descriptor, and must do nothing but this.
unsafe fn run_control_thread(settings: &Settings, role: Role, sender: &OutcomeSender) {
    MAILBOX.open();
    let has_outlived_main_thread = panics::catch(|| {
        if matches!(role, Role::Inside { .. })
            // SAFETY: the thread is new and holds no descriptor. It never runs the job's code, nor `exit`.
            && let Err(error) = unsafe { isolation::isolate_thread(&Linux) }
        {
            let _ = sender.send(Err(StartError::NoPrivateTable(error)));
            return false;
        }
        // The agent's other threads inherit their CPUs from this one.
        affinity::widen_to_launch_mask();
        join_and_serve(settings, role, sender)
    });
    if let Some(panic) = panics::first() {
        // Whatever has failed may fail here again, and the job must not be left waiting for the agent.
        panics::catch(|| note!(Error, "{panic}"));
    }
    // The log is closed before the job is told, so that the job can start another agent at once.
    diagnostics::close();
    MAILBOX.close();
    if has_outlived_main_thread == Some(true) {
        // SAFETY: the agent's other threads have ended with the control loop, and the mailbox is closed.
        unsafe { main_thread::exit_with_same_status() };
    }
}

/// Returns whether the job's main thread has ended before the agent.
fn join_and_serve(settings: &Settings, role: Role, sender: &OutcomeSender) -> bool {
    // The starter may have given up waiting, so an error is ignored.
    let report = |outcome| drop(sender.send(outcome));
    let is_outside = matches!(role, Role::Outside(_));
    let (tree, successor, main_thread) = match role {
        Role::Outside(tree) => (tree, None, None),
        Role::Inside { process, successor } => {
            (ProcessTree::new(process, settings.launch), successor, MainThread::open())
        }
    };
    diagnostics::open(settings.log.as_deref());
    let has_main_thread_ended = || main_thread.as_ref().is_some_and(MainThread::has_ended);
    loop {
        match Membership::join(settings, tree.root, is_outside) {
            Ok(Some(membership)) => {
                let control_loop =
                    ControlLoop::new(settings, membership, tree, successor, main_thread.as_ref());
                control_loop.run(|| report(Ok(StartOutcome::Serving)));
            }
            Ok(None) => report(Ok(StartOutcome::Redundant)),
            // All the ranks of a node want the lock at once, and its holder may wait long for a CPU.
            Err(control::Error::Busy) => {
                note!(Warn, "the lock of {} is taken, so this agent will join late", settings.segment);
                report(Ok(StartOutcome::Serving));
                if serve_requests_without_slot() && !has_main_thread_ended() {
                    continue;
                }
            }
            Err(error) => {
                note!(Error, "cannot join {}: {error}", settings.segment);
                report(Err(error.into()));
            }
        }
        return has_main_thread_ended();
    }
}

/// Answers the job's pending requests for an agent that has not joined yet. Returns false if the agent
/// is to end.
fn serve_requests_without_slot() -> bool {
    while let Some(request) = MAILBOX.next() {
        match request {
            Request::PrepareForExec => MAILBOX.await_exec(),
            Request::Resume | Request::NoteSurvivor => MAILBOX.done(request),
            Request::EndWithJob | Request::Leave | Request::EndForRestart => return false,
        }
    }
    true
}
