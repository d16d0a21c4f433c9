//! Copies the Python frames of the calling thread, in the form that `copied.rs` reads.

use std::sync::Arc;

use perftap_common::process::Pid;

use super::cpython::{FrameReader, Interpreter};
use super::interpreters::Interpreters;
use crate::code::CodeMap;
use crate::kernel::Linux;
use crate::perf::record::Task;

pub struct OwnReader {
    interpreter: Arc<Interpreter>,
    frames: FrameReader,
}

impl OwnReader {
    /// Returns `None` unless this process runs a Python that can be read.
    pub fn find() -> Option<Self> {
        let pid = Pid::current();
        let code = CodeMap::new(&Linux, vec![pid].into_iter());
        let interpreter = Interpreters::new(&Linux, true).of(pid, &code)?;
        Some(Self { interpreter, frames: FrameReader::new(&Linux) })
    }

    /// Returns a copy that is empty if the frames cannot be read.
    pub fn copy(&mut self, task: Task) -> Vec<u8> {
        let stack = self.frames.read(task, &self.interpreter).unwrap_or_default();
        // A thread that reads itself cannot have moved on, so there is nothing to compare.
        self.frames.finish_and_compare(task, 0, &[]);
        let mut copy = Vec::new();
        for frame in &stack.frames {
            let code = &frame.code;
            let lines = [code.first_line(), code.line_number_at(frame.offset)].map(u64::from);
            for number in [frame.is_entry.into(), frame.entry_address.unwrap_or(0), lines[0], lines[1]] {
                copy.extend(number.to_ne_bytes());
            }
            for text in [&code.function, &code.file] {
                copy.extend((text.len() as u64).to_ne_bytes());
                copy.extend_from_slice(text.as_bytes());
            }
        }
        copy
    }
}
