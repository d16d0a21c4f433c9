//! Decodes samples with any choice of fields, as perf_event_open(2) lays them out.
//!
//! The types here are public, as part of `perftap_agent::sampler`. This file does no I/O.

use perf_event_open_sys::bindings as sys;

use super::ring_bytes::{FieldReader, RecordParts, Words};
use crate::kernel::Attr;

/// What the kernel writes to a [`Sampler`](crate::Sampler)'s buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
// Boxing the large variant would cost an allocation for each sample.
#[allow(clippy::large_enum_variant)]
pub enum Record<'a> {
    /// One sample.
    Sample(Sample<'a>),
    /// This many samples were dropped, because the buffer was full.
    Lost(u64),
    /// The kernel has paused sampling, because samples came too fast.
    Throttled,
    /// The kernel has resumed sampling.
    Unthrottled,
    /// Any other record, with its `PERF_RECORD_` type and its body.
    Other(u32, &'a [u8]),
}

/// One sample. A field is `None` if it was not asked for, or the kernel had none to give.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample<'a> {
    /// The instruction pointer.
    pub ip: Option<u64>,
    /// Whether the PMU vouches that `ip` is the very instruction that caused the event, as it may for a
    /// precise event.
    pub is_exact_ip: bool,
    /// The id of the process.
    pub pid: Option<u32>,
    /// The id of the thread.
    pub tid: Option<u32>,
    /// The time in nanoseconds, on the sampler's [`Clock`](crate::sampler::Clock).
    pub time: Option<u64>,
    /// The data address, of a page fault or a breakpoint for example.
    pub address: Option<u64>,
    /// The event's id.
    pub id: Option<u64>,
    /// The id of the event that wrote the sample, where that is an inherited copy.
    pub stream_id: Option<u64>,
    /// The CPU on which the sample was taken.
    pub cpu: Option<u32>,
    /// How many events the sample stands for.
    pub period: Option<u64>,
    /// The counts of the sampled event, and of those that are read with it.
    pub read: Option<ReadValues<'a>>,
    /// The kernel's walk of the stack.
    pub call_chain: Option<CallChain<'a>>,
    /// The event's own data, such as a tracepoint's fields.
    pub raw: Option<&'a [u8]>,
    /// The latest branches that the CPU took.
    pub branch_stack: Option<BranchStack<'a>>,
    /// The registers in user space.
    pub registers: Option<Registers<'a>>,
    /// The user stack, from the stack pointer up.
    pub user_stack: Option<&'a [u8]>,
}

/// The counts since the sampler was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReadValues<'a> {
    /// The time for which the events were enabled.
    pub enabled_ns: u64,
    /// The time for which they counted, which is less if they were multiplexed on the PMU.
    pub running_ns: u64,
    /// The sampled event's count, and then the others' in the order in which they were named.
    pub values: Words<'a>,
}

/// The return addresses that the kernel found, innermost first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallChain<'a>(Words<'a>);

impl<'a> CallChain<'a> {
    /// Returns the kernel's frames. There are none unless the sample was taken in the kernel, and this
    /// user may see the kernel.
    pub fn kernel(self) -> Words<'a> {
        self.after(sys::PERF_CONTEXT_KERNEL)
    }

    /// Returns the user frames, as far as frame pointers lead.
    pub fn user(self) -> Words<'a> {
        self.after(sys::PERF_CONTEXT_USER)
    }

    /// Returns the addresses between a `PERF_CONTEXT_*` marker and the next marker.
    fn after(self, marker: u64) -> Words<'a> {
        let Some(index) = self.0.iter().position(|word| word == marker) else { return Words::default() };
        let rest = Words(&self.0.0[index + 1..]);
        Words(&rest.0[..rest.iter().take_while(|word| *word < sys::PERF_CONTEXT_MAX).count()])
    }
}

/// The branches that the CPU recorded, the latest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BranchStack<'a>(Words<'a>);

/// One taken branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Branch {
    /// The address of the branch instruction.
    pub from: u64,
    /// The address of its target.
    pub to: u64,
    /// Whether it was mispredicted, if the CPU tells.
    pub is_mispredicted: Option<bool>,
    /// The cycles since the branch before it, if the CPU tells.
    pub cycles: Option<u16>,
}

impl<'a> BranchStack<'a> {
    /// Returns the branches, the latest first.
    pub fn iter(self) -> impl ExactSizeIterator<Item = Branch> + use<'a> {
        self.0.0.as_chunks::<3>().0.iter().map(|entry| {
            let [from, to, flags] = entry.map(u64::from_ne_bytes);
            Branch {
                from,
                to,
                is_mispredicted: (flags & 0b11 != 0).then_some(flags & 1 != 0),
                cycles: Some((flags >> 4) as u16).filter(|cycles| *cycles > 0),
            }
        })
    }
}

/// A thread's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registers<'a> {
    /// This is false for the registers of a 32-bit program.
    pub are_64_bit: bool,
    /// A value for each bit of the sampler's mask, beginning with the lowest bit.
    pub values: Words<'a>,
    mask: u64,
}

impl Registers<'_> {
    /// Returns a register by its number in the kernel's `asm/perf_regs.h`. On x86-64, 7 is `rsp` and 8
    /// is `rip`.
    pub fn get(self, number: u32) -> Option<u64> {
        let bit = 1_u64.checked_shl(number).filter(|bit| self.mask & bit != 0)?;
        self.values.get((self.mask & (bit - 1)).count_ones() as usize)
    }
}

/// The fields that a sampler was opened with.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SampleLayout {
    /// The event's `sample_type`.
    pub fields: u64,
    /// The event's `sample_regs_user`.
    pub registers: u64,
    /// A period that never changes, which the kernel is not asked to repeat in each sample.
    pub fixed_period: Option<u64>,
}

impl SampleLayout {
    pub fn of(attr: &Attr) -> Self {
        Self { fields: attr.sample_type, registers: attr.sample_regs_user, fixed_period: None }
    }
}

impl<'a> Record<'a> {
    /// Returns `None` if the bytes are not a well-formed record.
    pub(crate) fn decode(bytes: &'a [u8], layout: SampleLayout) -> Option<Self> {
        let RecordParts { kind, misc, mut body } = RecordParts::of(bytes)?;
        Some(match kind {
            sys::PERF_RECORD_SAMPLE => {
                let is_exact_ip = misc & sys::PERF_RECORD_MISC_EXACT_IP != 0;
                Self::Sample(Sample { is_exact_ip, ..read_sample(body, layout)? })
            }
            sys::PERF_RECORD_LOST => Self::Lost(body.u64().and_then(|_id| body.u64())?),
            sys::PERF_RECORD_LOST_SAMPLES => Self::Lost(body.u64()?),
            sys::PERF_RECORD_THROTTLE => Self::Throttled,
            sys::PERF_RECORD_UNTHROTTLE => Self::Unthrottled,
            other => Self::Other(other, body.0),
        })
    }
}

fn read_sample(mut body: FieldReader<'_>, layout: SampleLayout) -> Option<Sample<'_>> {
    // This reads a field only if the layout has it.
    macro_rules! field {
        ($name:ident, $value:expr) => {
            if layout.fields & u64::from(sys::$name) != 0 { Some($value) } else { None }
        };
    }
    let ip = field!(PERF_SAMPLE_IP, body.u64()?);
    let (pid, tid) = field!(PERF_SAMPLE_TID, (body.u32()?, body.u32()?)).unzip();
    // The fields are evaluated in the order in which they are written, which is the kernel's.
    Some(Sample {
        ip,
        is_exact_ip: false,
        pid,
        tid,
        time: field!(PERF_SAMPLE_TIME, body.u64()?),
        address: field!(PERF_SAMPLE_ADDR, body.u64()?).filter(|address| *address != 0),
        id: field!(PERF_SAMPLE_ID, body.u64()?),
        stream_id: field!(PERF_SAMPLE_STREAM_ID, body.u64()?),
        cpu: field!(PERF_SAMPLE_CPU, (body.u32()?, body.u32()?).0),
        period: field!(PERF_SAMPLE_PERIOD, body.u64()?).or(layout.fixed_period),
        read: field!(PERF_SAMPLE_READ, {
            let count = body.u64()?;
            ReadValues { enabled_ns: body.u64()?, running_ns: body.u64()?, values: body.words(count)? }
        }),
        call_chain: field!(PERF_SAMPLE_CALLCHAIN, CallChain(body.u64().and_then(|count| body.words(count))?)),
        // An event that has no data of its own gives four bytes of padding.
        raw: field!(PERF_SAMPLE_RAW, body.u32().and_then(|length| body.bytes(length.into()))?)
            .filter(|raw| *raw != [0; 4]),
        branch_stack: field!(
            PERF_SAMPLE_BRANCH_STACK,
            BranchStack(body.u64().and_then(|count| body.words(count.checked_mul(3)?))?)
        ),
        registers: field!(PERF_SAMPLE_REGS_USER, read_registers(&mut body, layout.registers)?)
            .filter(|registers| registers.mask != 0),
        user_stack: field!(PERF_SAMPLE_STACK_USER, read_stack(&mut body)?).filter(|stack| !stack.is_empty()),
    })
}

/// Reads the user registers. A kernel thread has none, and then the result has an empty mask.
fn read_registers<'a>(body: &mut FieldReader<'a>, mask: u64) -> Option<Registers<'a>> {
    let abi = body.u64()?;
    let mask = if abi == u64::from(sys::PERF_SAMPLE_REGS_ABI_NONE) { 0 } else { mask };
    let values = body.words(mask.count_ones().into())?;
    Some(Registers { are_64_bit: abi == u64::from(sys::PERF_SAMPLE_REGS_ABI_64), values, mask })
}

/// Reads the user stack. The kernel writes the size reserved, that many bytes, and then the size it filled.
fn read_stack<'a>(body: &mut FieldReader<'a>) -> Option<&'a [u8]> {
    let reserved = body.u64().and_then(|length| body.bytes(length))?;
    if reserved.is_empty() { Some(reserved) } else { reserved.get(..usize::try_from(body.u64()?).ok()?) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Few machines can record branches, so the bytes are built as perf_event_open(2) describes them.
    #[test]
    fn reads_a_branch_stack_between_its_neighbours() {
        let fields = sys::PERF_SAMPLE_RAW | sys::PERF_SAMPLE_BRANCH_STACK | sys::PERF_SAMPLE_REGS_USER;
        let head = [sys::PERF_RECORD_SAMPLE, 0, 4, 0xabcd].map(u32::to_ne_bytes);
        let rest = [2, 0x10, 0x20, 1 | 37 << 4, 0x30, 0x40, 0, 2, 77, 88].map(u64::to_ne_bytes);
        let bytes = [head.as_flattened(), rest.as_flattened()].concat();
        let layout = SampleLayout { fields: fields.into(), registers: 0b1_1000_0000, fixed_period: None };
        let Some(Record::Sample(sample)) = Record::decode(&bytes, layout) else { panic!() };
        let branches: Vec<Branch> = sample.branch_stack.unwrap().iter().collect();
        assert_eq!(
            branches,
            [
                Branch { from: 0x10, to: 0x20, is_mispredicted: Some(true), cycles: Some(37) },
                Branch { from: 0x30, to: 0x40, is_mispredicted: None, cycles: None }
            ]
        );
        assert_eq!(sample.raw, Some(&0xabcd_u32.to_ne_bytes()[..]));
        assert_eq!([6, 7, 8, 64].map(|n| sample.registers.unwrap().get(n)), [None, Some(77), Some(88), None]);
        assert_eq!((sample.ip, sample.time, sample.user_stack), (None, None, None));
    }
}
