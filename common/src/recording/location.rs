//! Defines what a stack frame refers to in a recording: a module, and a location in code.
//!
//! As in `frame.rs`, a field or a variant that has been released is never reordered or removed.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use crate::process::Pid;

/// An executable or a shared library that the job had mapped, or the kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Module {
    /// The path as the kernel showed it. `[vdso]` and `[kernel]` have no file.
    pub path: Vec<u8>,
    pub identity: Identity,
    /// A process that had it mapped, through which a deleted file may still be reached.
    pub seen_in: Pid,
}

impl Module {
    pub const KERNEL: &str = "[kernel]";
    pub const VDSO: &str = "[vdso]";
}

/// The evidence by which a file is later recognised as the one that the job ran.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Identity {
    BuildId(Vec<u8>),
    File {
        inode: u64,
        size: u64,
        changed_unix_ns: u64,
    },
    /// The running kernel, by its boot id.
    Boot(String),
    /// The file was gone or had changed before it could be identified.
    Unknown,
}

impl Identity {
    /// Identifies a file that has no build id.
    pub fn of_file(metadata: &Metadata) -> Self {
        Self::File { inode: metadata.ino(), size: metadata.len(), changed_unix_ns: changed_unix_ns(metadata) }
    }
}

/// Returns a file's ctime. Unlike the mtime, nobody can set it back.
pub fn changed_unix_ns(metadata: &Metadata) -> u64 {
    (metadata.ctime().max(0) as u64)
        .saturating_mul(1_000_000_000)
        .saturating_add(metadata.ctime_nsec() as u64)
}

/// The offset of an instruction in its module's file. For the kernel it is the instruction's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileOffset(pub u64);

/// The code that one stack frame was executing.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Location {
    /// For a caller, the offset is that of the call, one byte before the return address.
    Native {
        module: u32,
        offset: FileOffset,
    },
    /// Generated code, under the name that the job's perf map or jitdump gives it.
    Jit(String),
    Unknown,
    /// A frame of the CPython interpreter. It stands on the caller's side of the native frame that runs it.
    Python(Box<PythonLine>),
    Mark(Mark),
    /// Generated code that had no name when it was sampled. A `JitNames` frame may give it one later.
    Generated(GeneratedCode),
    /// A kernel or a kind of copy, on top of the stack that launched it. Only a report adds these.
    GpuWork(String),
}

/// The code that was at an address of a process at some time. Other code may be there before and after.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GeneratedCode {
    pub pid: Pid,
    pub address: u64,
    /// The time of its first sample, on the monotonic clock.
    pub time_ns: u64,
}

impl GeneratedCode {
    /// This stands for all generated code whose name is no longer looked for.
    pub const NAMELESS: Self = Self { pid: Pid(0), address: 0, time_ns: 0 };
}

/// The line that a Python function was executing.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PythonLine {
    /// The qualified name. Before 3.11 the interpreter keeps only the last part of that.
    pub function: String,
    pub file: String,
    /// The line at which the function is defined, which tells functions of the same name apart.
    pub first_line: u32,
    pub line: u32,
}

/// An entry of a stack that is no code, and says something about the frames next to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mark {
    /// The thread was running Python, but its frames could not be read as they were at the sample.
    UnreadPython,
    /// The step from the frame inward of this to its caller is not proved.
    Guessed,
    /// The native frames end here, short of the thread's root. Only Python's can follow.
    Cut(CutCause),
    /// The thread was blocked on Python's global interpreter lock. This is the innermost entry.
    WaitingForGil,
    /// This and the next two are whole stacks, which stand for time that has no other. Only a report adds them.
    BlockedWithoutStack,
    WaitingForCpu,
    NotSampled,
}

/// The reason why a stack could not be unwound beyond some frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CutCause {
    /// The caller is beyond the sample's copy of the stack.
    StackCopy,
    /// The frame's code has no unwind rule, and nothing else led to its caller.
    NoRule,
    /// The frame's unwind rule led to no known code.
    BadRule,
    /// The callers are on a goroutine's stack, which the sample does not copy.
    OtherStack,
}
