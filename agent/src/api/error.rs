//! The error type of the public API.

use perftap_common::control;
use perftap_common::event::EventError;

/// The reason that a call has failed. Each message names the cause and the remedy, and the program can carry
/// on after any of these errors.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name, a label, an option or a `PERFTAP_` variable cannot be used.
    #[error("{0}")]
    Setting(String),
    /// The program has started an [`Agent`](crate::Agent) that is still running.
    #[error("this program has started an agent already; drop that one first")]
    AlreadyRunning,
    /// The system refused something that is needed, such as a thread, shared memory or the disk.
    #[error("{0}")]
    System(String),
    /// No agent measures this process, so it has no windows to open or close.
    #[error("no agent measures this process; start one first, or launch the program with `perftap run`")]
    NoAgent,
    /// Some agent of the session did not answer in time.
    #[error("{0}")]
    NoAnswer(String),
    /// The list of events is empty, or one of its names is.
    #[error("no event is given, or a name is empty; name some, such as task-clock and page-faults")]
    NoEvent,
    /// A name does not refer to a known event.
    #[error("{0}")]
    UnknownEvent(String),
    /// An event is named twice, perhaps in two spellings.
    #[error("the event {0} is given twice; remove one")]
    DuplicateEvent(String),
    /// This machine cannot measure the event, or this user is not allowed to.
    #[error("{event}: {why}")]
    Unavailable {
        /// The name that the caller gave for the event.
        event: String,
        /// The cause and the remedy.
        why: String,
    },
    /// Calls came in the wrong order, or from the wrong thread or process.
    #[error("{0}")]
    Misuse(String),
}

impl From<EventError> for Error {
    fn from(error: EventError) -> Self {
        match error {
            EventError::Empty => Self::NoEvent,
            EventError::TooMany | EventError::TooManySets => Self::Setting(error.to_string()),
            other => Self::UnknownEvent(other.to_string()),
        }
    }
}

impl From<control::Error> for Error {
    fn from(error: control::Error) -> Self {
        match error {
            control::Error::Gone | control::Error::Exiting | control::Error::Absent(_) => Self::NoAgent,
            control::Error::Busy | control::Error::Silent(_) => Self::NoAnswer(error.to_string()),
            other => Self::System(other.to_string()),
        }
    }
}
