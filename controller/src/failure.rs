//! Exit statuses. An error means 1 unless it is one of these.

use crate::console;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    NoSession(String),
    #[error("{0}")]
    NoAnswer(String),
    #[error("{0}")]
    NotExecutable(String),
    #[error("{0}")]
    NotFound(String),
}

/// What a command that did its work exits with.
pub type Outcome = anyhow::Result<u8>;

/// Says what went wrong, and returns the exit status.
pub fn report(error: &anyhow::Error) -> u8 {
    console::tell(&format!("{error:#}"));
    match error.downcast_ref() {
        None => 1,
        Some(Failure::Usage(_)) => 2,
        Some(Failure::NoSession(_)) => 3,
        Some(Failure::NoAnswer(_)) => 4,
        // As in a shell.
        Some(Failure::NotExecutable(_)) => 126,
        Some(Failure::NotFound(_)) => 127,
    }
}
