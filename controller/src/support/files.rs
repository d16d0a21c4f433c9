//! Writes files that another process may be reading, and reads files that may hold anything.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, BufReader, Read, Seek, Take, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use perftap_common::recording::codec::{self, Flaw, Frames};

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

/// In one step, so that a reader has the old contents or the new.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(contents)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    Ok(file.persist(path).map(drop)?)
}

/// Opens a regular file for as many bytes as it has now. Anything else may block, or never end.
pub fn open_regular(path: &Path) -> io::Result<Take<File>> {
    let length = |found: Metadata| {
        found.is_file().then_some(found.len()).ok_or_else(|| io::Error::other("it is not a regular file"))
    };
    // It is looked at first, since opening a device or a FIFO can have effects.
    length(path.metadata()?)?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let length = length(file.metadata()?)?;
    Ok(file.take(length))
}

pub fn read_beginning(path: &Path, most_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_regular(path)?.take(most_bytes).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A file in the recording's container format.
pub struct Framed {
    pub bytes: Vec<u8>,
    /// The flaw at which `bytes` were cut off, if they were.
    pub cut_at: Option<Flaw>,
    pub file_length: u64,
}

/// Reads a long file only up to its first flaw, so that a sparse or foreign one takes no memory.
pub fn read_framed(path: &Path) -> io::Result<Framed> {
    const UNCHECKED_BYTES: u64 = 4 << 20;
    let mut file = open_regular(path)?;
    let file_length = file.limit();
    let mut bytes = Vec::with_capacity(file_length.min(UNCHECKED_BYTES) as usize);
    file.by_ref().take(UNCHECKED_BYTES).read_to_end(&mut bytes)?;
    let mut cut_at = None;
    if file_length > UNCHECKED_BYTES && Frames::of(&bytes).is_ok() {
        let mut file = file.into_inner();
        file.rewind()?;
        cut_at = codec::first_flaw(BufReader::with_capacity(256 << 10, &file), file_length)?;
        let sound_length = match cut_at {
            Some(Flaw::Torn { offset } | Flaw::Damaged { offset }) => offset,
            None => file_length as usize,
        };
        file.rewind()?;
        bytes.clear();
        bytes.try_reserve_exact(sound_length)?;
        file.take(sound_length as u64).read_to_end(&mut bytes)?;
    }
    Ok(Framed { bytes, cut_at, file_length })
}
