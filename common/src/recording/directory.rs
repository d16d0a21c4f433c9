//! Finds, creates and removes window files, whose paths are `DIR/window-0001/HOST-PID-SEQUENCE.rec`.
//!
//! `DIR` is called `output` here. The sequence number counts from 1, and grows with each `exec`.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::WindowNumber;
use super::frame::{Ending, Frame};
use crate::private;
use crate::process::Pid;
use crate::sort;

pub(super) const WINDOW_PREFIX: &str = "window-";
const WINDOW_FILE_EXTENSION: &str = "rec";

/// Returns the path of a window's directory.
pub fn window_path(output: &Path, window: WindowNumber) -> PathBuf {
    output.join(format!("{WINDOW_PREFIX}{window:04}"))
}

/// Returns the windows in `output`, in order.
pub fn windows(output: &Path) -> io::Result<Vec<WindowNumber>> {
    let number = |entry: fs::DirEntry| {
        let window = WindowNumber(entry.file_name().to_str()?.strip_prefix(WINDOW_PREFIX)?.parse().ok()?);
        (entry.path() == window_path(output, window)).then_some(window)
    };
    let mut windows: Vec<_> = fs::read_dir(output)?.flatten().filter_map(number).collect();
    sort::ascending(&mut windows);
    Ok(windows)
}

/// Returns the files of one window, in order.
pub fn window_files(output: &Path, window: WindowNumber) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(window_path(output, window))?.flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|found| found == WINDOW_FILE_EXTENSION)).collect();
    sort::ascending(&mut files);
    Ok(files)
}

pub fn has_window_files(output: &Path, window: WindowNumber) -> bool {
    window_files(output, window).is_ok_and(|files| !files.is_empty())
}

/// Returns the files of one window that the agents of `host` have written.
pub(super) fn files_of_host(output: &Path, window: WindowNumber, host: &str) -> Vec<PathBuf> {
    let mut files = window_files(output, window).unwrap_or_default();
    files.retain(|path| is_of_host(path, host));
    files
}

/// Whether an agent of `host` has written the window file.
pub fn is_of_host(path: &Path, host: &str) -> bool {
    FileName::of(path).is_some_and(|name| name.host == host_prefix(host))
}

/// The fields of `HOST-PID-SEQUENCE.rec`.
struct FileName<'a> {
    host: &'a str,
    pid: &'a str,
    sequence: u64,
}

impl<'a> FileName<'a> {
    fn of(path: &'a Path) -> Option<Self> {
        let (writer, sequence) = path.file_stem()?.to_str()?.rsplit_once('-')?;
        let (host, pid) = writer.rsplit_once('-')?;
        Some(Self { host, pid, sequence: sequence.parse().ok()? })
    }
}

/// Returns whether a window has files, and each was written to its end. With `host`, only that host's
/// files count.
pub fn is_whole(output: &Path, window: WindowNumber, host: Option<&str>) -> bool {
    let files = match host {
        Some(host) => files_of_host(output, window, host),
        None => window_files(output, window).unwrap_or_default(),
    };
    let is_continued = |path: &Path| {
        FileName::of(path).is_some_and(|FileName { host, pid, sequence }| {
            path.with_file_name(format!(
                "{host}-{pid}-{}.{WINDOW_FILE_EXTENSION}",
                sequence.saturating_add(1)
            ))
            .exists()
        })
    };
    !files.is_empty()
        && files.iter().all(|path| match ending(path) {
            Some(Ending::Stopped | Ending::JobEnded) => true,
            Some(Ending::Suspended) => is_continued(path),
            _ => false,
        })
}

/// Returns how a file ends, or `None` unless its last frame is an orderly end.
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
/// directory is removed only when the last of those is.
pub fn remove(output: &Path, window: WindowNumber, host: Option<&str>) {
    if let Some(host) = host {
        for path in files_of_host(output, window, host) {
            let _ = fs::remove_file(path);
        }
        if has_window_files(output, window) {
            return;
        }
    }
    let _ = fs::remove_dir_all(window_path(output, window));
}

/// Returns the text that the names of a host's files begin with.
pub fn host_prefix(host: &str) -> String {
    host.replace('/', "_")
}

/// Creates a window file, beside any that the same process wrote before an `exec`.
pub fn create_window_file(
    output: &Path,
    window: WindowNumber,
    host: &str,
    pid: Pid,
) -> io::Result<(PathBuf, File)> {
    let directory = window_path(output, window);
    if !directory.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        private::create_directories(&directory)?;
        // A link in the directory's place would lead the agent out of its session's directory.
        if !directory.symlink_metadata()?.is_dir() {
            return Err(io::Error::other(format!("{} is a symbolic link", directory.display())));
        }
    }
    let host = host_prefix(host);
    let mut sequence = 0_u64;
    loop {
        sequence += 1;
        let path = directory.join(format!("{host}-{pid}-{sequence}.{WINDOW_FILE_EXTENSION}"));
        match private::options().create_new(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            outcome => return outcome.map(|file| (path, file)),
        }
    }
}

/// Returns a message that says why `output` cannot be written, and what to do about it.
pub fn explain_write_error(output: &Path, error: &io::Error) -> String {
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
    fn a_host_has_no_files_of_one_whose_name_is_longer() {
        let files = ["n1-41-1.rec", "n1-ib-41-1.rec"].map(Path::new);
        assert_eq!(files.map(|file| is_of_host(file, "n1")), [true, false]);
        assert_eq!(files.map(|file| is_of_host(file, "n1-ib")), [false, true]);
    }
}
