//! The control protocol; `docs/protocol.md` describes it.
//!
//! [`Board`] is the protocol, written against a [`Medium`] so that the very same steps can be
//! model-checked. [`Shm`] is the real medium.

mod board;
mod client;
mod commands;
pub mod exited;
pub mod forward;
pub mod futex;
mod medium;
mod membership;
mod request;
mod retention;
mod schedule;
mod session;
mod shm;
mod state;
mod word;

use std::io;
use std::path::PathBuf;

pub use board::{Board, Header, MAX_AGENTS, VERSION};
pub use client::{Client, DEFAULT_TIMEOUT, Started};
pub use commands::Issued;
pub use medium::{Bell, Medium, Word};
pub use membership::{Member, Presence, Remains};
pub use request::Request;
pub use retention::Retention;
pub use schedule::{MAX_KEPT, Schedule, Snapshot, Timing, Trigger};
pub use session::{HOW_TO_BEGIN, Session, segments};
pub use shm::Shm;
pub use state::{Activity, Begins, Charter, Order, Slot, Wanted, parse_label};
pub use word::{EXIT, START, STOP};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the session does not exist, or its job has ended")]
    Gone,
    #[error("the session is ending after `perftap exit`; try again in a moment")]
    Exiting,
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
    #[error("{0}")]
    Declined(String),
    /// Why there is no such session.
    #[error("{0}")]
    Absent(String),
    /// Who did not answer.
    #[error("{0}")]
    Silent(String),
    #[error("cannot use the session's shared memory in /dev/shm: {0}")]
    Io(io::Error),
}

impl Error {
    /// Says first what a silence has led to.
    fn context(self, consequence: &str) -> Self {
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

pub type Result<T> = std::result::Result<T, Error>;
