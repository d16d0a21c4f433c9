//! Writes the copy of one module, a chunk at a time.
//!
//! The copy gets its name by a rename once it is complete, so no reader sees a partial one. A lock file
//! keeps the other agents that share the directory from doing the same work. The lock only saves work:
//! each agent has a temporary file of its own, so no harm is done if two believe that they hold it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use perftap_common::private;
use perftap_common::process::{self, Pid};
use perftap_common::recording::directory::host_prefix;

use super::extract::{Extract, Piece};
use crate::code::held_file::HeldFile;

pub const LOCK_EXTENSION: &str = "lock";
pub const TEMPORARY_EXTENSION: &str = "tmp";

const CHUNK_BYTES: u64 = 64 << 10;
/// A lock or temporary file that has not been written for this long belongs to an agent that has gone.
const ABANDONMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// A copy is made only if it leaves this much free, and as much again as it takes, so that window files
/// have room.
const RESERVED_BYTES: u64 = 16 << 20;

/// A file that is removed when this is dropped.
struct TemporaryFile {
    path: PathBuf,
    file: File,
}

impl TemporaryFile {
    fn create(path: PathBuf) -> io::Result<Self> {
        Ok(Self { file: private::options().create_new(true).open(&path)?, path })
    }
}

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// A copy that is being written. Dropping it removes its temporary file and its lock.
pub struct CopyWriter {
    /// The path that the copy gets when it is complete.
    pub path: PathBuf,
    source: HeldFile,
    /// The bytes that are still to be copied.
    pieces: Vec<Piece>,
    temporary: TemporaryFile,
    lock: TemporaryFile,
}

/// Returns whether a copy exists. An empty file does not count, since a crash of the machine can leave one.
pub fn exists(copy: &Path) -> bool {
    copy.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() > 0)
}

/// Returns whether a lock or a temporary file belongs to an agent that has gone.
pub fn is_abandoned(path: &Path) -> bool {
    let Ok(written) = path.symlink_metadata().and_then(|found| found.modified()) else { return false };
    // A time in the future comes from another machine's clock.
    written.elapsed().unwrap_or_else(|ahead| ahead.duration()) > ABANDONMENT_TIMEOUT
}

impl CopyWriter {
    /// Returns `None` if another agent is writing the copy, or has just finished it.
    pub fn begin(path: &Path, source: HeldFile, extract: Extract) -> io::Result<Option<Self>> {
        let lock_path = path.with_extension(LOCK_EXTENSION);
        if is_abandoned(&lock_path) {
            let _ = fs::remove_file(&lock_path);
        }
        let lock = match TemporaryFile::create(lock_path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
            lock => lock?,
        };
        if exists(path) {
            return Ok(None);
        }
        let space = nix::sys::statfs::fstatfs(&lock.file)?;
        let free_bytes = space.blocks_available().saturating_mul(space.block_size() as u64);
        // Some file systems report no size at all.
        if space.blocks() > 0 && free_bytes < RESERVED_BYTES + 2 * extract.length {
            return Err(io::Error::other("the disk is nearly full"));
        }
        let writer = format!("{}-{}.{TEMPORARY_EXTENSION}", host_prefix(&process::host()), Pid::current());
        let temporary_path = path.with_extension(writer);
        // An earlier process with the same pid may have been killed while it wrote.
        let _ = fs::remove_file(&temporary_path);
        let temporary = TemporaryFile::create(temporary_path)?;
        temporary.file.write_all_at(&extract.headers, 0)?;
        Ok(Some(Self { path: path.into(), source, pieces: extract.pieces, temporary, lock }))
    }

    /// Copies about `bytes` more, and subtracts what it has copied from `bytes`. Returns whether the copy is
    /// complete and has its name.
    pub fn advance(&mut self, bytes: &mut u64) -> io::Result<bool> {
        // Each write shows the other agents that the lock is still in use.
        self.lock.file.write_all_at(b"\n", 0)?;
        let mut buffer = vec![0; CHUNK_BYTES as usize];
        while let Some(piece) = self.pieces.last_mut() {
            if *bytes == 0 {
                return Ok(false);
            }
            let length = piece.length.min(CHUNK_BYTES);
            let chunk = &mut buffer[..length as usize];
            self.source.file.read_exact_at(chunk, piece.from)?;
            self.temporary.file.write_all_at(chunk, piece.to)?;
            *bytes = bytes.saturating_sub(length);
            *piece =
                Piece { from: piece.from + length, to: piece.to + length, length: piece.length - length };
            if piece.length == 0 {
                self.pieces.pop();
            }
        }
        if !self.source.is_intact() {
            return Err(io::Error::other("its file changed while it was read"));
        }
        fs::rename(&self.temporary.path, &self.path)?;
        Ok(true)
    }
}
