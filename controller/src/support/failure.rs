//! Exit statuses. An error means 1 unless it is one of these.

use perftap_common::control;

use super::console;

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
    /// With the status that it has had there.
    #[error("{1}")]
    OnNodes(u8, String),
}

/// What a command that did its work exits with.
pub type Outcome = anyhow::Result<u8>;

pub const USAGE: u8 = 2;
pub const NO_SESSION: u8 = 3;
pub const NO_ANSWER: u8 = 4;

/// Says what went wrong, and returns the exit status.
pub fn report(error: &anyhow::Error) -> u8 {
    console::tell(&format!("{error:#}"));
    status(error)
}

pub fn status(error: &anyhow::Error) -> u8 {
    match (error.downcast_ref(), error.downcast_ref()) {
        (Some(Failure::Usage(_)), _) => USAGE,
        (Some(Failure::NoSession(_)), _) | (_, Some(control::Error::Absent(_))) => NO_SESSION,
        (_, Some(control::Error::Silent(_) | control::Error::Busy)) => NO_ANSWER,
        (Some(Failure::OnNodes(status, _)), _) => *status,
        // As in a shell.
        (Some(Failure::NotExecutable(_)), _) => 126,
        (Some(Failure::NotFound(_)), _) => 127,
        _ => 1,
    }
}
