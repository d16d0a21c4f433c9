//! The records that the events of `kernel::attr` write, as the collector needs them. Pure.

use perf_event_open_sys::bindings as sys;
use perftap_common::process::{Pid, Tid};

use super::raw_record::Layout;
use super::ring_bytes::{Backlog, Fields};
use crate::api::sampler;
use crate::api::sampler::Words;
use crate::code::Address;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Task {
    pub pid: Pid,
    pub tid: Tid,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Record<'a> {
    Sample(Sample<'a>),
    Mapped { pid: Pid, start: Address, length: u64, offset: u64, inode: u64, path: &'a [u8] },
    Named { task: Task, name: &'a [u8], by_exec: bool },
    Born { task: Task, creator: Task },
    Died(Task),
    Switched { task: Task, out: bool, is_preempted: bool },
    Lost(u64),
    Throttled,
    Other,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Sample<'a> {
    pub task: Task,
    pub period: u64,
    /// The id of the event that took it, if its period varies.
    pub event: Option<u64>,
    /// The kernel's own walk, innermost first: through the kernel, and by frame pointer.
    pub kernel_chain: Words<'a>,
    pub user_chain: Words<'a>,
    /// Empty unless the thread has a 64-bit user side.
    pub registers: Words<'a>,
    pub stack: &'a [u8],
}

impl<'a> Record<'a> {
    /// `None` if the bytes are not a record.
    pub fn decode(bytes: &'a [u8], layout: Layout) -> Option<Self> {
        let (kind, misc, mut fields) = Fields::of_record(bytes)?;
        Some(match kind {
            sys::PERF_RECORD_MMAP2 => {
                let pid = task(&mut fields)?.pid;
                let (start, length, offset) = (Address(fields.u64()?), fields.u64()?, fields.u64()?);
                let (_device, inode) = (fields.u64()?, fields.u64()?);
                let _generation_and_flags = fields.bytes(16)?;
                Self::Mapped { pid, start, length, offset, inode, path: fields.text()? }
            }
            sys::PERF_RECORD_COMM => Self::Named {
                task: task(&mut fields)?,
                name: fields.text()?,
                by_exec: misc & sys::PERF_RECORD_MISC_COMM_EXEC != 0,
            },
            sys::PERF_RECORD_FORK | sys::PERF_RECORD_EXIT => {
                let (pid, creator_pid) = (Pid(fields.u32()?), Pid(fields.u32()?));
                let task = Task { pid, tid: Tid(fields.u32()?) };
                let creator = Task { pid: creator_pid, tid: Tid(fields.u32()?) };
                if kind == sys::PERF_RECORD_FORK { Self::Born { task, creator } } else { Self::Died(task) }
            }
            sys::PERF_RECORD_SWITCH => Self::Switched {
                task: task(&mut fields)?,
                out: misc & sys::PERF_RECORD_MISC_SWITCH_OUT != 0,
                is_preempted: misc & sys::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT != 0,
            },
            _ => match sampler::Record::decode(bytes, layout)? {
                sampler::Record::Sample(sample) => Self::Sample(Sample::of(&sample)?),
                sampler::Record::Lost(count) => Self::Lost(count),
                sampler::Record::Throttled => Self::Throttled,
                _ => Self::Other,
            },
        })
    }
}

fn task(fields: &mut Fields<'_>) -> Option<Task> {
    Some(Task { pid: Pid(fields.u32()?), tid: Tid(fields.u32()?) })
}

impl<'a> Sample<'a> {
    fn of(sample: &sampler::Sample<'a>) -> Option<Self> {
        let registers = sample.registers.filter(|registers| registers.are_64_bit);
        Some(Self {
            task: Task { pid: Pid(sample.pid?), tid: Tid(sample.tid?) },
            period: sample.period.unwrap_or(0),
            event: sample.stream_id,
            kernel_chain: sample.call_chain?.kernel(),
            user_chain: sample.call_chain?.user(),
            registers: registers.map(|registers| registers.values).unwrap_or_default(),
            stack: sample.user_stack.unwrap_or_default(),
        })
    }
}

/// Enough of a record to put it in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Front {
    pub time_ns: u64,
    pub length: usize,
}

impl Front {
    /// `None` if no whole record is waiting.
    pub fn of(backlog: Backlog<'_>, layout: Layout) -> Option<Self> {
        const AFTER_HEADER_AND_THREAD: usize = 16;
        let length = backlog.first_length().filter(|length| *length > AFTER_HEADER_AND_THREAD)?;
        // A sample has its time after its thread; every other record ends with it, or with it and an id.
        let from_end = if layout.fields & u64::from(sys::PERF_SAMPLE_STREAM_ID) != 0 { 16 } else { 8 };
        let is_sample = backlog.word(0)?.starts_with(&sys::PERF_RECORD_SAMPLE.to_ne_bytes());
        let time = backlog.word(if is_sample { AFTER_HEADER_AND_THREAD } else { length - from_end })?;
        Some(Self { time_ns: u64::from_ne_bytes(time), length })
    }
}

/// The threads that have taken `name` in the waiting records of a tracker, other than by `exec`.
pub fn threads_named(backlog: Backlog<'_>, name: &str) -> Vec<Task> {
    let (mut found, mut rest, mut scratch) = (Vec::new(), backlog, Vec::new());
    while let Some(length) = rest.first_length() {
        if rest.word(0).is_some_and(|header| header.starts_with(&sys::PERF_RECORD_COMM.to_ne_bytes()))
            && let Some(Record::Named { task, name: taken, by_exec: false }) =
                Record::decode(rest.bytes(length, &mut scratch), Layout::default())
            && taken == name.as_bytes()
        {
            found.push(task);
        }
        let [first, second] = rest.0;
        rest = Backlog(match first.get(length..) {
            Some(after) => [after, second],
            None => [&second[length - first.len()..], &[]],
        });
    }
    found
}
