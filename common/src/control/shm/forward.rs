//! Forwards a command to an unmodified agent of AMD's.
//!
//! That agent opens its segment, maps it, reads it and unlinks it, in a tight loop. It would die of
//! SIGBUS on a segment that has no size yet, so the segment is created atomically. Its unlink is the
//! only answer that it gives.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::files::create_word_atomically;
use crate::name::Segment;

const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// The reason why AMD's agent did not get a command.
#[derive(Debug, thiserror::Error)]
pub enum ForwardError {
    #[error("no agent took command {command} from {}; {}", segment.word_path().display(), remedy(segment))]
    NotTaken { segment: Segment, command: u32 },
    #[error("{} holds a command that no agent takes; remove it, and {}", segment.word_path().display(), remedy(segment))]
    Occupied { segment: Segment },
    #[error("cannot create {}: {error}", segment.word_path().display())]
    Create { segment: Segment, error: io::Error },
}

fn remedy(segment: &Segment) -> String {
    format!("check that a job runs with AMD's tool and ROCPROFILER_ENABLE_ROCSYS={segment}")
}

/// Stores `command` in the segment, and waits until AMD's agent has taken it.
pub fn send(segment: &Segment, command: u32, timeout: Duration) -> Result<(), ForwardError> {
    let (path, began) = (segment.word_path(), Instant::now());
    let wait_for_unlink = || {
        while path.symlink_metadata().is_ok() && began.elapsed() < timeout {
            std::thread::sleep(POLL_INTERVAL);
        }
        path.symlink_metadata().is_err()
    };
    // A segment that exists already holds another program's command, which must not be replaced.
    wait_for_unlink();
    match create_word_atomically(&path, command) {
        Ok(()) if wait_for_unlink() => Ok(()),
        // A command that stayed would be obeyed at some wrong time. If it has just gone, it was taken.
        Ok(()) if std::fs::remove_file(&path).is_err() => Ok(()),
        Ok(()) => Err(ForwardError::NotTaken { segment: segment.clone(), command }),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            Err(ForwardError::Occupied { segment: segment.clone() })
        }
        Err(error) => Err(ForwardError::Create { segment: segment.clone(), error }),
    }
}
