//! Samples and the records around them, laid out as in perf_event_open(2). Pure.

use perf_event_open_sys::bindings as sys;

use super::ring_bytes::{Fields, Words};
use crate::kernel::Attr;

/// What the kernel writes to a [`Sampler`](crate::api::sampler::Sampler)'s buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
// A sample is borrowed and made on the fly, where a box would cost an allocation for each.
#[allow(clippy::large_enum_variant)]
pub enum Record<'a> {
    /// One sample.
    Sample(Sample<'a>),
    /// This many samples were dropped, because the buffer was full.
    Lost(u64),
    /// The kernel has paused sampling, because it came too fast.
    Throttled,
    /// It has resumed.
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
    /// The process.
    pub pid: Option<u32>,
    /// The thread.
    pub tid: Option<u32>,
    /// Nanoseconds on the sampler's [`Clock`](crate::api::sampler::Clock).
    pub time: Option<u64>,
    /// The data address, of a page fault or a breakpoint for example.
    pub address: Option<u64>,
    /// The event's id.
    pub id: Option<u64>,
    /// The id of the event that wrote the sample, where that is an inherited copy.
    pub stream_id: Option<u64>,
    /// The CPU.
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

/// Counts since the sampler was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReadValues<'a> {
    /// For how long the events were wanted.
    pub enabled_ns: u64,
    /// For how long they counted, which is less if they took turns on the PMU.
    pub running_ns: u64,
    /// The sampled event's count, and then the others' in the order in which they were named.
    pub values: Words<'a>,
}

/// Return addresses, innermost first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallChain<'a>(Words<'a>);

impl<'a> CallChain<'a> {
    /// Empty unless the sample was taken in the kernel, and this user may see that.
    pub fn kernel(self) -> Words<'a> {
        self.after(sys::PERF_CONTEXT_KERNEL)
    }

    /// As far as frame pointers lead.
    pub fn user(self) -> Words<'a> {
        self.after(sys::PERF_CONTEXT_USER)
    }

    fn after(self, marker: u64) -> Words<'a> {
        let Some(at) = self.0.iter().position(|word| word == marker) else { return Words::default() };
        let rest = Words(&self.0.0[at + 1..]);
        Words(&rest.0[..rest.iter().take_while(|word| *word < sys::PERF_CONTEXT_MAX).count()])
    }
}

/// Branches, the latest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BranchStack<'a>(Words<'a>);

/// One taken branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Branch {
    /// The branching instruction.
    pub from: u64,
    /// Its target.
    pub to: u64,
    /// Whether it was mispredicted, if the CPU tells.
    pub is_mispredicted: Option<bool>,
    /// Cycles since the branch before it, if the CPU tells.
    pub cycles: Option<u16>,
}

impl<'a> BranchStack<'a> {
    /// The latest first.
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
    /// False for a 32-bit program's.
    pub are_64_bit: bool,
    /// One for each bit of the sampler's mask, from the lowest.
    pub values: Words<'a>,
    mask: u64,
}

impl Registers<'_> {
    /// By its number in the kernel's `asm/perf_regs.h`; on x86-64, 7 is `rsp` and 8 is `rip`.
    pub fn get(self, number: u32) -> Option<u64> {
        let bit = 1_u64.checked_shl(number).filter(|bit| self.mask & bit != 0)?;
        self.values.get((self.mask & (bit - 1)).count_ones() as usize)
    }
}

/// The fields that a sampler was opened with.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Layout {
    pub fields: u64,
    pub registers: u64,
    /// A period that never changes, which the kernel is not asked to repeat in each sample.
    pub fixed_period: Option<u64>,
}

impl Layout {
    pub fn of(attr: &Attr) -> Self {
        Self { fields: attr.sample_type, registers: attr.sample_regs_user, fixed_period: None }
    }
}

impl<'a> Record<'a> {
    /// `None` if the bytes are not a record.
    pub(crate) fn decode(bytes: &'a [u8], layout: Layout) -> Option<Self> {
        let (kind, _, mut fields) = Fields::of_record(bytes)?;
        Some(match kind {
            sys::PERF_RECORD_SAMPLE => Self::Sample(sample(fields, layout)?),
            sys::PERF_RECORD_LOST => Self::Lost(fields.u64().and_then(|_id| fields.u64())?),
            sys::PERF_RECORD_LOST_SAMPLES => Self::Lost(fields.u64()?),
            sys::PERF_RECORD_THROTTLE => Self::Throttled,
            sys::PERF_RECORD_UNTHROTTLE => Self::Unthrottled,
            other => Self::Other(other, fields.0),
        })
    }
}

fn sample(mut fields: Fields<'_>, layout: Layout) -> Option<Sample<'_>> {
    macro_rules! field {
        ($name:ident, $value:expr) => {
            if layout.fields & u64::from(sys::$name) != 0 { Some($value) } else { None }
        };
    }
    let ip = field!(PERF_SAMPLE_IP, fields.u64()?);
    let (pid, tid) = field!(PERF_SAMPLE_TID, (fields.u32()?, fields.u32()?)).unzip();
    // These are evaluated in the order in which they are written, which is the kernel's.
    Some(Sample {
        ip,
        pid,
        tid,
        time: field!(PERF_SAMPLE_TIME, fields.u64()?),
        address: field!(PERF_SAMPLE_ADDR, fields.u64()?).filter(|address| *address != 0),
        id: field!(PERF_SAMPLE_ID, fields.u64()?),
        stream_id: field!(PERF_SAMPLE_STREAM_ID, fields.u64()?),
        cpu: field!(PERF_SAMPLE_CPU, (fields.u32()?, fields.u32()?).0),
        period: field!(PERF_SAMPLE_PERIOD, fields.u64()?).or(layout.fixed_period),
        read: field!(PERF_SAMPLE_READ, {
            let count = fields.u64()?;
            ReadValues { enabled_ns: fields.u64()?, running_ns: fields.u64()?, values: fields.words(count)? }
        }),
        call_chain: field!(
            PERF_SAMPLE_CALLCHAIN,
            CallChain(fields.u64().and_then(|count| fields.words(count))?)
        ),
        // An event that has no data of its own gives four bytes of padding.
        raw: field!(PERF_SAMPLE_RAW, fields.u32().and_then(|length| fields.bytes(length.into()))?)
            .filter(|raw| *raw != [0; 4]),
        branch_stack: field!(
            PERF_SAMPLE_BRANCH_STACK,
            BranchStack(fields.u64().and_then(|count| fields.words(count.checked_mul(3)?))?)
        ),
        registers: field!(PERF_SAMPLE_REGS_USER, registers(&mut fields, layout.registers)?).flatten(),
        user_stack: field!(PERF_SAMPLE_STACK_USER, stack(&mut fields)?).filter(|stack| !stack.is_empty()),
    })
}

/// A kernel thread has none.
fn registers<'a>(fields: &mut Fields<'a>, mask: u64) -> Option<Option<Registers<'a>>> {
    Some(match fields.u64()? {
        0 => None,
        abi => Some(Registers {
            are_64_bit: abi == u64::from(sys::PERF_SAMPLE_REGS_ABI_64),
            values: fields.words(mask.count_ones().into())?,
            mask,
        }),
    })
}

fn stack<'a>(fields: &mut Fields<'a>) -> Option<&'a [u8]> {
    let room = fields.u64().and_then(|length| fields.bytes(length))?;
    if room.is_empty() { Some(room) } else { room.get(..usize::try_from(fields.u64()?).ok()?) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Few machines can record branches, so these come from the manual.
    #[test]
    fn reads_a_branch_stack_between_its_neighbours() {
        let fields = sys::PERF_SAMPLE_RAW | sys::PERF_SAMPLE_BRANCH_STACK | sys::PERF_SAMPLE_REGS_USER;
        let head = [sys::PERF_RECORD_SAMPLE, 0, 4, 0xabcd].map(u32::to_ne_bytes);
        let rest = [2, 0x10, 0x20, 1 | 37 << 4, 0x30, 0x40, 0, 2, 77, 88].map(u64::to_ne_bytes);
        let bytes = [head.as_flattened(), rest.as_flattened()].concat();
        let layout = Layout { fields: fields.into(), registers: 0b1_1000_0000, fixed_period: None };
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
