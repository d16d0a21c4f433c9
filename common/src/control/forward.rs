//! Sends a command on to an unmodified agent of AMD's.
//!
//! That agent opens its segment, maps it, reads it and unlinks it, in a tight loop. It would die of
//! SIGBUS on a segment that has no size yet, so ours appears whole; and its unlink is the answer.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use super::word::publish_whole;
use crate::name::Segment;

const LOOK_EVERY: Duration = Duration::from_micros(200);

pub fn send(segment: &Segment, command: u32, timeout: Duration) -> Result<(), String> {
    let (path, began) = (segment.word_path(), Instant::now());
    let wait_for_unlink = || {
        while path.symlink_metadata().is_ok() && began.elapsed() < timeout {
            std::thread::sleep(LOOK_EVERY);
        }
        path.symlink_metadata().is_err()
    };
    let remedy = format!("check that a job runs with AMD's tool and ROCPROFILER_ENABLE_ROCSYS={segment}");
    // What is there already is somebody else's command, and never ours to replace.
    wait_for_unlink();
    match publish_whole(&path, command) {
        Ok(()) if wait_for_unlink() => Ok(()),
        // Left there, it would be obeyed at some wrong time. If it has just gone, it was taken.
        Ok(()) if std::fs::remove_file(&path).is_err() => Ok(()),
        Ok(()) => Err(format!("no agent took command {command} from {}; {remedy}", path.display())),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            Err(format!("{} holds a command that no agent takes; remove it, and {remedy}", path.display()))
        }
        Err(error) => Err(format!("cannot create {}: {error}", path.display())),
    }
}
