//! Finds, opens and creates segments, which are files in `/dev/shm`.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use nix::fcntl::{AT_FDCWD, AtFlags};

use crate::control::error::{Error, Result};
use crate::name::{SHM_DIRECTORY, Segment};
use crate::private;
use crate::sort;

/// The size of the command word's segment, as AMDSYS has it.
pub(super) const WORD_SEGMENT_BYTES: u64 = 1024;

/// Returns the segments that have a board, of any user and in any state.
pub fn list_segments() -> Vec<Segment> {
    let entries = std::fs::read_dir(SHM_DIRECTORY).into_iter().flatten().flatten();
    let mut segments: Vec<Segment> =
        entries.filter_map(|entry| Segment::from_board_name(entry.file_name().to_str()?)).collect();
    sort::ascending(&mut segments);
    segments
}

/// Returns whether the segment has a board, of any user and in any state.
pub fn has_board(segment: &Segment) -> bool {
    segment.board_path().exists()
}

/// Returns whether the segment has a board for a process whose root directory is `root`.
pub fn has_board_below(root: &Path, segment: &Segment) -> bool {
    root.join(SHM_DIRECTORY.trim_start_matches('/')).join(segment.board_name()).exists()
}

/// Opens a segment, and refuses one that is not a private file of this user.
pub(super) fn open_segment(path: &Path, create: bool) -> Result<File> {
    private::open(path, create).map_err(|why| match why.kind() {
        io::ErrorKind::NotFound if !create => Error::Gone,
        _ if why.raw_os_error().is_none() => Error::Refused { path: path.into(), why },
        _ => why.into(),
    })
}

/// Creates a command word that has its size and its value from the moment that it has its name.
pub(super) fn create_word_atomically(path: &Path, value: u32) -> io::Result<()> {
    let draft = private::options().custom_flags(libc::O_TMPFILE).open(SHM_DIRECTORY)?;
    let mut contents = [0; WORD_SEGMENT_BYTES as usize];
    contents[..4].copy_from_slice(&value.to_ne_bytes());
    draft.write_all_at(&contents, 0)?;
    let draft_path = format!("/proc/thread-self/fd/{}", draft.as_raw_fd());
    Ok(nix::unistd::linkat(AT_FDCWD, draft_path.as_str(), AT_FDCWD, path, AtFlags::AT_SYMLINK_FOLLOW)?)
}
