//! The model of a dump: where each thread was, with names. A node sends its part to the controller in this form.

use perftap_common::process::{Pid, Tid};
pub use perftap_common::recording::dump::{Awaited, ThreadState};
use serde::{Deserialize, Serialize};

use super::frame_view::FrameView;

#[derive(Default, Serialize, Deserialize)]
pub struct Dump {
    pub frames: Vec<DumpFrame>,
    pub stacks: Vec<DumpStack>,
    /// The threads of a process are together, and a parent's come before its children's.
    pub threads: Vec<DumpThread>,
    pub warnings: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DumpFrame {
    pub name: String,
    pub module: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The offset of the instruction in its module's file. Only the function that holds the code has one.
    pub offset: Option<u64>,
    pub is_python: bool,
    /// Whether the step to this frame from the one inward of it is not proved.
    pub is_guessed: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct DumpStack {
    /// These are indices into the dump's frames, innermost first. There are none if the thread was not read.
    pub frames: Vec<usize>,
    pub is_whole: bool,
}

#[derive(Serialize, Deserialize)]
pub struct DumpThread {
    pub host: String,
    pub pid: Pid,
    pub rank: Option<u32>,
    pub tid: Tid,
    pub name: String,
    pub state: ThreadState,
    /// An index into the dump's stacks.
    pub stack: usize,
    pub system_call: Option<String>,
    pub awaited: Option<Awaited>,
    /// Whether the wait for another thread has lasted until the end of the dump.
    pub has_kept_waiting: bool,
    pub holds_gil: bool,
}

impl DumpThread {
    pub fn is_main(&self) -> bool {
        self.tid == self.pid.main_thread()
    }
}

impl Dump {
    pub fn frames_of(&self, stack: usize) -> impl Iterator<Item = &DumpFrame> {
        self.stacks[stack].frames.iter().map(|frame| &self.frames[*frame])
    }

    pub fn views(&self, stack: usize) -> Vec<FrameView<'_>> {
        self.frames_of(stack).map(DumpFrame::view).collect()
    }

    /// Whether every index is in range, which must be checked for a dump that has come from another node.
    pub fn is_valid(&self) -> bool {
        self.threads.iter().all(|thread| thread.stack < self.stacks.len())
            && self.stacks.iter().flat_map(|stack| &stack.frames).all(|frame| *frame < self.frames.len())
    }

    /// Adds the dump of another node.
    pub fn append(&mut self, mut other: Self) {
        for frame in other.stacks.iter_mut().flat_map(|stack| &mut stack.frames) {
            *frame += self.frames.len();
        }
        for thread in &mut other.threads {
            thread.stack += self.stacks.len();
        }
        self.frames.extend(other.frames);
        self.stacks.extend(other.stacks);
        self.threads.extend(other.threads);
        for warning in other.warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }
}

impl DumpFrame {
    pub fn view(&self) -> FrameView<'_> {
        FrameView {
            name: &self.name,
            module: &self.module,
            file: self.file.as_deref(),
            line: self.line,
            is_python: self.is_python,
        }
    }
}
