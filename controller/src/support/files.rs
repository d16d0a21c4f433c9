//! Writes files that another process may be reading, and opens paths that may lead to anything.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, Read, Take, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// The mode of a file that only its owner can read.
pub const PRIVATE: u32 = 0o600;
/// The mode of a file that everyone can read, and only its owner can write.
pub const PUBLIC: u32 = 0o644;

/// Replaces a file by a rename, so that a reader sees either the old contents or the new. The umask does not apply.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    replace_with(path, PRIVATE, |file| {
        file.write_all(contents)?;
        file.set_permissions(Permissions::from_mode(mode))
    })
}

/// Does the same with what `write` writes. The umask applies to this mode.
pub fn replace_with(
    path: &Path,
    mode: u32,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(mode)).tempfile_in(directory)?;
    write(file.as_file_mut())?;
    file.persist(path)?;
    Ok(())
}

/// Opens a file for writing, and empties it. If it is new, only its owner can read it.
pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(PRIVATE).open(path)
}

/// Opens a regular file for as many bytes as it has now. Any other kind of file is refused, since reading
/// it may block or never end.
pub fn open_regular(path: &Path) -> io::Result<Take<File>> {
    // The path is checked before it is opened too, since opening a device or a FIFO can have effects.
    regular_length(&path.metadata()?)?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let length = regular_length(&file.metadata()?)?;
    Ok(file.take(length))
}

fn regular_length(metadata: &Metadata) -> io::Result<u64> {
    if metadata.is_file() { Ok(metadata.len()) } else { Err(io::Error::other("it is not a regular file")) }
}

/// Returns up to `max_bytes` from the beginning of a regular file.
pub fn read_beginning(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_regular(path)?.take(max_bytes).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Returns whether `error` means that nothing is at `path`. A dangling symbolic link is "not found" too,
/// but it is still there.
pub fn is_removed(path: &Path, error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound && !path.is_symlink()
}
