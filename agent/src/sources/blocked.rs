//! Reads the stack of a blocked thread, with no privilege, ptrace or signal.
//!
//! `/proc` gives its stack pointer and its program counter, and `process_vm_readv` its stack and its Python frames.
//! Nothing keeps the thread from waking meanwhile, so the caller must check that it has not.

use nix::errno::Errno;
use perftap_common::clock;
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{CutCause, Location, Mark};

use super::context::stacks::{InternedStack, Stacks};
use super::python::DirectReader;
use crate::kernel::{Kernel, explain};
use crate::perf::record::Task;
use crate::perf::rings::{ItemOrigin, RingKind};
use crate::proc::system_call::{self, SystemCall, Unread};
use crate::runtime::QuickMap;

/// The stack is copied in aligned pieces of this size, so that the copy ends where its mapping does.
const PIECE_BYTES: u64 = 4096;
/// A copy that turns out to be too short is made again with twice the pieces.
const MIN_PIECES: u64 = 2;
const MAX_PIECES: u64 = 256;

/// What is known of threads and processes is forgotten when there are this many.
const MAX_REMEMBERED: usize = 4096;

pub struct BlockedReader {
    kernel: &'static dyn Kernel,
    /// Whether `process_vm_readv` is safe under the caller's seccomp filters.
    pub may_read: bool,
    pub python: DirectReader,
    /// The number of pieces that each thread's last stack has needed.
    pieces: QuickMap<u32, u64>,
    bytes: Vec<u8>,
    /// The processes that may not be read, each with the reason. Yama logs every refusal, so there is one attempt.
    pub refusals: Vec<(Pid, &'static str)>,
}

pub struct BlockedThread {
    pub stack: InternedStack,
    pub call: Option<SystemCall>,
    pub holds_gil: bool,
    pub waits_for_gil: bool,
    /// When the last byte was read, on the monotonic clock.
    pub read_ns: u64,
}

impl BlockedReader {
    pub fn new(kernel: &'static dyn Kernel, may_read: bool) -> Self {
        let python = DirectReader::new(kernel, may_read);
        Self {
            kernel,
            may_read,
            python,
            pieces: QuickMap::default(),
            bytes: Vec::new(),
            refusals: Vec::new(),
        }
    }

    pub fn refusal_of(&self, pid: Pid) -> Option<&'static str> {
        self.refusals.iter().find(|(other, _)| *other == pid).map(|(_, reason)| *reason)
    }

    /// Returns a caveat for each distinct reason why some process has not been read.
    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        for (_, reason) in &self.refusals {
            let caveat = format!("the blocked stacks of a process could not be read, since {reason}");
            if !caveats.contains(&caveat) {
                caveats.push(caveat);
            }
        }
        caveats
    }

    pub fn read(&mut self, task: Task, stacks: &mut Stacks) -> Result<BlockedThread, Unread> {
        if self.refusal_of(task.pid).is_some() {
            return Err(Unread::Refused);
        }
        let outcome = if self.may_read { self.read_permitted(task, stacks) } else { Err(Unread::Refused) };
        if matches!(outcome, Err(Unread::Refused)) {
            if self.refusals.len() == MAX_REMEMBERED {
                self.refusals.clear();
            }
            let reason = if self.may_read {
                explain::memory_refusal(self.kernel, task.pid)
            } else {
                explain::MEMORY_UNDER_SECCOMP
            };
            self.refusals.push((task.pid, reason));
        }
        outcome
    }

    fn read_permitted(&mut self, task: Task, stacks: &mut Stacks) -> Result<BlockedThread, Unread> {
        let Task { pid, tid: Tid(tid) } = task;
        let registers = system_call::read(self.kernel, pid, task.tid)?;
        let mut pieces = self.pieces.get(&tid).copied().unwrap_or(MIN_PIECES);
        let mut length = self.copy_stack(pid, registers.stack_pointer, pieces)?;
        let python = self.python.read(task, registers.call.and_then(|call| call.futex()), stacks.code());
        let (is_whole, read_ns) = loop {
            let read_ns = clock::monotonic_ns();
            let copy =
                self.bytes.get((registers.stack_pointer % PIECE_BYTES) as usize..length).unwrap_or_default();
            let outcome = stacks.unwind_blocked(pid, &registers, copy, read_ns);
            if outcome != Err(CutCause::StackCopy) || length < self.bytes.len() || pieces == MAX_PIECES {
                break (outcome.is_ok(), read_ns);
            }
            pieces *= 2;
            length = self.copy_stack(pid, registers.stack_pointer, pieces)?;
        };
        if self.pieces.len() == MAX_REMEMBERED {
            self.pieces.clear();
        }
        self.pieces.insert(tid, pieces);

        let origin =
            ItemOrigin { kind: RingKind::BlockedStacks, cpu: 0, time_ns: read_ns, max_stack_bytes: 0 };
        let waits_for_gil = python.as_ref().is_some_and(|python| python.waits_for_gil);
        let stack = stacks.intern_unwound(task, &origin, is_whole, &mut |stack| {
            if let Some(python) = &python {
                python.add_to(stack);
            }
            if waits_for_gil {
                stack.locations.insert(0, stack.tables.intern_location(Location::Mark(Mark::WaitingForGil)));
            }
        });
        let holds_gil = python.is_some_and(|python| python.holds_gil);
        Ok(BlockedThread {
            stack: stack.ok_or(Unread::Ended)?,
            call: registers.call,
            holds_gil,
            waits_for_gil,
            read_ns,
        })
    }

    /// Copies the stack from the start of the piece that has `stack_pointer`. Returns the length of the copy.
    fn copy_stack(&mut self, pid: Pid, stack_pointer: u64, pieces: u64) -> Result<usize, Unread> {
        let start = stack_pointer - stack_pointer % PIECE_BYTES;
        let addresses: Vec<u64> = (0..pieces).map(|piece| start.wrapping_add(piece * PIECE_BYTES)).collect();
        self.bytes.resize((pieces * PIECE_BYTES) as usize, 0);
        match self.kernel.read_memory(pid, &addresses, &mut self.bytes) {
            Ok(length) => Ok(length),
            Err(Errno::EPERM | Errno::ENOSYS) => Err(Unread::Refused),
            // A worker of io_uring has no stack, and a process whose main thread has ended shows no memory.
            Err(_) => Ok(0),
        }
    }
}
