//! Reads and changes the label of a window.
//!
//! A window's first label is in each of its window files. Those are never changed, so a label that the
//! window is given later goes in a label file beside them, and overrides theirs.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use perftap_common::control::validate_label;
use perftap_common::recording::{WindowNumber, directory};

use super::heading;
use crate::support::files;

/// No label is this long, so a longer label file is refused without being read whole.
const MAX_LABEL_FILE_BYTES: u64 = 4096;

/// Returns the path of a window's label file, which need not exist.
pub fn label_path(window_directory: &Path) -> PathBuf {
    window_directory.join("label")
}

/// Gives a window a new label.
pub fn write_label(window_directory: &Path, label: &str) -> Result<()> {
    files::replace(&label_path(window_directory), label.as_bytes(), files::PRIVATE)
        .with_context(|| format!("cannot write in {}", window_directory.display()))
}

/// Returns the label in a window's label file, or `None` if it has no such file.
pub fn read_label_file(window_directory: &Path) -> io::Result<Option<String>> {
    let path = label_path(window_directory);
    let text = match files::open_regular(&path) {
        Err(error) if files::is_removed(&path, &error) => return Ok(None),
        file => io::read_to_string(file?.take(MAX_LABEL_FILE_BYTES))?,
    };
    validate_label(&text).map(Some).map_err(|_| io::Error::other("it holds no label"))
}

/// Returns the label that a window has now, without reading its samples.
pub fn current_label(recording: &Path, number: WindowNumber) -> Option<String> {
    if let Ok(Some(label)) = read_label_file(&directory::window_path(recording, number)) {
        return Some(label);
    }
    heading::read_any(recording, number, heading::read_begin)?.label
}
