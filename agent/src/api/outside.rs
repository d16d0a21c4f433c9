//! The agent in a process of its own. For the `perftap` command, and no API for others.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use perftap_common::control;
use perftap_common::process::ProcessId;
use perftap_common::settings::Settings;

use crate::kernel::{Kernel, Linux};
use crate::proc::tree::Tree;
use crate::runtime::mailbox::{MAILBOX, Request};
use crate::session::launch::{self, Role, Started};
use crate::session::membership::Seat;

/// How often we look whether the agent has exited, and on old kernels whether the target has ended.
const LOOK_EVERY: Duration = Duration::from_millis(20);
const LOOK_EVERY_WITH_PIDFD: Duration = Duration::from_millis(500);

/// An agent that measures another process. Dropping it closes an open window.
pub struct Outside {
    tree: Tree,
}

impl Outside {
    /// `None` if the target has an agent in the session already.
    pub fn start(settings: Settings, target: ProcessId) -> Result<Option<Self>, String> {
        let tree = Tree::new(target, settings.launch);
        Self::measure(settings, tree)
    }

    /// Takes the place of the agent of `root`, a process that is ending and waits for this.
    #[cfg(feature = "preload")]
    pub(crate) fn take_over(settings: Settings, root: ProcessId) -> Result<Option<Self>, String> {
        let tree = Tree::left_by(&Linux, root, settings.launch);
        Self::measure(settings, tree)
    }

    fn measure(settings: Settings, tree: Tree) -> Result<Option<Self>, String> {
        match launch::start(settings, Role::Outside(tree.clone())) {
            Ok(Started::Serving) => Ok(Some(Self { tree })),
            Ok(Started::Redundant) => Ok(None),
            Err(failure) => Err(failure.to_string()),
        }
    }

    /// Returns after `exit`, when the target and the orphans that it left have all ended, or soon
    /// after `is_cancelled`.
    pub fn wait(self, is_cancelled: impl Fn() -> bool) {
        let is_wanted = || MAILBOX.has_agent() && !is_cancelled();
        while let Some(process) = self.tree.survivor(&Linux).filter(|_| is_wanted()) {
            if process != self.tree.root {
                MAILBOX.ask(Request::NoteSurvivor);
            }
            wait_for_end(&Linux, process, is_wanted);
        }
    }
}

/// Raises the soft limits that the process has inherited from the job, since they are not meant for us.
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

pub(crate) fn wait_for_end(kernel: &dyn Kernel, process: ProcessId, is_wanted: impl Fn() -> bool) {
    let handle = kernel.open_process(process.pid).ok();
    // Checked after the handle is opened, which proves that it is of the right process.
    while process.is_running() && is_wanted() {
        match &handle {
            Some(handle) => {
                let timeout = PollTimeout::try_from(LOOK_EVERY_WITH_PIDFD).unwrap_or(PollTimeout::MAX);
                let _ = poll(&mut [PollFd::new(handle.as_fd(), PollFlags::POLLIN)], timeout);
            }
            None => std::thread::sleep(LOOK_EVERY),
        }
    }
}

/// A slot that is kept for the agent of a process that is about to `exec` with the library
/// preloaded, so that the session answers from this moment on.
pub struct Reservation(Seat);

impl Reservation {
    /// `None` if the process has an agent in the session already.
    pub fn new(settings: &Settings, process: ProcessId) -> control::Result<Option<Self>> {
        let seat = Seat::take(settings, process, false)?;
        seat.map(|mut seat| seat.announce_absence().map(|()| Self(seat))).transpose()
    }

    /// For when the `exec` has failed.
    pub fn cancel(self) {
        self.0.leave();
    }
}
