//! Defines a *dump*: where each thread of some processes was at one moment, and what it was waiting for.
//!
//! As in `frame.rs`, a field or a variant that has been released is never reordered or removed.

use serde::{Deserialize, Serialize};

use super::profile::Profile;
use crate::process::{Pid, Tid};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dump {
    /// The dump's own modules, locations and nodes, which are numbered from 0.
    pub tables: Profile,
    /// A parent comes before its children.
    pub processes: Vec<DumpedProcess>,
    pub caveats: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DumpedProcess {
    pub pid: Pid,
    pub parent: Pid,
    pub name: String,
    pub rank: Option<u32>,
    /// There are none if the process has ended during the dump.
    pub threads: Vec<DumpedThread>,
    /// Why the process's blocked threads could not be read, and the remedy.
    pub refusal: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DumpedThread {
    pub tid: Tid,
    pub name: String,
    pub state: ThreadState,
    /// A running thread has one for each of its samples. Any thread has none if it could not be read.
    pub stacks: Vec<DumpedStack>,
    pub system_call: Option<String>,
    pub awaited: Option<Awaited>,
    /// Whether a thread that waits for another had not run again by the end of the dump. Threads are read one after
    /// another, so only such waits are known to have coincided.
    pub has_kept_waiting: bool,
    pub holds_gil: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum ThreadState {
    /// The thread has a CPU, or waits for one.
    Running,
    Blocked,
    /// A signal or a debugger has stopped the thread.
    Stopped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DumpedStack {
    pub node: u32,
    /// Whether the stack reaches the thread's root.
    pub whole: bool,
}

/// What a blocked thread waits for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Awaited {
    /// Some of these descriptors. Each is given as the target of its link in `/proc`.
    Descriptors(Vec<String>),
    /// This child, or else any child.
    Child(Option<Pid>),
    /// A futex that is used as glibc uses that of a mutex. The holder is `None` unless it is in the dump.
    Mutex { holder: Option<Tid> },
    /// The end of this thread, as in `pthread_join`.
    Thread(Tid),
    /// Python's global interpreter lock.
    Gil,
}

impl Dump {
    /// Whether every number in the dump refers to an entry of its tables.
    pub fn is_valid(&self) -> bool {
        let threads = self.processes.iter().flat_map(|process| &process.threads);
        let mut stacks = threads.flat_map(|thread| &thread.stacks);
        Profile::default().can_append(&self.tables)
            && stacks.all(|stack| (stack.node as usize) < self.tables.nodes.len())
    }
}
