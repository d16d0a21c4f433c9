//! The errors of the control protocol. Each message names its remedy.

use std::io;
use std::path::PathBuf;

use super::limits::{MAX_AGENTS, VERSION};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The board does not exist, has been removed, or is not ready yet.
    #[error("the session does not exist, or its job has ended")]
    Gone,
    #[error("the session is ending after `perftap exit`; try again in a moment")]
    Exiting,
    /// A segment is not a private file of this user.
    #[error("refusing {}: {why}; remove it, or choose another session name", path.display())]
    Refused { path: PathBuf, why: io::Error },
    #[error(
        "the session speaks control protocol {0} and this perftap speaks {VERSION}; \
         use the perftap that launched the job, or store 4, 5 or 6 in the session's segment"
    )]
    Version(u32),
    #[error("the session's board in /dev/shm is damaged; a live agent replaces it at its next poll")]
    Damaged,
    #[error(
        "another process holds the session's lock, and is slow or stopped; try again, after `kill -CONT` if it is stopped"
    )]
    Busy,
    #[error("the session already has {MAX_AGENTS} agents on this machine; use a second session for more")]
    Full,
    #[error("the session's settings are too large for its board; shorten the events or the output path")]
    TooLarge,
    #[error("/dev/shm is full; free some space there (`perftap clean` removes what dead jobs left)")]
    NoSpace,
    /// The session cannot carry out the command. The text says why.
    #[error("{0}")]
    Declined(String),
    /// There is no such session. The text says what has become of it.
    #[error("{0}")]
    Absent(String),
    /// Some agents did not answer. The text names them.
    #[error("{0}")]
    Silent(String),
    #[error("cannot use the session's shared memory in /dev/shm: {0}")]
    Io(io::Error),
}

impl Error {
    /// Puts `consequence` before the text of an [`Error::Silent`], and leaves other errors as they are.
    pub(super) fn with_consequence(self, consequence: &str) -> Self {
        if let Self::Silent(who) = self { Self::Silent(format!("{consequence}: {who}")) } else { self }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::StorageFull { Self::NoSpace } else { Self::Io(error) }
    }
}

impl From<nix::Error> for Error {
    fn from(errno: nix::Error) -> Self {
        io::Error::from(errno).into()
    }
}
