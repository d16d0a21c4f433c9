//! What a dump consists of, as plain data. `records` makes these public.

use serde::{Deserialize, Serialize};

use super::json::DumpJson;

/// Where every thread of a job was at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Dump {
    /// The lines that `perftap dump` begins with.
    pub summary: Vec<String>,
    /// The threads of all processes.
    pub threads: Vec<DumpedThread>,
    /// Each deadlock, as the indices in `threads` of threads that each wait for the next.
    pub deadlocks: Vec<Vec<usize>>,
    /// What could not be seen, and why.
    pub warnings: Vec<String>,
}

/// One thread of a dump.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DumpedThread {
    /// The name of its machine.
    pub host: String,
    /// The id of its process.
    pub pid: u32,
    /// The rank of its process in a parallel job.
    pub rank: Option<u32>,
    /// Its own id.
    pub tid: u32,
    /// Its name. A Python thread has that from `threading`.
    pub name: String,
    /// `running`, `blocked` or `stopped`.
    pub state: String,
    /// The name of the system call that it is in, or the number of an unusual one.
    pub system_call: Option<String>,
    /// What it waits for, if that is known.
    pub waits_for: Option<Awaited>,
    /// Whether it holds Python's global interpreter lock.
    pub holds_gil: bool,
    /// Whether the stack reaches the thread's root.
    pub whole: bool,
    /// Whether some frame of the stack is not proved.
    pub guessed: bool,
    /// The frames, innermost first. There are none if the thread could not be read.
    pub stack: Vec<StackFrame>,
}

/// What a blocked thread waits for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Awaited {
    /// `file`, `child`, `mutex`, `thread` or `gil`.
    pub kind: String,
    /// The files, pipes or sockets.
    pub files: Vec<String>,
    /// The child, or the process of the thread `tid`.
    pub pid: Option<u32>,
    /// The thread that holds the lock, or whose end is awaited.
    pub tid: Option<u32>,
}

/// One function on a stack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StackFrame {
    /// The function's name.
    pub name: String,
    /// The name of its executable or library, or `[python]`.
    pub module: String,
    /// Its source file.
    pub file: Option<String>,
    /// The line that it was executing.
    pub line: Option<u32>,
}

impl Dump {
    pub(crate) fn of(json: &DumpJson<'_>) -> Self {
        serde_json::to_value(json)
            .and_then(serde_json::from_value)
            .expect("the fields are a subset of the JSON's")
    }
}
