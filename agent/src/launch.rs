//! Starts the agent's control thread, and sees to it that nothing on it reaches the job.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use perftap_common::control;
use perftap_common::process::{Pid, ProcessId};
use perftap_common::settings::Settings;

use crate::diagnostics::{self, note};
use crate::kernel::Linux;
use crate::mailbox::{MAILBOX, Request};
use crate::seat::Seat;
use crate::watch::Watch;
use crate::{coverage, guest};

/// The longest that a job is held up while its agent starts.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Inside,
    /// Inside a process that another agent covers but that may outlive it, as a daemon does. It
    /// joins the session once it is no longer covered; see [`coverage::below`] for the elder.
    #[cfg_attr(not(feature = "preload"), expect(dead_code, reason = "only the hooks see a process detach"))]
    Heir {
        elder: Option<Pid>,
    },
    Outside,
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
    #[error("the agent did not get ready; set PERFTAP_LOG to a file to see why")]
    Silent,
}

type Report = Sender<Result<Started, Failure>>;

/// Returns once the agent has carried out the session's present state.
pub fn start(settings: Settings, target: ProcessId, role: Role) -> Result<Started, Failure> {
    if !MAILBOX.reserve() {
        return Err(Failure::AlreadyRunning);
    }
    let (report, outcome) = mpsc::channel();
    let thread = guest::spawn(move || {
        MAILBOX.open();
        if catch_unwind(AssertUnwindSafe(|| serve(&settings, target, role, &report))).is_err() {
            note!(Error, "the agent has panicked, and is gone");
        }
        // Before the job is told, so that it can start another at once.
        diagnostics::close();
        MAILBOX.close();
    });
    if let Err(error) = thread {
        MAILBOX.close();
        return Err(Failure::Thread(error));
    }
    let outcome = outcome.recv_timeout(PATIENCE).unwrap_or(Err(Failure::Silent));
    if !matches!(outcome, Ok(Started::Serving)) {
        MAILBOX.ask(Request::Leave);
    }
    outcome
}

fn serve(settings: &Settings, target: ProcessId, role: Role, report: &Report) {
    // Whoever started us may have given up waiting.
    let tell = |outcome| drop(report.send(outcome));
    // A process of its own has no job's table to keep out of.
    if role != Role::Outside
        && let Err(error) = guest::withdraw(&Linux)
    {
        return tell(Err(Failure::NoPrivateTable(error)));
    }
    diagnostics::open(settings.log.as_deref());
    if let Role::Heir { elder } = role {
        tell(Ok(Started::Serving));
        if !coverage::wait_to_inherit(settings, target, elder) {
            return;
        }
    }
    match Seat::take(settings, target, role == Role::Outside) {
        Ok(Some(seat)) => Watch::new(settings, seat).run(|| tell(Ok(Started::Serving))),
        Ok(None) => tell(Ok(Started::Redundant)),
        Err(error) => {
            note!(Error, "cannot join {}: {error}", settings.segment);
            tell(Err(error.into()));
        }
    }
}

/// Closes an open window, because the process is about to end.
pub extern "C" fn end_with_job() {
    MAILBOX.ask(Request::EndWithJob);
}
