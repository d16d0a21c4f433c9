//! Keeps small files of `/proc` open that are read repeatedly, because opening one takes longer than
//! reading it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::kernel::Kernel;

/// This is enough for a process and its agent's threads.
const MAX_OPEN_FILES: usize = 8;

/// A file is read with one call, into a buffer of this size.
const MAX_FILE_BYTES: usize = 1280;

/// The open files, by their paths.
pub struct ProcFiles {
    kernel: &'static dyn Kernel,
    open: RefCell<HashMap<String, File>>,
}

impl ProcFiles {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        Self { kernel, open: RefCell::default() }
    }

    /// Returns the present contents of a file.
    pub fn read(&self, path: String) -> Option<String> {
        let read_file = |file: File| {
            let mut bytes = [0; MAX_FILE_BYTES];
            let length = file.read_at(&mut bytes, 0).ok()?;
            Some((file, String::from_utf8_lossy(&bytes[..length]).into_owned()))
        };
        let mut open = self.open.borrow_mut();
        // An open file stays with its task. If reading it fails, the id in its path may have gone to
        // another task, so the path is opened again.
        let (file, text) =
            open.remove(&path).and_then(read_file).or_else(|| read_file(self.kernel.open(&path).ok()?))?;
        if open.len() < MAX_OPEN_FILES {
            open.insert(path, file);
        }
        Some(text)
    }
}
