//! Where a recording's files are: `DIR/window-0001/HOST-PID-PART.rec`.

use std::fmt;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::private;
use crate::process::Pid;

const WINDOW_PREFIX: &str = "window-";
const PART_EXTENSION: &str = "rec";

/// A window's place in its recording, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WindowNumber(pub u32);

impl fmt::Display for WindowNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

pub fn window_path(output: &Path, window: WindowNumber) -> PathBuf {
    output.join(format!("{WINDOW_PREFIX}{window:04}"))
}

/// The windows in `output`, in order.
pub fn windows(output: &Path) -> io::Result<Vec<WindowNumber>> {
    let number = |entry: fs::DirEntry| {
        let window = WindowNumber(entry.file_name().to_str()?.strip_prefix(WINDOW_PREFIX)?.parse().ok()?);
        (entry.path() == window_path(output, window)).then_some(window)
    };
    let mut windows: Vec<_> = fs::read_dir(output)?.flatten().filter_map(number).collect();
    windows.sort_unstable();
    Ok(windows)
}

/// The agents' files of one window, in order.
pub fn parts(output: &Path, window: WindowNumber) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(window_path(output, window))?.flatten().map(|entry| entry.path());
    let mut parts: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|e| e == PART_EXTENSION)).collect();
    parts.sort_unstable();
    Ok(parts)
}

pub fn has_parts(output: &Path, window: WindowNumber) -> bool {
    parts(output, window).is_ok_and(|parts| !parts.is_empty())
}

/// Takes the next free number by creating its directory, so that no two windows ever get the same
/// one, whichever runs share `output`. Knowing the session's `last` window saves a listing.
pub fn reserve(output: &Path, last: Option<WindowNumber>) -> io::Result<WindowNumber> {
    private::create_directories(output)?;
    let last = match last {
        Some(last) => Some(last),
        None => windows(output)?.pop(),
    };
    let mut window = last.unwrap_or(WindowNumber(0));
    loop {
        window.0 = window.0.checked_add(1).ok_or_else(|| io::Error::other("no window numbers are left"))?;
        match DirBuilder::new().mode(0o700).create(window_path(output, window)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            outcome => return outcome.map(|()| window),
        }
    }
}

/// Takes a number that the nodes of a job have agreed on. They may or may not share `output`.
pub fn reserve_agreed(output: &Path, window: WindowNumber) -> io::Result<WindowNumber> {
    private::create_directories(&window_path(output, window)).map(|()| window)
}

/// Gives up a number, unless some agent has written under it.
pub fn release(output: &Path, window: WindowNumber) {
    let _ = fs::remove_dir(window_path(output, window));
}

/// Removes a window that is no longer to be kept. Another node may be doing the same.
pub fn remove(output: &Path, window: WindowNumber) {
    let _ = fs::remove_dir_all(window_path(output, window));
}

/// What the names of a host's files begin with.
pub fn host_prefix(host: &str) -> String {
    host.replace('/', "_")
}

/// Creates an agent's file, beside any that the same process wrote before an `exec`.
pub fn create_part(output: &Path, window: WindowNumber, host: &str, pid: Pid) -> io::Result<(PathBuf, File)> {
    let directory = window_path(output, window);
    if !directory.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        private::create_directories(&directory)?;
        // A link in the directory's place would lead the agent out of its session's directory.
        if !directory.symlink_metadata()?.is_dir() {
            return Err(io::Error::other(format!("{} is a symbolic link", directory.display())));
        }
    }
    let host = host_prefix(host);
    let mut part = 0_u64;
    loop {
        part += 1;
        let path = directory.join(format!("{host}-{pid}-{part}.{PART_EXTENSION}"));
        match private::options().create_new(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            outcome => return outcome.map(|file| (path, file)),
        }
    }
}

/// Says why `output` cannot be written, and what to do about it.
pub fn explain(output: &Path, error: &io::Error) -> String {
    let remedy = match error.raw_os_error() {
        Some(libc::ENOSPC | libc::EDQUOT) => "free some space there",
        Some(libc::EFBIG) => "raise the job's file size limit (ulimit -f)",
        _ => "make it a directory that the job's user can write, or launch with another -o DIR",
    };
    format!("cannot write to {}: {error}; {remedy}", output.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_run_numbers_on() {
        let output = tempfile::tempdir().unwrap();
        fs::create_dir(window_path(output.path(), WindowNumber(7))).unwrap();
        assert_eq!(reserve(output.path(), None).unwrap(), WindowNumber(8));
        assert_eq!(reserve(output.path(), Some(WindowNumber(6))).unwrap(), WindowNumber(9));
    }
}
