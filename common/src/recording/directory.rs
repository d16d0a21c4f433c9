//! Where a recording's files are: `DIR/window-0001/HOST-PID-PART.rec`.

use std::fmt;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::frame::{Ending, Frame};
use crate::private;
use crate::process::Pid;

pub(super) const WINDOW_PREFIX: &str = "window-";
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

/// The files that the agents of `host` have written.
pub fn parts_of_host(output: &Path, window: WindowNumber, host: &str) -> Vec<PathBuf> {
    let prefix = host_prefix(host);
    let mut parts = parts(output, window).unwrap_or_default();
    parts.retain(|path| PartName::of(path).is_some_and(|name| name.host == prefix));
    parts
}

/// The fields of `HOST-PID-PART.rec`.
struct PartName<'a> {
    host: &'a str,
    pid: &'a str,
    part: u64,
}

impl<'a> PartName<'a> {
    fn of(path: &'a Path) -> Option<Self> {
        let (writer, part) = path.file_stem()?.to_str()?.rsplit_once('-')?;
        let (host, pid) = writer.rsplit_once('-')?;
        Some(Self { host, pid, part: part.parse().ok()? })
    }
}

/// Whether a window has files, and each was written to its end. With `host`, only its files count.
pub fn is_whole(output: &Path, window: WindowNumber, host: Option<&str>) -> bool {
    let parts = match host {
        Some(host) => parts_of_host(output, window, host),
        None => parts(output, window).unwrap_or_default(),
    };
    let is_continued = |path: &Path| {
        PartName::of(path).is_some_and(|PartName { host, pid, part }| {
            path.with_file_name(format!("{host}-{pid}-{}.{PART_EXTENSION}", part.saturating_add(1))).exists()
        })
    };
    !parts.is_empty()
        && parts.iter().all(|path| match ending(path) {
            Some(Ending::Stopped | Ending::JobEnded) => true,
            Some(Ending::Suspended) => is_continued(path),
            _ => false,
        })
}

/// `None` unless the file's last frame is an orderly end.
fn ending(path: &Path) -> Option<Ending> {
    let file = private::options().write(false).open(path).ok()?;
    let length = file.metadata().ok()?.len();
    [Ending::Stopped, Ending::JobEnded, Ending::Suspended].into_iter().find(|ending| {
        let mut frame = Vec::new();
        Frame::End(*ending).append_to(&mut frame);
        let mut tail = vec![0; frame.len()];
        file.read_exact_at(&mut tail, length.saturating_sub(frame.len() as u64)).is_ok() && tail == frame
    })
}

/// Removes a window that is no longer to be kept. With `host`, other hosts' files stay, and the
/// directory goes with the last of those.
pub fn remove(output: &Path, window: WindowNumber, host: Option<&str>) {
    if let Some(host) = host {
        for path in parts_of_host(output, window, host) {
            let _ = fs::remove_file(path);
        }
        if has_parts(output, window) {
            return;
        }
    }
    let _ = fs::remove_dir_all(window_path(output, window));
}

/// Removes the directory of a window that has no files. Its number stays used.
pub fn release(output: &Path, window: WindowNumber) {
    super::numbering::cancel(output, window);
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
