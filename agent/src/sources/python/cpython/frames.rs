//! Follows a thread's chain of Python frames. The thread must not run meanwhile.

use std::sync::Arc;

use perftap_common::process::{self, Pid, Tid};

use super::binary::Interpreter;
use super::code::{CodeCache, CodeObject};
use super::gil::{self, Gil};
use super::layout::Layout;
use super::memory::{ExpectedBlock, Memory};
use super::objects::{UNTAGGED, read_text_attribute};
use super::threads::{Innermost, Search, find_state, innermost_frame};
use crate::kernel::Kernel;
use crate::perf::record::Task;
use crate::runtime::QuickMap;

/// The walk ends after this many frames. Python's default limit on recursion is lower.
const MAX_FRAMES: usize = 1024;

/// All that is known of threads is forgotten when there are this many.
const MAX_THREADS: usize = 1024;

/// A thread's name is read at its first walk, and again after this many.
const WALKS_PER_NAME: u32 = 128;

/// A thread that has no Python frames skips one search for each so many states that the last one has visited.
const STATES_PER_SKIPPED_SEARCH: u32 = 8;

/// From 3.12 on, a frame whose `owner` is at least this marks a call of the interpreter's loop.
const FIRST_ENTRY_OWNER: u8 = 3;

pub struct PythonFrame {
    pub code: Arc<CodeObject>,
    /// The offset of the current instruction in the bytecode.
    pub offset: u32,
    /// Whether C code has called this frame, so that it is the outermost of one call of the interpreter's loop.
    pub is_entry: bool,
    /// An address in the native stack frame of that call. Python 3.9 has none.
    pub entry_address: Option<u64>,
}

#[derive(Default)]
pub struct PythonStack {
    /// These are innermost first. There are none if the thread is not running Python.
    pub frames: Vec<PythonFrame>,
    /// Whether the thread has more frames than were read.
    pub is_too_deep: bool,
    /// The name of the thread's `threading.Thread`.
    pub thread_name: Option<Arc<str>>,
    /// The address of the thread's `PyThreadState`.
    pub state: Option<u64>,
}

#[derive(Default)]
struct KnownThread {
    /// The thread's id in its own pid namespace.
    own_tid: u32,
    state: Option<u64>,
    searches_to_skip: u32,
    walks: u32,
    name: Option<Arc<str>>,
    expected: Vec<ExpectedBlock>,
    /// Yama logs each refusal, so there is only one attempt.
    is_refused: bool,
}

/// Reads the stacks of any threads, and remembers what makes the next read of each quicker.
pub struct FrameReader {
    memory: Memory,
    codes: CodeCache,
    threads: QuickMap<Tid, KnownThread>,
    /// The states that the last search has passed. Without them, reading every thread would take quadratic time.
    passed_states: QuickMap<u32, u64>,
}

impl FrameReader {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        Self {
            memory: Memory::new(kernel),
            codes: CodeCache::default(),
            threads: QuickMap::default(),
            passed_states: QuickMap::default(),
        }
    }

    /// Returns `None` if the frames cannot be read, or do not form a chain.
    pub fn read(&mut self, task: Task, interpreter: &Interpreter) -> Option<PythonStack> {
        let Self { memory, codes, threads, passed_states } = self;
        if threads.len() >= MAX_THREADS {
            threads.clear();
        }
        let thread = threads.entry(task.tid).or_insert_with(|| KnownThread {
            own_tid: tid_in_own_namespace(memory.kernel, task).unwrap_or(task.tid.0),
            ..KnownThread::default()
        });
        if thread.is_refused {
            return None;
        }
        memory.begin(task.pid, &thread.expected);
        let mut walk = Walk { memory, codes, passed_states, pid: task.pid, interpreter, outermost: 0 };
        let stack = walk.read_thread(thread, task.tid == task.pid.main_thread());
        thread.is_refused = memory.is_refused;
        stack
    }

    /// Ends the read of `task`, and returns its process's GIL.
    pub fn finish_with_gil(&mut self, task: Task, interpreter: &Interpreter) -> Option<Gil> {
        let thread = self.threads.get_mut(&task.tid).filter(|thread| !thread.is_refused)?;
        let gil = gil::read(&mut self.memory, interpreter);
        self.memory.end(&mut thread.expected);
        gil
    }

    /// Ends the read of `task`. Returns whether its process has `bytes` at `address`, if that can be read.
    pub fn finish_and_compare(&mut self, task: Task, address: u64, bytes: &[u8]) -> Option<bool> {
        let thread = self.threads.get_mut(&task.tid).filter(|thread| !thread.is_refused)?;
        let mut present = vec![0; bytes.len()];
        let outcome = self.memory.read(address, &mut present);
        self.memory.end(&mut thread.expected);
        outcome.filter(|()| !bytes.is_empty()).map(|()| present == bytes)
    }
}

fn tid_in_own_namespace(kernel: &dyn Kernel, Task { pid, tid }: Task) -> Option<u32> {
    // An agent inside the process is in the same namespace.
    if pid == Pid::current() {
        return None;
    }
    let status = kernel.read_text(&format!("/proc/{pid}/task/{tid}/status")).ok()?;
    process::id_in_own_namespace(&status)
}

struct Walk<'a> {
    memory: &'a mut Memory,
    codes: &'a mut CodeCache,
    passed_states: &'a mut QuickMap<u32, u64>,
    pid: Pid,
    interpreter: &'a Interpreter,
    /// The address of the last frame that has been read.
    outermost: u64,
}

impl Walk<'_> {
    fn read_thread(&mut self, thread: &mut KnownThread, is_main: bool) -> Option<PythonStack> {
        let (layout, tid) = (&self.interpreter.layout, thread.own_tid);
        thread.state = thread.state.or_else(|| self.passed_states.remove(&tid));
        let mut innermost = thread.state.and_then(|state| innermost_frame(self.memory, layout, state, tid));
        if innermost.is_none() {
            if thread.searches_to_skip > 0 {
                thread.searches_to_skip -= 1;
                return Some(PythonStack::default());
            }
            match find_state(self.memory, self.interpreter, tid, self.passed_states) {
                Search::Found(state) => {
                    (thread.state, thread.walks) = (Some(state), 0);
                    innermost = innermost_frame(self.memory, layout, state, tid);
                }
                Search::Absent { states, is_certain } => {
                    (thread.state, thread.searches_to_skip) = (None, states / STATES_PER_SKIPPED_SEARCH);
                    return is_certain.then(PythonStack::default);
                }
            }
        }
        let mut stack = self.read_chain(innermost?)?;
        // The main thread's name stays, since it is also the name of its process.
        if !is_main && thread.walks.is_multiple_of(WALKS_PER_NAME) {
            thread.name = self.read_thread_name(&stack).map(Arc::from);
        }
        thread.walks = thread.walks.wrapping_add(1);
        stack.thread_name.clone_from(&thread.name);
        stack.state = thread.state;
        Some(stack)
    }

    fn read_chain(&mut self, Innermost { mut frame, mut cframe }: Innermost) -> Option<PythonStack> {
        let layout = &self.interpreter.layout;
        let mut stack = PythonStack::default();
        // A frame that is being linked can form a cycle, which this finds as in Brent's algorithm.
        let (mut steps, mut earlier) = (0_usize, 0);
        while frame != 0 {
            if frame == earlier {
                return None;
            }
            steps += 1;
            if steps.is_power_of_two() {
                earlier = frame;
            }
            if stack.frames.len() == MAX_FRAMES || steps > 3 * MAX_FRAMES {
                stack.is_too_deep = true;
                return Some(stack);
            }
            let kind = self.memory.byte(frame, layout.frame.kind)?;
            if layout.minor >= 12 && kind >= FIRST_ENTRY_OWNER {
                // This frame has no code, and lies on the C stack.
                if let Some(called) = stack.frames.last_mut().filter(|called| !called.is_entry) {
                    (called.is_entry, called.entry_address) = (true, Some(frame));
                }
            } else {
                let mut read = self.read_frame(frame)?;
                read.is_entry = layout.minor <= 10 || (layout.minor == 11 && kind != 0);
                if let Some(cframes) = layout.states.cframe.filter(|_| read.is_entry && cframe != 0) {
                    read.entry_address = Some(cframe);
                    cframe = self.memory.word(cframe, cframes.previous)?;
                }
                if !read.code.is_shim() {
                    stack.frames.push(read);
                    self.outermost = frame;
                }
            }
            frame = self.memory.word(frame, layout.frame.previous)?;
        }
        stack.frames.last().is_none_or(|outermost| outermost.is_entry).then_some(stack)
    }

    fn read_frame(&mut self, frame: u64) -> Option<PythonFrame> {
        let layout = &self.interpreter.layout;
        let address = self.memory.word(frame, layout.frame.code)? & UNTAGGED;
        let code = self.codes.read(self.memory, self.pid, self.interpreter, address)?;
        let offset = match layout.minor {
            9 => self.memory.u32(frame, layout.frame.instruction)?.cast_signed().into(),
            10 => 2 * i64::from(self.memory.u32(frame, layout.frame.instruction)?.cast_signed()),
            _ => self.offset_of_pointer(layout, frame, address)?,
        };
        // The offset is negative until the frame has run its first instruction.
        let offset = u32::try_from(offset.max(0)).ok()?;
        Some(PythonFrame { code, offset, is_entry: false, entry_address: None })
    }

    /// Returns `None` if the frame's instruction pointer is not in the bytecode of the code object `code`.
    fn offset_of_pointer(&mut self, layout: &Layout, frame: u64, code: u64) -> Option<i64> {
        let mut bytecode = code.wrapping_add(layout.code.code_adaptive);
        if let Some(tlbc_index) = layout.frame.tlbc_index
            && let index @ 1.. = self.memory.u32(frame, tlbc_index)?
        {
            let copies = self.memory.word(code, layout.code.tlbc)?;
            bytecode = self.memory.word(copies, 8 + 8 * u64::from(index))?;
        }
        let offset = self.memory.word(frame, layout.frame.instruction)?.wrapping_sub(bytecode).cast_signed();
        let units = self.memory.word(code, layout.header)?.cast_signed();
        (-2..=units.saturating_mul(2)).contains(&offset).then_some(offset)
    }

    /// A `threading.Thread` is the first argument of its thread's outermost frame.
    fn read_thread_name(&mut self, stack: &PythonStack) -> Option<String> {
        let (layout, code) = (&self.interpreter.layout, &stack.frames.last()?.code);
        if !code.function.ends_with("_bootstrap") || !code.file.ends_with("threading.py") {
            return None;
        }
        let thread = self.memory.word(self.outermost, layout.frame.localsplus)? & UNTAGGED;
        read_text_attribute(self.memory, layout, thread, "_name")
    }
}
