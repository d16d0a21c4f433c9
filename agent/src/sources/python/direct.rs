//! Reads the Python frames of a thread on the caller's own thread. They are right only if the caller can show that
//! the thread has not run meanwhile.

use std::sync::Arc;

use perftap_common::process::Pid;

use super::copied;
use super::cpython::{FrameReader, Interpreter, PythonStack};
use super::insert::{self, LocationCache};
use super::interpreters::{Interpreters, changed_process};
use crate::code::CodeMap;
use crate::kernel::Kernel;
use crate::perf::record::Task;
use crate::sources::context::stage::UnwoundStack;
use crate::sources::source::Event;

pub struct DirectReader {
    interpreters: Interpreters,
    frames: FrameReader,
}

/// What was read of one thread of a Python process.
pub struct ThreadFrames {
    interpreter: Arc<Interpreter>,
    /// This is `None` if the frames were torn.
    stack: Option<PythonStack>,
    pub holds_gil: bool,
    pub waits_for_gil: bool,
}

impl DirectReader {
    pub fn new(kernel: &'static dyn Kernel, may_read: bool) -> Self {
        Self { interpreters: Interpreters::new(kernel, may_read), frames: FrameReader::new(kernel) }
    }

    pub fn observe(&mut self, event: &Event<'_>) {
        if let Some(pid) = changed_process(event) {
            self.interpreters.forget(pid);
        }
    }

    pub fn is_python(&mut self, pid: Pid, code: &CodeMap) -> bool {
        self.interpreters.of(pid, code).is_some()
    }

    /// Returns `None` unless the process runs a Python that can be read. `futex` is what the thread is blocked on.
    pub fn read(&mut self, task: Task, futex: Option<u64>, code: &CodeMap) -> Option<ThreadFrames> {
        let interpreter = self.interpreters.of(task.pid, code)?;
        let stack = self.frames.read(task, &interpreter);
        let gil = self.frames.finish_with_gil(task, &interpreter);
        let state = stack.as_ref().and_then(|stack| stack.state);
        let holds_gil = state.is_some() && gil.as_ref().is_some_and(|gil| gil.holder == state);
        let waits_for_gil = gil.zip(futex).is_some_and(|(gil, futex)| gil.addresses.contains(&futex));
        Some(ThreadFrames { interpreter, stack, holds_gil, waits_for_gil })
    }

    /// Adds the frames that the stack's thread has copied for itself.
    pub fn add_copied(&mut self, copy: &[u8], stack: &mut UnwoundStack<'_>) {
        if let Some(interpreter) = self.interpreters.of(stack.task.pid, stack.code) {
            copied::add_to(stack, copy, &interpreter);
        }
    }

    /// Returns the reasons why some interpreters cannot be read.
    pub fn caveats(&self) -> &[String] {
        &self.interpreters.caveats
    }
}

impl ThreadFrames {
    pub fn is_torn(&self) -> bool {
        self.stack.is_none()
    }

    pub fn add_to(&self, stack: &mut UnwoundStack<'_>) {
        if let Some(python) = self.stack.as_ref().filter(|python| !python.frames.is_empty()) {
            return insert::add_frames(stack, python, &self.interpreter, &mut LocationCache::default());
        }
        insert::mark_unread_if_in_loop(stack, &self.interpreter);
    }
}
