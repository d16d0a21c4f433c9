//! Reads the first frames of a window file, which say when its window began and what it was called.

use std::path::Path;

use perftap_common::recording::frame::Begin;
use perftap_common::recording::window_file::WindowFile;
use perftap_common::recording::{WindowNumber, directory};

use crate::support::files;

/// The first of these lengths holds the first frames of most files, and the second those of any file.
const HEADING_BYTES: [u64; 2] = [2 << 10, 64 << 10];

/// Returns a file as far as its first frames go, or `None` if it cannot be read.
pub fn read(path: &Path) -> Option<WindowFile> {
    let mut heading = None;
    for length in HEADING_BYTES {
        let bytes = files::read_beginning(path, length).ok()?;
        heading = WindowFile::read(&bytes).ok();
        // The threads are listed after the frames that are wanted.
        let has_threads = heading.as_ref().is_some_and(|file| !file.profile.threads.is_empty());
        if has_threads || (bytes.len() as u64) < length {
            break;
        }
    }
    heading
}

/// Returns only the first frame of a file, which is quicker.
pub fn read_begin(path: &Path) -> Option<Begin> {
    HEADING_BYTES
        .iter()
        .find_map(|length| WindowFile::read_begin(&files::read_beginning(path, *length).ok()?).ok())
}

/// Returns what `read` makes of one of a window's files. A window may have thousands, which all begin alike.
pub fn read_any<T>(recording: &Path, number: WindowNumber, read: fn(&Path) -> Option<T>) -> Option<T> {
    directory::window_files(recording, number).ok()?.iter().find_map(|path| read(path))
}

/// Returns the start of a file as it was read, on the controller's clock.
pub fn corrected_start_unix_ns(file: &WindowFile) -> u64 {
    let ahead_ns = file.clock.map_or(0, |clock| clock.ahead_ns);
    file.begin.start_unix_ns.saturating_add_signed(ahead_ns.saturating_neg())
}
