//! Starts an agent from a Rust program.

use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

use perftap_common::control::{Member, Session};
use perftap_common::name::SessionName;
use perftap_common::process::{Pid, ProcessId};
use perftap_common::settings::{self, Settings, Variables};

use super::error::Error;
use crate::proc::coverage;
use crate::runtime::mailbox::{MAILBOX, Request};
use crate::session::launch::{self, Role, StartError, StartOutcome};
use crate::sources::regions::job_side;

/// A running agent, which measures this process and its descendants whenever its session opens a window.
///
/// ```no_run
/// let agent = perftap_agent::Agent::start("solver")?;
/// // From now on, `perftap start -s solver` measures this program.
/// drop(agent);
/// # Ok::<(), perftap_agent::Error>(())
/// ```
///
/// Dropping the agent closes an open window and ends the agent's thread. The same happens when the program
/// exits.
///
/// A process has at most one agent. If `perftap run` or `perftap attach` has already given it one, that
/// agent carries on in its own session, and this value starts no other. The same is true if an ancestor of
/// this process has an agent in the same session.
#[derive(Debug)]
#[must_use = "the agent ends when it is dropped"]
pub struct Agent {
    /// The settings of the thread that this value has started. This is `None` if it relies on another agent.
    settings: Option<Settings>,
}

impl Agent {
    /// Starts an agent in the session `name`, and creates that session if it does not exist. This is short
    /// for `Agent::builder().session(name).start()`.
    pub fn start(name: &str) -> Result<Self, Error> {
        Self::builder().session(name).start()
    }

    /// Returns a builder for an agent with more settings.
    pub fn builder() -> Builder {
        Builder { variables: Variables::of_this_process() }
    }

    /// Returns false once `perftap exit` has ended this agent's thread.
    pub fn is_running(&self) -> bool {
        self.settings.is_none() || MAILBOX.has_agent()
    }

    /// Starts the agent's thread again, after a hook has ended it for a call such as `unshare`.
    #[cfg(feature = "preload")]
    pub(crate) fn restart(&self) {
        if let Some(settings) = &self.settings
            && let Some(process) = ProcessId::current()
        {
            let _ = launch::start(settings.clone(), Role::Inside { process, successor: None });
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if self.settings.is_some() {
            MAILBOX.ask(Request::Leave);
        }
    }
}

/// The settings of an [`Agent`] that has not started yet.
///
/// ```no_run
/// let agent = perftap_agent::Agent::builder().session("solver").output("/scratch/profile").start()?;
/// # Ok::<(), perftap_agent::Error>(())
/// ```
///
/// A setting that is not given here comes from the `PERFTAP_` environment variables.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    variables: Variables,
}

impl Builder {
    /// Sets the session's name. The default is `PERFTAP_SESSION`, or else the program's name.
    pub fn session(mut self, name: &str) -> Self {
        // An empty name must be refused, but an empty variable would count as unset.
        self.variables.set_session(if name.is_empty() { " " } else { name });
        self
    }

    /// Sets the directory to record in, if this agent creates the session. The default is `perftap-NAME`.
    pub fn output(mut self, directory: impl Into<PathBuf>) -> Self {
        self.variables.set(settings::OUTPUT, directory.into());
        self
    }

    /// Sets how often the agent checks for a command that another tool has written to the session's command
    /// word. This does not delay the `perftap` command, which wakes the agent at once.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.variables.set(settings::POLL, interval.as_secs_f64().to_string());
        self
    }

    /// Starts the agent, and returns once `perftap` commands can reach it. If other processes keep the
    /// session busy for seconds, this returns earlier, and the agent joins the session when it can.
    pub fn start(self) -> Result<Agent, Error> {
        let default_name = || SessionName::after_program(&std::env::current_exe().unwrap_or_default());
        let settings = (self.variables.session())
            .and_then(|session| Settings::new(session.unwrap_or_else(default_name), &self.variables))
            .map_err(|error| Error::Setting(error.to_string()))?;
        if let Some(fault) = settings.errors.first() {
            return Err(Error::Setting(fault.clone()));
        }
        if MAILBOX.has_agent() {
            return Err(Error::AlreadyRunning);
        }
        let makes_new_agent_redundant = |(session, member): &(Session, Member)| {
            member.slot.process.pid == Pid::current() || session.segment == settings.segment
        };
        if coverage::nearest_agents().iter().any(makes_new_agent_redundant) {
            return Ok(Agent { settings: None });
        }
        let started = ProcessId::current()
            .ok_or(StartError::NoProc)
            .and_then(|process| launch::start(settings.clone(), Role::Inside { process, successor: None }))
            .map_err(|failure| match failure {
                StartError::AlreadyRunning => Error::AlreadyRunning,
                other => Error::System(other.to_string()),
            })?;
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| {
            // SAFETY: the handler returns normally, and does not call `exit`.
            unsafe { libc::atexit(launch::end_with_job) };
        });
        job_side::connect_to_agent();
        Ok(Agent { settings: (started == StartOutcome::Serving).then_some(settings) })
    }
}
