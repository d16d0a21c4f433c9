//! The file of the command word, which any program may write, truncate, unlink or create again.
//!
//! It is read with `pread` and never mapped, because a load from a truncated mapping would raise
//! SIGBUS in the job.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::Duration;

use super::files::{WORD_SEGMENT_BYTES, create_word_atomically, open_segment};
use crate::control::error::Result;
use crate::control::protocol::medium::CommandWord;
use crate::private;

pub struct WordFile {
    path: PathBuf,
    /// The file that had the name when it was last opened.
    file: Option<File>,
}

impl WordFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: None }
    }

    /// Reads the word as `Medium::read_word` describes.
    pub fn read(&mut self, known: CommandWord) -> Result<CommandWord> {
        if let Some(file) = &self.file {
            // The link count is read before the value, so that a store just before an unlink is not missed.
            let metadata = file.metadata()?;
            let word = CommandWord { value: read_value(file)?, inode: metadata.ino() };
            let has_unread_command =
                word.inode == known.inode && word.value != 0 && word.value != known.value;
            if private::check(&metadata).is_ok() && (metadata.nlink() > 0 || has_unread_command) {
                return Ok(word);
            }
        }
        let (file, inode) = self.reopen()?;
        Ok(CommandWord { value: read_value(file)?, inode })
    }

    pub fn write(&mut self, value: u32) -> Result<CommandWord> {
        let is_usable = |metadata: &Metadata| {
            metadata.nlink() > 0 && metadata.len() >= WORD_SEGMENT_BYTES && private::check(metadata).is_ok()
        };
        let metadata = self.file.as_ref().and_then(|file| file.metadata().ok());
        let (file, inode) = match (&self.file, metadata) {
            (Some(file), Some(metadata)) if is_usable(&metadata) => (file, metadata.ino()),
            _ => self.reopen()?,
        };
        file.write_all_at(&value.to_ne_bytes(), 0)?;
        Ok(CommandWord { value, inode })
    }

    /// Opens the file that has the name now, or creates it. Returns the file and its inode.
    fn reopen(&mut self) -> Result<(&File, u64)> {
        self.file = None;
        if self.path.symlink_metadata().is_err() {
            // An agent of AMD's may watch the same name, and needs the file to appear with its size.
            // If this fails, opening the file reports why.
            let _ = create_word_atomically(&self.path, 0);
        }
        let file = open_segment(&self.path, true)?;
        let metadata = file.metadata()?;
        if metadata.len() < WORD_SEGMENT_BYTES {
            // The space is allocated now, so that a command cannot fail later for lack of it.
            nix::fcntl::posix_fallocate(&file, 0, WORD_SEGMENT_BYTES as libc::off_t)?;
        }
        Ok((self.file.insert(file), metadata.ino()))
    }

    /// Returns how long ago the file was written. Reading a short file extends it, which counts as a write.
    pub fn age(&self) -> Option<Duration> {
        self.path.symlink_metadata().ok()?.modified().ok()?.elapsed().ok()
    }

    /// Removes a file of this user's that others may write, as a writer under umask 002 creates it.
    /// Changing its mode would not be enough, because others may have it open already.
    pub fn remove_if_shared(&mut self) -> bool {
        self.path.symlink_metadata().is_ok_and(|metadata| private::is_own_shared_file(&metadata))
            && std::fs::remove_file(&self.path).is_ok()
    }

    pub fn unlink(&self) {
        if self.path.symlink_metadata().is_ok_and(|metadata| private::check(&metadata).is_ok()) {
            // A writer may have unlinked it first.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

fn read_value(file: &File) -> Result<u32> {
    let mut bytes = [0; 4];
    file.read_at(&mut bytes, 0)?;
    Ok(decode(bytes))
}

/// Accepts a binary number or its digits, because `echo 4 > SEGMENT` writes text.
fn decode(bytes: [u8; 4]) -> u32 {
    let is_padding = |c: char| c == '\0' || c.is_ascii_whitespace();
    let from_text = str::from_utf8(&bytes).ok().and_then(|text| text.trim_matches(is_padding).parse().ok());
    from_text.unwrap_or(u32::from_ne_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::protocol::medium::{START, STOP};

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
        assert_eq!(last, CommandWord { value: START, ..known });
        assert_eq!(file.read(last).unwrap().value, 0);
        assert!(path.exists());
    }
}
