//! Opens a file as soon as a process is seen to map it. By the time of its first sample the file may have been
//! removed, or its container may have ended.

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use nix::sys::statfs::{NFS_SUPER_MAGIC, fstatfs};
use perftap_common::process::Pid;

use super::address_space::{MappedFile, Mapping};
use super::held_file::HeldFile;
use super::module_files::{FoundFile, find_file};
use crate::kernel::Kernel;

/// A file that still has a name is closed after this long, so that the job can unmount its file system.
const HOLD_NS: u64 = 1_000_000_000;

/// A removed file is kept for as long as one of its latest mappings, up to this many, is in use.
const MAX_MAPPINGS: usize = 64;

struct RecentFile {
    /// There is at least one. The address spaces that still have a mapping share its entry.
    mappings: Vec<Arc<MappedFile>>,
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
    pub fn add(&mut self, kernel: &dyn Kernel, pid: Pid, mapping: &Mapping, file: &Arc<MappedFile>) {
        let known = self.position(file).and_then(|index| self.files.remove(index));
        let (mut mappings, held) = match known {
            Some(known) if known.held.as_ref().is_none_or(HeldFile::is_intact) => {
                (known.mappings, known.held)
            }
            _ => match find_file(kernel, pid, mapping, file, file.seen_ns) {
                FoundFile::Elf(held) if !is_on_nfs(&held) => (Vec::new(), Some(held)),
                _ if file.is_memfd() => (Vec::new(), None),
                _ => return,
            },
        };
        mappings.retain(is_mapped);
        mappings.truncate(MAX_MAPPINGS - 1);
        mappings.insert(0, Arc::clone(file));
        self.files.push_back(RecentFile { mappings, held, due_ns: file.seen_ns + HOLD_NS });
        if self.files.len() > self.max_files {
            self.files.pop_front();
        }
    }

    /// Returns the file of a mapping, if it is open and has not been rewritten.
    pub fn get(&self, file: &MappedFile) -> Option<&HeldFile> {
        self.files[self.position(file)?].held.as_ref().filter(|held| held.is_intact())
    }

    fn position(&self, file: &MappedFile) -> Option<usize> {
        self.files.iter().position(|known| known.mappings[0].is_same(file))
    }

    /// Closes the files that have been open long enough, unless they are still mapped and have no name.
    pub fn close_old(&mut self, now_ns: u64) {
        self.files.retain_mut(|known| {
            let Some(held) = known.held.as_ref().filter(|_| known.due_ns <= now_ns) else { return true };
            known.due_ns = now_ns + HOLD_NS;
            known.mappings.iter().any(is_mapped)
                && held.file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
        });
    }
}

fn is_mapped(file: &Arc<MappedFile>) -> bool {
    Arc::strong_count(file) > 1
}

/// NFS renames an open file instead of removing it, so that the job could not remove its directory.
fn is_on_nfs(held: &HeldFile) -> bool {
    fstatfs(&held.file).is_ok_and(|found| found.filesystem_type() == NFS_SUPER_MAGIC)
}
