//! Marks that make `exit` hold.
//!
//! After `exit` a session's segments are gone, but the job still has the library in `LD_PRELOAD`:
//! its next `exec` or child would begin the session anew. So the agent leaves an empty file that
//! names its process, and neither that process nor its descendants start an agent while it lives.

use std::fs;
use std::path::{Path, PathBuf};

use crate::name::{SHM_DIRECTORY, Segment};
use crate::private;
use crate::process::{Pid, ProcessId};

const PREFIX: &str = "perftap-exited.";

fn prefix(segment: &Segment) -> String {
    format!("{PREFIX}{:08x}.", crc32fast::hash(segment.to_string().as_bytes()))
}

pub fn path(segment: &Segment, process: ProcessId) -> PathBuf {
    Path::new(SHM_DIRECTORY).join(format!("{}{}.{}", prefix(segment), process.pid, process.started))
}

pub fn mark(segment: &Segment, process: ProcessId) -> std::io::Result<()> {
    private::open(&path(segment, process), true).map(drop)
}

pub fn is_marked(segment: &Segment, process: ProcessId) -> bool {
    is_ours(&path(segment, process))
}

/// A process that still runs after its agent of this session has exited.
pub fn survivor(segment: &Segment) -> Option<ProcessId> {
    marks(&prefix(segment)).map(|(_, process)| process).find(|process| process.is_running())
}

/// Removes the marks of processes that have ended.
pub fn sweep() {
    let dead = marks(PREFIX).filter(|(_, process)| !process.is_running());
    dead.for_each(|(path, _)| drop(fs::remove_file(path)));
}

fn is_ours(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| private::check(&found).is_ok())
}

fn marks(prefix: &str) -> impl Iterator<Item = (PathBuf, ProcessId)> {
    fs::read_dir(SHM_DIRECTORY).into_iter().flatten().flatten().filter_map(move |entry| {
        let name = entry.file_name().into_string().ok()?;
        let mut fields = name.strip_prefix(prefix)?.rsplit('.');
        let started = fields.next()?.parse().ok()?;
        let process = ProcessId { pid: Pid(fields.next()?.parse().ok()?), started };
        is_ours(&entry.path()).then(|| (entry.path(), process))
    })
}
