//! What can go wrong in a call of this crate.

use perftap_common::control;
use perftap_common::event::EventError;

/// Why a call failed. Each message names the cause and the remedy. The program itself is unharmed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name, a label, an option or a `PERFTAP_` variable cannot be used.
    #[error("{0}")]
    Setting(String),
    /// The program has started an [`Agent`](super::agent::Agent) that is still running.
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
    /// No event is named, or a name is empty.
    #[error("no event is given, or a name is empty; name some, such as task-clock and page-faults")]
    NoEvent,
    /// A name is not that of an event.
    #[error("{0}")]
    UnknownEvent(String),
    /// An event is named twice, perhaps in two spellings.
    #[error("the event {0} is given twice; remove one")]
    DuplicateEvent(String),
    /// This machine cannot measure the event, or this user may not.
    #[error("{event}: {why}")]
    Unavailable {
        /// The event, as it was named.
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
            EventError::Duplicate(name) => Self::DuplicateEvent(name),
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
