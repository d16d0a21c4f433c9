//! Opens and creates files and directories that nobody but this user can have tampered with.

use std::fs::{DirBuilder, File, Metadata, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::unistd::geteuid;

const OPEN_FLAGS: libc::c_int = libc::O_NOFOLLOW | libc::O_NONBLOCK;
const WRITABLE_BY_OTHERS: u32 = 0o022;

/// Returns options for reading and writing that follow no link, wait for no FIFO and create with mode 0600.
pub fn options() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600).custom_flags(OPEN_FLAGS);
    options
}

/// Creates `path` and its missing parents, for this user alone.
pub fn create_directories(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Fails if the file is a symbolic link, or if another user owns it or may write it.
pub fn check(metadata: &Metadata) -> io::Result<()> {
    let refusal = if metadata.uid() != geteuid().as_raw() {
        format!("another user (uid {}) owns it", metadata.uid())
    } else if metadata.is_symlink() {
        "it is a symbolic link".into()
    } else if metadata.mode() & WRITABLE_BY_OTHERS != 0 {
        format!("other users may write it (mode {:o})", metadata.mode() & 0o777)
    } else {
        return Ok(());
    };
    Err(io::Error::new(io::ErrorKind::PermissionDenied, refusal))
}

/// Whether it is a regular file of this user's that others may write.
pub fn is_own_shared_file(metadata: &Metadata) -> bool {
    metadata.is_file() && metadata.uid() == geteuid().as_raw() && metadata.mode() & WRITABLE_BY_OTHERS != 0
}

/// Opens a regular file that passes [`check`].
pub fn open(path: &Path, create: bool) -> io::Result<File> {
    // An idle agent reads its segments ten times a second, and need not update their times.
    let opened =
        options().custom_flags(OPEN_FLAGS | libc::O_NOATIME).create(create).truncate(false).open(path);
    let file = opened.map_err(|error| {
        // "Another user owns it" says more than "permission denied" or "too many links".
        path.symlink_metadata().ok().and_then(|found| check(&found).err()).unwrap_or(error)
    })?;
    let metadata = file.metadata()?;
    check(&metadata)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(file)
}
