//! A dump in the JSON.

use perftap_common::process::{Pid, Tid};
use serde::Serialize;

use super::schema::SCHEMA;
use crate::analysis::dump::{ThreadIndex, find_deadlocks};
use crate::analysis::{Awaited, Dump, DumpFrame, DumpThread, ThreadState};
use crate::output::text;

#[derive(Serialize)]
pub struct DumpJson<'a> {
    schema: u32,
    /// The first lines of the text.
    summary: Vec<String>,
    threads: Vec<ThreadJson<'a>>,
    /// Each has the positions in `threads` of threads that each wait for the next.
    deadlocks: Vec<Vec<usize>>,
    warnings: &'a [String],
}

#[derive(Serialize)]
struct ThreadJson<'a> {
    host: &'a str,
    pid: Pid,
    rank: Option<u32>,
    tid: Tid,
    name: &'a str,
    state: &'static str,
    system_call: Option<&'a str>,
    waits_for: Option<AwaitedJson<'a>>,
    holds_gil: bool,
    whole: bool,
    guessed: bool,
    stack: Vec<FrameJson<'a>>,
}

#[derive(Serialize)]
struct AwaitedJson<'a> {
    kind: &'static str,
    files: &'a [String],
    /// The child, or the process and the id of the thread that is waited for or holds the lock.
    pid: Option<Pid>,
    tid: Option<Tid>,
}

#[derive(Serialize)]
struct FrameJson<'a> {
    name: &'a str,
    module: &'a str,
    file: Option<&'a str>,
    line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    offset: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    guessed: bool,
}

impl<'a> DumpJson<'a> {
    pub fn of(dump: &'a Dump) -> Self {
        let index = ThreadIndex::new(dump);
        Self {
            schema: SCHEMA,
            summary: text::dump::headlines(dump),
            threads: dump.threads.iter().map(|thread| ThreadJson::of(thread, dump, &index)).collect(),
            deadlocks: find_deadlocks(dump, &index),
            warnings: &dump.warnings,
        }
    }
}

impl<'a> ThreadJson<'a> {
    fn of(thread: &'a DumpThread, dump: &'a Dump, index: &ThreadIndex<'_>) -> Self {
        let other = index.awaited_by(thread).map(|other| &dump.threads[other]);
        let of_kind = |kind| AwaitedJson {
            kind,
            files: &[],
            pid: other.map(|other| other.pid),
            tid: other.map(|other| other.tid),
        };
        let waits_for = thread.awaited.as_ref().map(|awaited| match awaited {
            Awaited::Descriptors(files) => AwaitedJson { files, ..of_kind("file") },
            Awaited::Child(pid) => AwaitedJson { pid: *pid, ..of_kind("child") },
            Awaited::Mutex { .. } => of_kind("mutex"),
            Awaited::Thread(_) => of_kind("thread"),
            Awaited::Gil => of_kind("gil"),
        });
        let frame = |frame: &'a DumpFrame| FrameJson {
            name: &frame.name,
            module: &frame.module,
            file: frame.file.as_deref(),
            line: frame.line,
            offset: frame.offset,
            guessed: frame.is_guessed,
        };
        let stack = Vec::from_iter(dump.frames_of(thread.stack).map(frame));
        Self {
            host: &thread.host,
            pid: thread.pid,
            rank: thread.rank,
            tid: thread.tid,
            name: &thread.name,
            state: match thread.state {
                ThreadState::Running => "running",
                ThreadState::Blocked => "blocked",
                ThreadState::Stopped => "stopped",
            },
            system_call: thread.system_call.as_deref(),
            waits_for,
            holds_gil: thread.holds_gil,
            whole: dump.stacks[thread.stack].is_whole,
            guessed: stack.iter().any(|frame| frame.guessed),
            stack,
        }
    }
}
