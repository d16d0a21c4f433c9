//! Reads one window file, and finds out whether its agent is still writing it.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use indicatif::ProgressBar;
use perftap_common::clock;
use perftap_common::control::Session;
use perftap_common::process::{self, ProcessId};
use perftap_common::recording::frame::{Begin, Ending};
use perftap_common::recording::window_file::{WindowFile, WindowFileError};

use super::container;

/// How long to wait for a file to be closed. An outside agent closes its window just after its job has
/// ended, by which time a script may already be asking for the report.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const CLOSE_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A window file as it was parsed, with all of its samples.
pub struct ParsedFile {
    pub contents: WindowFile,
    /// This is false for the file of another host, whose processes cannot be seen from here.
    pub is_being_written: bool,
}

/// Why nothing can be taken from a window file.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Format(#[from] WindowFileError),
}

/// Reads a window file. If its agent is about to close it, this waits for that and reads it again.
///
/// The bytes that were parsed are returned too.
pub fn read(path: &Path, progress: &ProgressBar) -> Result<(ParsedFile, Vec<u8>), ReadError> {
    let deadline = Instant::now() + CLOSE_TIMEOUT;
    loop {
        let file = container::read(path)?;
        let mut contents = WindowFile::read_with_progress(&file.bytes, |length| progress.inc(length as u64))?;
        contents.flaw = contents.flaw.or(file.cut_at);
        let is_closed = matches!(contents.ending, Some(Ending::Stopped | Ending::JobEnded | Ending::Aborted));
        if is_closed || contents.begin.host != process::host() {
            return Ok((ParsedFile { contents, is_being_written: false }, file.bytes));
        }
        let is_being_written = contents.begin.writer.is_running();
        let is_closing = if is_being_written {
            !contents.begin.process.is_running() && !has_survivor(&contents.begin)
        } else {
            // A writer that has gone may have finished the file just after it was read here.
            fs::metadata(path)?.len() != file.file_length
        };
        if !is_closing || Instant::now() > deadline {
            return Ok((ParsedFile { contents, is_being_written }, file.bytes));
        }
        thread::sleep(CLOSE_POLL_INTERVAL);
    }
}

/// Returns whether the job goes on after its first process has ended, as a daemon does.
fn has_survivor(begin: &Begin) -> bool {
    // A child such as Python's resource tracker outlives its job by a moment, and is worth waiting for.
    let age_ns = clock::unix_ns().saturating_sub(begin.start_unix_ns);
    if begin.joined_late && age_ns < clock::nanos(CLOSE_TIMEOUT) {
        return false;
    }
    let mut slots =
        Session::all_live().into_iter().flat_map(|session| session.members).map(|member| member.slot);
    slots.any(|slot| slot.process == begin.process && slot.survivor.is_some_and(ProcessId::is_running))
}
