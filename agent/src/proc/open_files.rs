//! Small files of `/proc` that are read again and again. Opening one takes longer than reading it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::kernel::Kernel;

/// Enough for a process and its agent's threads.
const MOST_OPEN: usize = 8;

pub struct ProcFiles {
    kernel: &'static dyn Kernel,
    open: RefCell<HashMap<String, File>>,
}

impl ProcFiles {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        Self { kernel, open: RefCell::default() }
    }

    pub fn read(&self, path: String) -> Option<String> {
        let read = |file: File| {
            let mut bytes = [0; 1280];
            let length = file.read_at(&mut bytes, 0).ok()?;
            Some((file, String::from_utf8_lossy(&bytes[..length]).into_owned()))
        };
        let mut open = self.open.borrow_mut();
        // A file stays with its task, and the number in the path may have gone to another.
        let (file, text) =
            open.remove(&path).and_then(read).or_else(|| read(self.kernel.open(&path).ok()?))?;
        if open.len() < MOST_OPEN {
            open.insert(path, file);
        }
        Some(text)
    }
}
