//! Appends recording frames to a window file. The file survives a disk that is full for a while, and
//! being removed while the window is open.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use perftap_common::process::Pid;
use perftap_common::recording::frame::{Frame, Module};
use perftap_common::recording::{WindowNumber, codec, copies, directory, numbering};

/// The most that waits in memory for a full disk to get room. It is about twenty minutes of one busy thread.
const MAX_UNWRITTEN_BYTES: usize = 8 << 20;
/// Only this many modules of one file get a copy.
const MAX_MODULES: usize = 4096;

pub struct WindowFileWriter {
    /// The recording's directory.
    pub(super) directory: PathBuf,
    pub(super) window: WindowNumber,
    host: String,
    pid: Pid,
    path: PathBuf,
    file: File,
    written_bytes: u64,
    unwritten: Vec<u8>,
    /// The error that made `unwritten` overflow. Later frames would refer to dropped ones, so all are
    /// dropped.
    overflow: Option<io::Error>,
    /// The modules that the file refers to.
    modules: Vec<Module>,
    /// How many of `modules` have been queued for copying.
    queued_modules: usize,
}

impl WindowFileWriter {
    pub fn create(directory: &Path, window: WindowNumber, host: &str, pid: Pid) -> io::Result<Self> {
        let (path, file) = directory::create_window_file(directory, window, host, pid)?;
        let (directory, host) = (directory.into(), host.into());
        Ok(Self {
            directory,
            window,
            host,
            pid,
            path,
            file,
            written_bytes: 0,
            unwritten: codec::header(),
            overflow: None,
            modules: Vec::new(),
            queued_modules: 0,
        })
    }

    /// Appends frames. After an error, what was not written is tried again with the next call.
    pub fn append(&mut self, frames: &[Frame]) -> io::Result<()> {
        if self.overflow.is_none() {
            for frame in frames {
                frame.append_to(&mut self.unwritten);
                let tables = match frame {
                    Frame::Profile(profile) => profile,
                    Frame::Dump(dump) => &dump.tables,
                    _ => continue,
                };
                let room = MAX_MODULES - self.modules.len();
                self.modules.extend(tables.modules.iter().take(room).cloned());
            }
        }
        if let Err(error) = self.file.write_all_at(&self.unwritten, self.written_bytes) {
            if self.unwritten.len() > MAX_UNWRITTEN_BYTES {
                self.overflow = Some(clone_error(&error));
            }
            return Err(error);
        }
        self.written_bytes += self.unwritten.len() as u64;
        self.unwritten.clear();
        self.overflow.as_ref().map_or(Ok(()), |error| Err(clone_error(error)))
    }

    /// Creates the file again from its open descriptor, if it has been removed.
    pub fn restore(&mut self) -> io::Result<()> {
        if self.file.metadata()?.nlink() == 0 {
            let (path, mut file) =
                directory::create_window_file(&self.directory, self.window, &self.host, self.pid)?;
            self.file.rewind()?;
            io::copy(&mut self.file, &mut file)?;
            (self.path, self.file) = (path, file);
            // The list of copies, and the copies themselves, may have been removed with it.
            self.queued_modules = 0;
        }
        Ok(())
    }

    /// Removes the file, and the window's directory if no other agent's file is in it.
    pub fn discard(&self) {
        let _ = fs::remove_file(&self.path);
        let _ = fs::remove_file(self.list_path());
        numbering::cancel(&self.directory, self.window);
    }

    /// Returns the modules that have not been queued for copying yet.
    pub(super) fn new_modules(&self) -> &[Module] {
        &self.modules[self.queued_modules..]
    }

    pub(super) fn mark_modules_queued(&mut self) {
        self.queued_modules = self.modules.len();
    }

    /// Returns the path of this host's list of the copies that the window uses.
    pub(super) fn list_path(&self) -> PathBuf {
        copies::list_path(&directory::window_path(&self.directory, self.window), &self.host)
    }
}

fn clone_error(error: &io::Error) -> io::Error {
    error.raw_os_error().map_or_else(|| error.kind().into(), io::Error::from_raw_os_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_whole_however_often_it_is_removed() {
        let scratch = tempfile::tempdir().unwrap();
        let mut writer = WindowFileWriter::create(scratch.path(), WindowNumber(1), "host", Pid(1)).unwrap();
        let (frame, mut expected) = (Frame::Caveat("more".into()), codec::header());
        for _ in 0..3 {
            frame.append_to(&mut expected);
            writer.append(std::slice::from_ref(&frame)).unwrap();
            fs::remove_dir_all(scratch.path()).unwrap();
            writer.restore().unwrap();
            assert_eq!(fs::read(&writer.path).unwrap(), expected);
        }
    }
}
