//! Exit marks, which keep a job from beginning its session again after `perftap exit`.
//!
//! After `exit` a session's segments are gone, but the job still has the library in `LD_PRELOAD`, so its
//! next `exec` or child would start an agent. The agent therefore leaves an *exit mark*, an empty file
//! that names its process. While that process lives, neither it nor its descendants start an agent.

use std::fs;
use std::path::{Path, PathBuf};

use crate::name::{SHM_DIRECTORY, Segment};
use crate::private;
use crate::process::{Pid, ProcessId};

const PREFIX: &str = "perftap-exited.";

struct ExitMark {
    path: PathBuf,
    process: ProcessId,
}

pub fn mark(segment: &Segment, process: ProcessId) -> std::io::Result<()> {
    private::open(&path(segment, process), true)?;
    Ok(())
}

/// Removes the mark of a process that is ending, if it has one.
pub fn unmark(segment: &Segment, process: ProcessId) {
    let _ = fs::remove_file(path(segment, process));
}

pub fn is_marked(segment: &Segment, process: ProcessId) -> bool {
    is_private(&path(segment, process))
}

/// Returns a process that is still running after its agent has left this session.
pub fn find_survivor(segment: &Segment) -> Option<ProcessId> {
    list_marks(&segment_prefix(segment)).map(|mark| mark.process).find(|process| process.is_running())
}

/// Removes the marks of processes that have ended, in all of this user's sessions.
pub fn remove_stale_marks() {
    for mark in list_marks(PREFIX) {
        if !mark.process.is_running() {
            let _ = fs::remove_file(mark.path);
        }
    }
}

fn segment_prefix(segment: &Segment) -> String {
    format!("{PREFIX}{:08x}.", crc32fast::hash(segment.to_string().as_bytes()))
}

fn path(segment: &Segment, process: ProcessId) -> PathBuf {
    Path::new(SHM_DIRECTORY).join(format!("{}{}.{}", segment_prefix(segment), process.pid, process.started))
}

fn is_private(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| private::check(&metadata).is_ok())
}

/// Lists this user's marks whose names begin with `prefix`.
fn list_marks(prefix: &str) -> impl Iterator<Item = ExitMark> {
    fs::read_dir(SHM_DIRECTORY).into_iter().flatten().flatten().filter_map(move |entry| {
        let name = entry.file_name().into_string().ok()?;
        let mut fields = name.strip_prefix(prefix)?.rsplit('.');
        let started = fields.next()?.parse().ok()?;
        let process = ProcessId { pid: Pid(fields.next()?.parse().ok()?), started };
        let path = entry.path();
        is_private(&path).then_some(ExitMark { path, process })
    })
}
