//! Starts the agent's control thread, and sees to it that nothing on it reaches the job.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use perftap_common::control;
use perftap_common::process::ProcessId;
use perftap_common::settings::Settings;

use super::control_loop::Watch;
use super::handover::Successor;
use super::main_thread::{self, MainThread};
use super::membership::Seat;
use crate::kernel::Linux;
use crate::proc::tree::Tree;
use crate::runtime::diagnostics::{self, note};
use crate::runtime::forks::PerProcess;
use crate::runtime::mailbox::{MAILBOX, Request};
use crate::runtime::threads::{self, Thread};
use crate::runtime::{isolation, panics};

/// The longest that a job is held up while its agent starts. A slower agent joins late.
const START_TIMEOUT: Duration = Duration::from_secs(5);

/// The latest control thread, whose stack is freed once it has ended.
static CONTROL_THREAD: PerProcess<Option<Thread>> = PerProcess::new();

pub enum Role {
    /// The agent measures the process that it is in.
    Inside {
        process: ProcessId,
        successor: Option<Successor>,
    },
    Outside(Tree),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Started {
    Serving,
    /// The process has an agent in this session already.
    Redundant,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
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

type Report = Sender<Result<Started, Failure>>;

/// Returns once the agent has carried out the session's present state, or has to wait for its turn to join.
pub fn start(settings: Settings, role: Role) -> Result<Started, Failure> {
    free_ended_thread();
    if !MAILBOX.reserve() {
        return Err(Failure::AlreadyRunning);
    }
    panics::forget();
    let (report, outcome) = mpsc::channel();
    let thread = threads::spawn(move || {
        MAILBOX.open();
        let is_left_behind = panics::catch(|| serve(&settings, role, &report)) == Some(true);
        if let Some(panic) = panics::first() {
            // Whatever has failed may fail here again, and the job must not be left waiting for us.
            panics::catch(|| note!(Error, "{panic}"));
        }
        // This comes before the job is told, so that it can start another agent at once.
        diagnostics::close();
        MAILBOX.close();
        if is_left_behind {
            main_thread::end_with_same_status();
        }
    });
    match thread {
        Ok(thread) => *CONTROL_THREAD.lock() = Some(thread),
        Err(error) => {
            MAILBOX.close();
            return Err(Failure::Thread(error));
        }
    }
    let outcome = outcome.recv_timeout(START_TIMEOUT).unwrap_or_else(|error| match error {
        RecvTimeoutError::Timeout => Ok(Started::Serving),
        RecvTimeoutError::Disconnected => Err(Failure::Panicked(panics::first().unwrap_or_default())),
    });
    if !matches!(outcome, Ok(Started::Serving)) {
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

/// Returns whether the job's main thread has ended before the agent.
fn serve(settings: &Settings, role: Role, report: &Report) -> bool {
    // Whoever started us may have given up waiting.
    let tell = |outcome| drop(report.send(outcome));
    let (tree, successor, main_thread, is_outside) = match role {
        Role::Outside(tree) => (tree, None, None, true),
        Role::Inside { process, successor } => {
            if let Err(error) = isolation::withdraw(&Linux) {
                tell(Err(Failure::NoPrivateTable(error)));
                return false;
            }
            (Tree::new(process, settings.launch), successor, MainThread::open(), false)
        }
    };
    diagnostics::open(settings.log.as_deref());
    let is_left_behind = || main_thread.as_ref().is_some_and(MainThread::has_ended);
    loop {
        match Seat::take(settings, tree.root, is_outside) {
            Ok(Some(seat)) => {
                let watch = Watch::new(settings, seat, tree, successor, main_thread.as_ref());
                watch.run(|| tell(Ok(Started::Serving)));
            }
            Ok(None) => tell(Ok(Started::Redundant)),
            // All the ranks of a node want the lock at once, and its holder may wait long for a CPU.
            Err(control::Error::Busy) => {
                note!(Warn, "the lock of {} is taken, so this agent will join late", settings.segment);
                tell(Ok(Started::Serving));
                if is_still_wanted() && !is_left_behind() {
                    continue;
                }
            }
            Err(error) => {
                note!(Error, "cannot join {}: {error}", settings.segment);
                tell(Err(error.into()));
            }
        }
        return is_left_behind();
    }
}

/// Answers the job's requests for an agent that has no slot yet.
fn is_still_wanted() -> bool {
    while let Some(request) = MAILBOX.next() {
        match request {
            Request::PrepareForExec => MAILBOX.await_exec(),
            Request::Resume | Request::NoteSurvivor => MAILBOX.done(request),
            Request::EndWithJob | Request::Leave | Request::StepAside => return false,
        }
    }
    true
}

/// Closes an open window, because the process is about to end.
pub extern "C" fn end_with_job() {
    MAILBOX.ask(Request::EndWithJob);
}
