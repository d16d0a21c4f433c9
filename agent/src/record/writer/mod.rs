//! An agent's file of one window, kept as whole as the disk allows, and the copies of the modules
//! that it refers to.

mod copier;
mod extract;
mod libraries;
mod lists;
mod writing;

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use perftap_common::process::Pid;
use perftap_common::recording::frame::{Frame, Module};
use perftap_common::recording::{WindowNumber, codec, copies, directory};

pub use copier::Copier;

/// How much waits in memory for a full disk to get room: some twenty minutes of one busy thread.
const MOST_UNWRITTEN_BYTES: usize = 8 << 20;
/// Later modules of a file get no copy.
const MOST_MODULES: usize = 4096;

pub struct Output {
    directory: PathBuf,
    window: WindowNumber,
    host: String,
    pid: Pid,
    path: PathBuf,
    file: File,
    written: u64,
    unwritten: Vec<u8>,
    /// Set once frames have been dropped. Later ones would refer to them, so they are dropped too.
    overflow: Option<io::Error>,
    /// The modules that the file names, and how many of them the [`Copier`] has been told of.
    modules: Vec<Module>,
    modules_told: usize,
}

impl Output {
    pub fn create(directory: &Path, window: WindowNumber, host: &str, pid: Pid) -> io::Result<Self> {
        let (path, file) = directory::create_part(directory, window, host, pid)?;
        let (directory, host) = (directory.into(), host.into());
        Ok(Self {
            directory,
            window,
            host,
            pid,
            path,
            file,
            written: 0,
            unwritten: codec::header(),
            overflow: None,
            modules: Vec::new(),
            modules_told: 0,
        })
    }

    /// After an error, what was not written is tried again with the next frames.
    pub fn append(&mut self, frames: &[Frame]) -> io::Result<()> {
        if self.overflow.is_none() {
            for frame in frames {
                frame.append_to(&mut self.unwritten);
                if let Frame::Profile(profile) = frame {
                    let room = MOST_MODULES - self.modules.len();
                    self.modules.extend(profile.modules.iter().take(room).cloned());
                }
            }
        }
        if let Err(error) = self.file.write_all_at(&self.unwritten, self.written) {
            if self.unwritten.len() > MOST_UNWRITTEN_BYTES {
                self.overflow = Some(copy_of(&error));
            }
            return Err(error);
        }
        self.written += self.unwritten.len() as u64;
        self.unwritten.clear();
        self.overflow.as_ref().map_or(Ok(()), |error| Err(copy_of(error)))
    }

    /// If the file was removed while we wrote it, makes it again from our open descriptor.
    pub fn restore(&mut self) -> io::Result<()> {
        if self.file.metadata()?.nlink() == 0 {
            let (path, mut file) =
                directory::create_part(&self.directory, self.window, &self.host, self.pid)?;
            self.file.rewind()?;
            io::copy(&mut self.file, &mut file)?;
            (self.path, self.file) = (path, file);
            // The list and the copies may have gone with it.
            self.modules_told = 0;
        }
        Ok(())
    }

    /// Removes the file, and the window's directory if no other agent's file is in it.
    pub fn discard(&self) {
        let _ = fs::remove_file(&self.path);
        let _ = fs::remove_file(self.list_path());
        directory::release(&self.directory, self.window);
    }

    fn list_path(&self) -> PathBuf {
        copies::list_path(&directory::window_path(&self.directory, self.window), &self.host)
    }
}

fn copy_of(error: &io::Error) -> io::Error {
    error.raw_os_error().map_or_else(|| error.kind().into(), io::Error::from_raw_os_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_whole_however_often_it_is_removed() {
        let scratch = tempfile::tempdir().unwrap();
        let mut output = Output::create(scratch.path(), WindowNumber(1), "host", Pid(1)).unwrap();
        let (frame, mut expected) = (Frame::Caveat("more".into()), codec::header());
        for _ in 0..3 {
            frame.append_to(&mut expected);
            output.append(std::slice::from_ref(&frame)).unwrap();
            fs::remove_dir_all(scratch.path()).unwrap();
            output.restore().unwrap();
            assert_eq!(fs::read(&output.path).unwrap(), expected);
        }
    }
}
