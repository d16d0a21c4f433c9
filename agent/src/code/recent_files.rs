//! Opens a file as soon as a process is seen to map it. By the time of its first sample the file may have been
//! removed, or its container may have ended.

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;

use perftap_common::process::Pid;

use super::address_space::{MappedFile, Mapping};
use super::held_file::HeldFile;
use super::module_files::{FoundFile, find_file};
use crate::kernel::Kernel;

/// A file that still has a name is closed after this long, so that the job can unmount its file system.
const HOLD_NS: u64 = 1_000_000_000;

struct RecentFile {
    path: Vec<u8>,
    inode: u64,
    /// This is `None` for a memfd that holds no module. A runtime maps such a one thousands of times.
    held: Option<HeldFile>,
    /// When to check whether it must be closed, on the monotonic clock.
    due_ns: u64,
}

pub struct RecentFiles {
    /// The oldest comes first.
    files: VecDeque<RecentFile>,
    max_files: usize,
}

impl RecentFiles {
    pub fn new(max_files: usize) -> Self {
        Self { files: VecDeque::new(), max_files }
    }

    /// Opens the file of a new mapping, unless it is open already.
    pub fn add(&mut self, kernel: &dyn Kernel, pid: Pid, mapping: &Mapping, file: &MappedFile) {
        let known = self.position(file).and_then(|index| self.files.remove(index));
        let held = match known.map(|known| known.held) {
            Some(held) if held.as_ref().is_none_or(HeldFile::is_intact) => held,
            _ => match find_file(kernel, pid, mapping, file, file.seen_ns) {
                FoundFile::Elf(held) => Some(held),
                _ if file.is_memfd() => None,
                _ => return,
            },
        };
        let due_ns = file.seen_ns + HOLD_NS;
        self.files.push_back(RecentFile { path: file.path.clone(), inode: file.inode, held, due_ns });
        if self.files.len() > self.max_files {
            self.files.pop_front();
        }
    }

    /// Returns the file of a mapping, if it is open and has not been rewritten.
    pub fn get(&self, file: &MappedFile) -> Option<&HeldFile> {
        self.files[self.position(file)?].held.as_ref().filter(|held| held.is_intact())
    }

    fn position(&self, file: &MappedFile) -> Option<usize> {
        self.files.iter().position(|known| known.inode == file.inode && known.path == file.path)
    }

    /// Closes the files that have been open long enough, unless they can no longer be opened by name.
    pub fn close_old(&mut self, now_ns: u64) {
        self.files.retain_mut(|known| {
            let Some(held) = known.held.as_ref().filter(|_| known.due_ns <= now_ns) else { return true };
            known.due_ns = u64::MAX;
            held.file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
        });
    }
}
