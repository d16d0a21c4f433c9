//! The agent as a Rust program starts it.

use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

use perftap_common::name::SessionName;
use perftap_common::process::ProcessId;
use perftap_common::settings::{self, Settings, Variables};

use crate::launch::{self, Failure, Role, Started};
use crate::mailbox::{MAILBOX, Request};

/// Why an agent did not start. The program itself is unharmed and can go on without one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The session's name, or a `PERFTAP_` variable, cannot be used.
    #[error("{0}")]
    Setting(String),
    /// The program has started an [`Agent`] that is still running.
    #[error("this program has started an agent already; drop that one first")]
    AlreadyRunning,
    /// The system refused something that the agent needs, such as a thread or shared memory.
    #[error("{0}")]
    System(String),
}

/// A running agent. It measures this process and its descendants whenever its session says so.
///
/// Dropping it closes an open window and ends its thread, and so does the program's end. If
/// `perftap run` has already given the process an agent in the same session, that one carries on.
#[derive(Debug)]
#[must_use = "the agent ends when it is dropped"]
pub struct Agent {
    has_thread: bool,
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
        !self.has_thread || MAILBOX.has_agent()
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if self.has_thread {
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

    /// Joins or begins the session, and returns once controllers can reach it.
    pub fn start(self) -> Result<Agent, Error> {
        let after_program = || SessionName::after_program(&std::env::current_exe().unwrap_or_default());
        let settings = (self.variables.session())
            .and_then(|session| Settings::new(session.unwrap_or_else(after_program), &self.variables))
            .map_err(|error| Error::Setting(error.to_string()))?;
        if let Some(fault) = settings.faults.first() {
            return Err(Error::Setting(fault.clone()));
        }
        let started = ProcessId::current()
            .ok_or(Failure::NoProc)
            .and_then(|process| launch::start(settings, process, Role::Inside))
            .map_err(|failure| match failure {
                Failure::AlreadyRunning => Error::AlreadyRunning,
                other => Error::System(other.to_string()),
            })?;
        static AT_EXIT: Once = Once::new();
        // SAFETY: the handler takes nothing, and returns.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(launch::end_with_job) });
        Ok(Agent { has_thread: started == Started::Serving })
    }
}
