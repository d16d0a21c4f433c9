//! The library's error type.

use crate::support::failure::ExitStatus;

/// Why a call failed. Each message names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name or an option cannot be used.
    #[error("{0}")]
    Usage(String),
    /// There is no such session, or its job has ended.
    #[error("{0}")]
    NoSession(String),
    /// Some agent or node did not answer.
    #[error("{0}")]
    NoAnswer(String),
    /// Anything else went wrong, such as a full disk or a recording that is not there.
    #[error("{0}")]
    Failed(String),
}

/// Runs `call`, and turns its error into the variant that matches the command's exit status.
///
/// This is not a `From` conversion, because that would make `anyhow` a part of the public interface.
pub(super) fn classify<T>(call: impl FnOnce() -> anyhow::Result<T>) -> Result<T, Error> {
    call().map_err(|error| {
        let message = format!("{error:#}");
        match ExitStatus::of(&error) {
            ExitStatus::USAGE => Error::Usage(message),
            ExitStatus::NO_SESSION => Error::NoSession(message),
            ExitStatus::NO_ANSWER => Error::NoAnswer(message),
            _ => Error::Failed(message),
        }
    })
}
