//! Decodes the records that a window's events write, into the form that the agent uses.
//!
//! The layouts are those that `kernel::attr` asks for. This file does no I/O.

use perf_event_open_sys::bindings as sys;
use perftap_common::process::{Pid, Tid};

use super::raw_record::{self, SampleLayout};
use super::ring_bytes::{Backlog, FieldReader, RecordParts, Words};
use crate::proc::Address;

/// A thread, with the process that it is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Task {
    pub pid: Pid,
    pub tid: Tid,
}

/// The device and the inode of a mapped file. On an overlay or on btrfs, `stat` gives another device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FileNumber {
    pub major: u32,
    pub minor: u32,
    pub inode: u64,
}

/// A record from a window's ring. The variants are named after perf's `PERF_RECORD_*` types.
#[derive(Debug, PartialEq, Eq)]
pub enum PerfRecord<'a> {
    Sample(PerfSample<'a>),
    /// A process has made an executable mapping of `path`, from `offset` in that file.
    Mmap {
        pid: Pid,
        start: Address,
        length: u64,
        offset: u64,
        file: FileNumber,
        path: &'a [u8],
    },
    /// A thread has a new name, either by `exec` or by setting it.
    Comm {
        task: Task,
        name: &'a [u8],
        by_exec: bool,
    },
    /// `creator` has created a thread or a process.
    Fork {
        task: Task,
        creator: Task,
    },
    /// A thread has exited.
    Exit(Task),
    /// A thread has left a CPU if `out` is true, and otherwise has got one.
    Switch {
        task: Task,
        out: bool,
        is_preempted: bool,
    },
    /// The kernel has dropped this many records, because the ring was full.
    Lost(u64),
    /// The kernel has paused sampling, because samples came too fast.
    Throttle,
    Other,
}

/// A sample as the kernel took it, before unwinding. It borrows from its ring.
#[derive(Debug, PartialEq, Eq)]
pub struct PerfSample<'a> {
    pub task: Task,
    /// The period that the kernel reports, or 0 if it was not asked to.
    pub period: u64,
    /// The id of the event that took the sample. It is present only if that event's period is varied.
    pub event_id: Option<u64>,
    /// The kernel's call chain through its own code, innermost first.
    pub kernel_chain: Words<'a>,
    /// The kernel's walk of the user stack by frame pointer, innermost first.
    pub user_chain: Words<'a>,
    /// The user registers. There are none for a kernel thread or a 32-bit program.
    pub registers: Words<'a>,
    /// The copy of the user stack, from the stack pointer upwards.
    pub stack: &'a [u8],
}

impl<'a> PerfRecord<'a> {
    /// Returns `None` if the bytes are not a well-formed record.
    pub fn decode(bytes: &'a [u8], layout: SampleLayout) -> Option<Self> {
        let RecordParts { kind, misc, mut body } = RecordParts::of(bytes)?;
        Some(match kind {
            sys::PERF_RECORD_MMAP2 => {
                let pid = read_task(&mut body)?.pid;
                let (start, length, offset) = (Address(body.u64()?), body.u64()?, body.u64()?);
                let file = FileNumber { major: body.u32()?, minor: body.u32()?, inode: body.u64()? };
                let _generation_and_flags = body.bytes(16)?;
                Self::Mmap { pid, start, length, offset, file, path: body.c_string()? }
            }
            sys::PERF_RECORD_COMM => Self::Comm {
                task: read_task(&mut body)?,
                name: body.c_string()?,
                by_exec: misc & sys::PERF_RECORD_MISC_COMM_EXEC != 0,
            },
            sys::PERF_RECORD_FORK | sys::PERF_RECORD_EXIT => {
                let (pid, creator_pid) = (Pid(body.u32()?), Pid(body.u32()?));
                let task = Task { pid, tid: Tid(body.u32()?) };
                let creator = Task { pid: creator_pid, tid: Tid(body.u32()?) };
                if kind == sys::PERF_RECORD_FORK { Self::Fork { task, creator } } else { Self::Exit(task) }
            }
            sys::PERF_RECORD_SWITCH => Self::Switch {
                task: read_task(&mut body)?,
                out: misc & sys::PERF_RECORD_MISC_SWITCH_OUT != 0,
                is_preempted: misc & sys::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT != 0,
            },
            _ => match raw_record::Record::decode(bytes, layout)? {
                raw_record::Record::Sample(sample) => Self::Sample(PerfSample::from_raw(&sample)?),
                raw_record::Record::Lost(count) => Self::Lost(count),
                raw_record::Record::Throttled => Self::Throttle,
                _ => Self::Other,
            },
        })
    }
}

fn read_task(body: &mut FieldReader<'_>) -> Option<Task> {
    Some(Task { pid: Pid(body.u32()?), tid: Tid(body.u32()?) })
}

impl<'a> PerfSample<'a> {
    fn from_raw(sample: &raw_record::Sample<'a>) -> Option<Self> {
        let registers = sample.registers.filter(|registers| registers.are_64_bit);
        Some(Self {
            task: Task { pid: Pid(sample.pid?), tid: Tid(sample.tid?) },
            period: sample.period.unwrap_or(0),
            event_id: sample.stream_id,
            kernel_chain: sample.call_chain?.kernel(),
            user_chain: sample.call_chain?.user(),
            registers: registers.map(|registers| registers.values).unwrap_or_default(),
            stack: sample.user_stack.unwrap_or_default(),
        })
    }
}

/// The time, the CPU and the length of a record, which are enough to put it in order without decoding it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordHeader {
    pub time_ns: u64,
    /// This is `None` unless the layout has `PERF_SAMPLE_CPU`.
    pub cpu: Option<u32>,
    pub length: usize,
}

impl RecordHeader {
    /// Reads the first record of a backlog. Returns `None` if no complete record is there.
    pub fn of(backlog: Backlog<'_>, layout: SampleLayout) -> Option<Self> {
        // A sample has its time after its header and its thread.
        const SAMPLE_TIME_OFFSET: usize = 16;
        let length = backlog.first_length().filter(|length| *length > SAMPLE_TIME_OFFSET)?;
        // The time may be followed by a stream id, and then by a CPU. Every other record ends with these.
        let bytes_of = |field: u32| if layout.fields & u64::from(field) != 0 { 8 } else { 0 };
        let (stream_bytes, cpu_bytes) =
            (bytes_of(sys::PERF_SAMPLE_STREAM_ID), bytes_of(sys::PERF_SAMPLE_CPU));
        let is_sample = backlog.word(0)?.starts_with(&sys::PERF_RECORD_SAMPLE.to_ne_bytes());
        let time_offset = if is_sample { SAMPLE_TIME_OFFSET } else { length - 8 - stream_bytes - cpu_bytes };
        let mut cpu = None;
        if cpu_bytes > 0 {
            cpu = Some(u32::from_ne_bytes(*backlog.word(time_offset + 8 + stream_bytes)?.first_chunk()?));
        }
        Some(Self { time_ns: u64::from_ne_bytes(backlog.word(time_offset)?), cpu, length })
    }
}

/// Returns the threads that take a wanted name in a tracker's backlog, other than by `exec`.
pub fn threads_named(mut backlog: Backlog<'_>, is_wanted: fn(&[u8]) -> bool) -> Vec<Task> {
    let (mut found, mut scratch) = (Vec::new(), Vec::new());
    while let Some(length) = backlog.first_length() {
        if backlog.word(0).is_some_and(|header| header.starts_with(&sys::PERF_RECORD_COMM.to_ne_bytes()))
            && let Some(PerfRecord::Comm { task, name, by_exec: false }) =
                PerfRecord::decode(backlog.bytes(length, &mut scratch), SampleLayout::default())
            && is_wanted(name)
        {
            found.push(task);
        }
        backlog = backlog.skip(length);
    }
    found
}
