//! The agent as a Rust program starts it.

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
use crate::session::launch::{self, Failure, Role, Started};
use crate::sources::regions::job_side;

/// A running agent. It measures this process and its descendants whenever its session says so.
///
/// Dropping it closes an open window and ends its thread, and so does the program's end.
///
/// A process has one agent. If `perftap run` or `perftap attach` has given it one, that one carries
/// on in its own session. So does one of the same session in a process above this one.
#[derive(Debug)]
#[must_use = "the agent ends when it is dropped"]
pub struct Agent {
    /// What our own thread was started with, if there is one.
    settings: Option<Settings>,
}

impl Agent {
    /// Joins or begins the session `name`, and returns once controllers can reach it.
    pub fn start(name: &str) -> Result<Self, Error> {
        Self::builder().session(name).start()
    }

    /// For other settings. What is not set comes from the `PERFTAP_` variables.
    pub fn builder() -> Builder {
        Builder { variables: Variables::of_this_process() }
    }

    /// False once `perftap exit` has ended this agent's thread.
    pub fn is_running(&self) -> bool {
        self.settings.is_none() || MAILBOX.has_agent()
    }

    /// Starts the thread again, after it has had to step aside.
    #[cfg(feature = "preload")]
    pub(crate) fn restart(&self) {
        if let Some((settings, process)) = self.settings.clone().zip(ProcessId::current()) {
            let _ = launch::start(settings, Role::Inside { process, successor: None });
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

/// The settings of an [`Agent`] that is yet to start.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    variables: Variables,
}

impl Builder {
    /// The session's name. By default `PERFTAP_SESSION`, or else the program's name.
    pub fn session(mut self, name: &str) -> Self {
        // An empty variable would count as unset, where an empty name is a mistake.
        self.variables.set_session(if name.is_empty() { " " } else { name });
        self
    }

    /// The directory to record in, if this agent begins the session. By default `perftap-NAME`.
    pub fn output(mut self, directory: impl Into<PathBuf>) -> Self {
        self.variables.set(settings::OUTPUT, directory.into());
        self
    }

    /// How often to look for a bare command. `perftap` itself wakes the agent at once.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.variables.set(settings::POLL, interval.as_secs_f64().to_string());
        self
    }

    /// Joins or begins the session, and returns once controllers can reach it. If other processes keep
    /// the session busy for seconds, this returns sooner, and the agent joins when it can.
    pub fn start(self) -> Result<Agent, Error> {
        let after_program = || SessionName::after_program(&std::env::current_exe().unwrap_or_default());
        let settings = (self.variables.session())
            .and_then(|session| Settings::new(session.unwrap_or_else(after_program), &self.variables))
            .map_err(|error| Error::Setting(error.to_string()))?;
        if let Some(fault) = settings.faults.first() {
            return Err(Error::Setting(fault.clone()));
        }
        if MAILBOX.has_agent() {
            return Err(Error::AlreadyRunning);
        }
        let will_do = |(session, member): &(Session, Member)| {
            member.slot.process.pid == Pid::current() || session.segment == settings.segment
        };
        if coverage::nearest_agents().iter().any(will_do) {
            return Ok(Agent { settings: None });
        }
        let started = ProcessId::current()
            .ok_or(Failure::NoProc)
            .and_then(|process| launch::start(settings.clone(), Role::Inside { process, successor: None }))
            .map_err(|failure| match failure {
                Failure::AlreadyRunning => Error::AlreadyRunning,
                other => Error::System(other.to_string()),
            })?;
        static AT_EXIT: Once = Once::new();
        // SAFETY: the handler takes nothing, and returns.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(launch::end_with_job) });
        job_side::connect_to_agent();
        Ok(Agent { settings: (started == Started::Serving).then_some(settings) })
    }
}
