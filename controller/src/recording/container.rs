//! Reads files in the recording's container format, which is a header and then checksummed recording
//! frames. Window files and names files both have that format.

use std::io::{self, BufReader, Read, Seek};
use std::path::Path;

use perftap_common::recording::codec::{self, Flaw, Frames};

use crate::support::files;

/// A file up to this length is read into memory without a check of its recording frames first.
const MAX_UNCHECKED_BYTES: u64 = 4 << 20;

/// The contents of a file in the container format.
pub struct ContainerFile {
    pub bytes: Vec<u8>,
    /// The flaw at which `bytes` were cut off, if they were.
    pub cut_at: Option<Flaw>,
    /// The length that the file had when it was opened.
    pub file_length: u64,
}

/// Reads a file. A long one is read only up to its first flaw, so that a sparse or foreign file takes no memory.
pub fn read(path: &Path) -> io::Result<ContainerFile> {
    let mut file = files::open_regular(path)?;
    let file_length = file.limit();
    let mut bytes = Vec::with_capacity(file_length.min(MAX_UNCHECKED_BYTES) as usize);
    file.by_ref().take(MAX_UNCHECKED_BYTES).read_to_end(&mut bytes)?;
    let mut cut_at = None;
    if file_length > MAX_UNCHECKED_BYTES && Frames::of(&bytes).is_ok() {
        let mut file = file.into_inner();
        file.rewind()?;
        cut_at = codec::first_flaw(BufReader::with_capacity(256 << 10, &file), file_length)?;
        let valid_length = match cut_at {
            Some(Flaw::Torn { offset } | Flaw::Damaged { offset }) => offset,
            None => file_length as usize,
        };
        file.rewind()?;
        bytes.clear();
        bytes.try_reserve_exact(valid_length)?;
        file.take(valid_length as u64).read_to_end(&mut bytes)?;
    }
    Ok(ContainerFile { bytes, cut_at, file_length })
}

/// Returns the warning for a file or directory of a recording that cannot be read, with its remedy.
pub fn describe_unreadable(path: &Path, error: &io::Error) -> String {
    let remedy = match error.kind() {
        io::ErrorKind::PermissionDenied => "a recording is private to the user who made it",
        _ => "restore it from a copy, or remove it",
    };
    format!("{} cannot be read: {error}; {remedy}", path.display())
}
