//! Runs an outside agent, which measures a job from a process of its own. Only the `perftap` command and
//! the shared library use this.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use perftap_common::cgroup::Cgroup;
use perftap_common::control;
use perftap_common::process::ProcessId;
use perftap_common::settings::Settings;

use crate::kernel::{Kernel, Linux};
use crate::proc::tree::ProcessTree;
use crate::runtime::mailbox::{MAILBOX, Request};
use crate::session::launch::{self, Role, StartOutcome};
use crate::session::membership::Membership;

/// How often a wait checks whether it is still wanted and, without a pidfd, whether its process has ended.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
const CHECK_INTERVAL_WITH_PIDFD: Duration = Duration::from_millis(500);

/// The reason that an outside agent could not start.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(launch::StartError);

/// An agent that measures another process. Dropping it closes an open window.
pub struct Outside {
    tree: ProcessTree,
}

impl Outside {
    /// Starts the agent. Returns `None` if the target has an agent in the session already.
    pub fn start(settings: Settings, target: ProcessId) -> Result<Option<Self>, StartError> {
        let tree = ProcessTree::new(target, settings.launch);
        Self::measure(settings, tree)
    }

    /// Starts an agent for whatever processes are in `cgroup`, now or later.
    pub fn start_for_cgroup(settings: Settings, cgroup: Cgroup) -> Result<Option<Self>, StartError> {
        let agent = ProcessId::current().ok_or(StartError(launch::StartError::NoProc))?;
        Self::measure(settings, ProcessTree::of_cgroup(cgroup, agent))
    }

    /// Takes over the slot of the agent of `root`, a process that is ending and waits for this call.
    #[cfg(feature = "preload")]
    pub(crate) fn take_over(settings: Settings, root: ProcessId) -> Result<Option<Self>, StartError> {
        let tree = ProcessTree::of_exiting_root(&Linux, root, settings.launch);
        Self::measure(settings, tree)
    }

    fn measure(settings: Settings, tree: ProcessTree) -> Result<Option<Self>, StartError> {
        match launch::start(settings, Role::Outside(tree.clone())) {
            Ok(StartOutcome::Serving) => Ok(Some(Self { tree })),
            Ok(StartOutcome::Redundant) => Ok(None),
            Err(failure) => Err(StartError(failure)),
        }
    }

    /// Waits until `perftap exit` ends the agent, the target and all its orphans have ended, or
    /// `is_cancelled` returns true. The agent of a cgroup outlives the cgroup's processes.
    pub fn wait(self, is_cancelled: impl Fn() -> bool) {
        let is_wanted = || MAILBOX.has_agent() && !is_cancelled();
        if self.tree.cgroup().is_some() {
            return wait_for_end(&Linux, self.tree.root, is_wanted);
        }
        while let Some(process) = self.tree.find_survivor(&Linux).filter(|_| is_wanted()) {
            if process != self.tree.root {
                MAILBOX.ask(Request::NoteSurvivor);
            }
            wait_for_end(&Linux, process, is_wanted);
        }
    }
}

/// Raises the soft limits that the process has inherited from the job, since they are meant for the job.
pub fn raise_limits() {
    for resource in [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK] {
        // The agent also works within the limits as they are.
        let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
    }
}

impl Drop for Outside {
    fn drop(&mut self) {
        launch::end_with_job();
    }
}

/// Waits until `process` has ended, or `is_wanted` returns false.
pub(crate) fn wait_for_end(kernel: &dyn Kernel, process: ProcessId, is_wanted: impl Fn() -> bool) {
    let pidfd = kernel.open_pidfd(process.pid).ok();
    // The process is checked after its pidfd is opened, which proves that the pid has not been reused.
    while process.is_running() && is_wanted() {
        match &pidfd {
            Some(pidfd) => {
                let timeout = PollTimeout::try_from(CHECK_INTERVAL_WITH_PIDFD).unwrap_or(PollTimeout::MAX);
                let mut end = [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)];
                while poll(&mut end, timeout) == Ok(0) && is_wanted() {}
            }
            None => std::thread::sleep(CHECK_INTERVAL),
        }
    }
}

/// A slot that is kept for the agent of a process that is about to `exec` with the library
/// preloaded, so that the session answers from this moment on.
pub struct Reservation(Membership);

impl Reservation {
    /// Reserves a slot. Returns `None` if the process has an agent in the session already.
    pub fn new(settings: &Settings, process: ProcessId) -> control::Result<Option<Self>> {
        let Some(mut membership) = Membership::join(settings, process, false)? else { return Ok(None) };
        membership.announce_absence()?;
        Ok(Some(Self(membership)))
    }

    /// Gives the slot up, after the `exec` has failed.
    pub fn cancel(self) {
        self.0.leave();
    }
}
