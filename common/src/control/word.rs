//! The command word: the segment that anything may write, laid out as AMDSYS has it.
//!
//! It is read with `pread` and never mapped. Writers truncate it, and a load from a truncated
//! mapping would be a SIGBUS in the job.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::{AT_FDCWD, AtFlags};

use super::shm::open_segment;
use super::{Result, Word};
use crate::name::SHM_DIRECTORY;
use crate::private;

pub const START: u32 = 4;
pub const STOP: u32 = 5;
pub const EXIT: u32 = 6;

const SEGMENT_BYTES: u64 = 1024;

pub struct WordFile {
    path: PathBuf,
    open: Option<File>,
}

impl WordFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, open: None }
    }

    pub fn read(&mut self, known: Word) -> Result<Word> {
        if let Some(file) = &self.open {
            // Looked at before the read, so that a store just before the unlink is not missed.
            let metadata = file.metadata()?;
            let word = Word { value: read_value(file)?, file: metadata.ino() };
            let holds_a_last_command =
                word.file == known.file && word.value != 0 && word.value != known.value;
            if private::check(&metadata).is_ok() && (metadata.nlink() > 0 || holds_a_last_command) {
                return Ok(word);
            }
        }
        let (file, inode) = self.reopen()?;
        Ok(Word { value: read_value(file)?, file: inode })
    }

    pub fn write(&mut self, value: u32) -> Result<Word> {
        let is_sound = |found: &Metadata| {
            found.nlink() > 0 && found.len() >= SEGMENT_BYTES && private::check(found).is_ok()
        };
        let (file, inode) = match self
            .open
            .as_ref()
            .and_then(|file| file.metadata().ok())
            .filter(is_sound)
            .zip(self.open.as_ref())
        {
            Some((found, file)) => (file, found.ino()),
            None => self.reopen()?,
        };
        file.write_all_at(&value.to_ne_bytes(), 0)?;
        Ok(Word { value, file: inode })
    }

    /// Opens the file that has the name now, and creates it if there is none.
    fn reopen(&mut self) -> Result<(&File, u64)> {
        self.open = None;
        if self.path.symlink_metadata().is_err() {
            // Whole, in case an agent of AMD's watches the same name. Opening it reports any failure.
            let _ = publish_whole(&self.path, 0);
        }
        let file = open_segment(&self.path, true)?;
        let metadata = file.metadata()?;
        if metadata.len() < SEGMENT_BYTES {
            // Allocated now, so that a command cannot fail later for want of space.
            nix::fcntl::posix_fallocate(&file, 0, SEGMENT_BYTES as libc::off_t)?;
        }
        Ok((self.open.insert(file), metadata.ino()))
    }

    /// How long ago the segment was last written. Reading a short one extends it, which counts as a write.
    pub fn age(&self) -> Option<Duration> {
        self.path.symlink_metadata().ok()?.modified().ok()?.elapsed().ok()
    }

    /// A writer under umask 002 creates such a file. Changing its mode would not do, since others
    /// may have it open.
    pub fn remove_if_shared(&mut self) -> bool {
        self.path.symlink_metadata().is_ok_and(|found| private::is_own_shared_file(&found))
            && std::fs::remove_file(&self.path).is_ok()
    }

    pub fn unlink(&self) {
        if self.path.symlink_metadata().is_ok_and(|found| private::check(&found).is_ok()) {
            // A writer may have unlinked it first.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// Creates a segment that has its size and its value from the moment that it has its name.
pub(super) fn publish_whole(path: &Path, value: u32) -> io::Result<()> {
    let draft = private::options().custom_flags(libc::O_TMPFILE).open(SHM_DIRECTORY)?;
    let mut contents = [0; SEGMENT_BYTES as usize];
    contents[..4].copy_from_slice(&value.to_ne_bytes());
    draft.write_all_at(&contents, 0)?;
    let unnamed = format!("/proc/thread-self/fd/{}", draft.as_raw_fd());
    Ok(nix::unistd::linkat(AT_FDCWD, unnamed.as_str(), AT_FDCWD, path, AtFlags::AT_SYMLINK_FOLLOW)?)
}

fn read_value(file: &File) -> Result<u32> {
    let mut bytes = [0; 4];
    file.read_at(&mut bytes, 0)?;
    Ok(decode(bytes))
}

/// `echo 4 > SEGMENT` writes a digit where the protocol has a number; it means the same.
fn decode(bytes: [u8; 4]) -> u32 {
    let is_filler = |c: char| c == '\0' || c.is_ascii_whitespace();
    let typed = str::from_utf8(&bytes).ok().and_then(|text| text.trim_matches(is_filler).parse().ok());
    typed.unwrap_or(u32::from_ne_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_a_number_or_its_digit() {
        assert_eq!([4_u32.to_ne_bytes(), *b"4\n\0\0", *b"5\r\n\0", *b"6\0\0\0"].map(decode), [4, 4, 5, 6]);
        assert_eq!(decode(10_u32.to_ne_bytes()), 10);
    }

    #[test]
    fn a_command_stored_just_before_an_unlink_is_read_once() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("word");
        let mut file = WordFile::new(path.clone());
        let known = file.write(STOP).unwrap();
        std::fs::write(&path, START.to_ne_bytes()).unwrap();
        std::fs::remove_file(&path).unwrap();
        let last = file.read(known).unwrap();
        assert_eq!(last, Word { value: START, ..known });
        assert_eq!(file.read(last).unwrap().value, 0);
        assert!(path.exists());
    }
}
