//! Decodes the records that the events of `kernel::attr` write. Pure: it sees only bytes.

use perf_event_open_sys::bindings as sys;
use perftap_common::process::{Pid, Tid};

use super::code::Address;

const HEADER_BYTES: usize = 8;

/// The optional fields that a sampler was opened with.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub period: bool,
    /// With registers comes a copy of the stack.
    pub registers: usize,
}

impl Layout {
    pub fn of(attr: &sys::perf_event_attr) -> Self {
        Self {
            period: attr.sample_type & u64::from(sys::PERF_SAMPLE_PERIOD) != 0,
            registers: attr.sample_regs_user.count_ones() as usize,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    Switched { task: Task, out: bool },
    Lost(u64),
    Throttled,
    Other,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Sample<'a> {
    pub task: Task,
    pub period: u64,
    /// The kernel's own walk, innermost first: through the kernel, and by frame pointer.
    pub kernel_chain: Words<'a>,
    pub user_chain: Words<'a>,
    /// Empty unless the thread has a 64-bit user side.
    pub registers: Words<'a>,
    pub stack: &'a [u8],
}

/// Native-endian 64-bit words, in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Words<'a>(pub &'a [[u8; 8]]);

impl Words<'_> {
    pub fn iter(self) -> impl Iterator<Item = u64> + Clone {
        self.0.iter().copied().map(u64::from_ne_bytes)
    }
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(length).ok()?)
    }

    fn u32(&mut self) -> Option<u32> {
        self.bytes(4)?.try_into().ok().map(u32::from_ne_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.bytes(8)?.try_into().ok().map(u64::from_ne_bytes)
    }

    fn words(&mut self, count: u64) -> Option<Words<'a>> {
        Some(Words(self.bytes(count.checked_mul(8)?)?.as_chunks().0))
    }

    fn task(&mut self) -> Option<Task> {
        Some(Task { pid: Pid(self.u32()?), tid: Tid(self.u32()?) })
    }

    fn text(&self) -> Option<&'a [u8]> {
        Some(&self.0[..self.0.iter().position(|byte| *byte == 0)?])
    }
}

impl<'a> Record<'a> {
    /// `None` if the bytes are not a record.
    pub fn decode(bytes: &'a [u8], layout: Layout) -> Option<Self> {
        let mut fields = Fields(bytes);
        let kind = fields.u32()?;
        let misc = u32::from(u16::from_ne_bytes(*fields.bytes(4)?.first_chunk()?));
        Some(match kind {
            sys::PERF_RECORD_SAMPLE => Self::Sample(sample(fields, layout)?),
            sys::PERF_RECORD_MMAP2 => {
                let pid = fields.task()?.pid;
                let (start, length, offset) = (Address(fields.u64()?), fields.u64()?, fields.u64()?);
                let (_device, inode) = (fields.u64()?, fields.u64()?);
                let _generation_and_flags = fields.bytes(16)?;
                Self::Mapped { pid, start, length, offset, inode, path: fields.text()? }
            }
            sys::PERF_RECORD_COMM => Self::Named {
                task: fields.task()?,
                name: fields.text()?,
                by_exec: misc & sys::PERF_RECORD_MISC_COMM_EXEC != 0,
            },
            sys::PERF_RECORD_FORK | sys::PERF_RECORD_EXIT => {
                let (pid, creator_pid) = (Pid(fields.u32()?), Pid(fields.u32()?));
                let task = Task { pid, tid: Tid(fields.u32()?) };
                let creator = Task { pid: creator_pid, tid: Tid(fields.u32()?) };
                if kind == sys::PERF_RECORD_FORK { Self::Born { task, creator } } else { Self::Died(task) }
            }
            sys::PERF_RECORD_SWITCH => {
                Self::Switched { task: fields.task()?, out: misc & sys::PERF_RECORD_MISC_SWITCH_OUT != 0 }
            }
            sys::PERF_RECORD_LOST => Self::Lost(fields.u64().and_then(|_id| fields.u64())?),
            sys::PERF_RECORD_LOST_SAMPLES => Self::Lost(fields.u64()?),
            sys::PERF_RECORD_THROTTLE => Self::Throttled,
            _ => Self::Other,
        })
    }
}

fn sample(mut fields: Fields<'_>, layout: Layout) -> Option<Sample<'_>> {
    let task = fields.task()?;
    let _time = fields.u64()?;
    let period = if layout.period { fields.u64()? } else { 0 };
    let chain = fields.u64().and_then(|length| fields.words(length))?;
    let (mut registers, mut stack) = (Words::default(), &[][..]);
    if layout.registers > 0 {
        let abi = fields.u64()?;
        let words = fields.words(if abi == 0 { 0 } else { layout.registers as u64 })?;
        if abi == u64::from(sys::PERF_SAMPLE_REGS_ABI_64) {
            registers = words;
        }
        let room = fields.u64().and_then(|length| fields.bytes(length))?;
        if !room.is_empty() {
            stack = room.get(..usize::try_from(fields.u64()?).ok()?)?;
        }
    }
    let kernel_chain = context(chain, sys::PERF_CONTEXT_KERNEL);
    Some(Sample {
        task,
        period,
        kernel_chain,
        user_chain: context(chain, sys::PERF_CONTEXT_USER),
        registers,
        stack,
    })
}

/// The addresses between `marker` and the next marker.
fn context(chain: Words<'_>, marker: u64) -> Words<'_> {
    let Some(at) = chain.iter().position(|word| word == marker) else { return Words::default() };
    let rest = Words(&chain.0[at + 1..]);
    Words(&rest.0[..rest.iter().take_while(|word| *word < sys::PERF_CONTEXT_MAX).count()])
}

/// The records that wait in a ring, whose bytes may wrap from its end to its start.
#[derive(Clone, Copy)]
pub struct Backlog<'a>(pub [&'a [u8]; 2]);

/// Enough of a record to put it in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Front {
    pub time_ns: u64,
    pub length: usize,
}

impl<'a> Backlog<'a> {
    /// Records are aligned to words, so a word never wraps.
    fn word(self, at: usize) -> Option<[u8; 8]> {
        let [first, second] = self.0;
        at.checked_sub(first.len())
            .map_or_else(|| first.get(at..), |at| second.get(at..))?
            .first_chunk()
            .copied()
    }

    /// `None` if no whole record is waiting.
    pub fn front(self) -> Option<Front> {
        let [k0, k1, k2, k3, _, _, l0, l1] = self.word(0)?;
        let length = usize::from(u16::from_ne_bytes([l0, l1]));
        // A sample has its time after its thread; every other record ends with it.
        let is_sample = u32::from_ne_bytes([k0, k1, k2, k3]) == sys::PERF_RECORD_SAMPLE;
        let last_word = length.checked_sub(8).filter(|at| *at >= HEADER_BYTES + 8 && at % 8 == 0)?;
        let ending = self.word(last_word)?;
        let time = if is_sample { self.word(HEADER_BYTES + 8)? } else { ending };
        Some(Front { time_ns: u64::from_ne_bytes(time), length })
    }

    /// The bytes of the record that [`Backlog::front`] found, copied only if they wrap.
    pub fn bytes(self, front: Front, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let [first, second] = self.0;
        first.get(..front.length).unwrap_or_else(|| {
            scratch.clear();
            scratch.extend_from_slice(first);
            scratch.extend_from_slice(&second[..front.length - first.len()]);
            scratch
        })
    }
}
