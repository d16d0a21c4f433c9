//! Maps errors to the command's exit statuses, which also choose the variant of the library's error.

use std::fmt::Display;

use perftap_common::control;
use serde::{Deserialize, Serialize};

use super::console;

/// The status that the command exits with. Scripts rely on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ExitStatus(pub u8);

impl ExitStatus {
    pub const SUCCESS: Self = Self(0);
    pub const FAILED: Self = Self(1);
    pub const USAGE: Self = Self(2);
    pub const NO_SESSION: Self = Self(3);
    pub const NO_ANSWER: Self = Self(4);
    /// The status of any Rust program that panics.
    pub const PANICKED: Self = Self(101);
    /// A shell's status for a program that cannot be executed.
    pub const NOT_EXECUTABLE: Self = Self(126);
    /// A shell's status for a program that does not exist.
    pub const NOT_FOUND: Self = Self(127);

    /// Returns the status that `error` calls for.
    pub fn of(error: &anyhow::Error) -> Self {
        if let Some(failure) = error.downcast_ref::<Failure>() {
            return failure.status();
        }
        match error.downcast_ref() {
            Some(control::Error::Absent(_)) => Self::NO_SESSION,
            Some(control::Error::Silent(_) | control::Error::Busy) => Self::NO_ANSWER,
            _ => Self::FAILED,
        }
    }
}

/// An error that has an exit status of its own.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    NoSession(String),
    #[error("{0}")]
    NotExecutable(String),
    #[error("{0}")]
    NotFound(String),
    /// The command has failed on other nodes, where it would have exited with `status`.
    #[error("{message}")]
    OnNodes { status: ExitStatus, message: String },
}

impl Failure {
    /// Returns a usage error that has `reason` as its message.
    pub fn usage(reason: impl Display) -> Self {
        Self::Usage(reason.to_string())
    }

    pub fn status(&self) -> ExitStatus {
        match self {
            Self::Usage(_) => ExitStatus::USAGE,
            Self::NoSession(_) => ExitStatus::NO_SESSION,
            Self::NotExecutable(_) => ExitStatus::NOT_EXECUTABLE,
            Self::NotFound(_) => ExitStatus::NOT_FOUND,
            Self::OnNodes { status, .. } => *status,
        }
    }
}

/// The result of a verb. A verb that did its work may still exit with a failure, as `diff --fail-if` does.
pub type Outcome = anyhow::Result<ExitStatus>;

/// Tells the user of `error`, and returns the status to exit with.
pub fn report(error: &anyhow::Error) -> ExitStatus {
    console::tell(&format!("{error:#}"));
    ExitStatus::of(error)
}
