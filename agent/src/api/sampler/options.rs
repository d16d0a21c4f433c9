//! What a sampler samples, and how.

use perf_event_open_sys::bindings as sys;
use perftap_common::spec::{DEFAULT_RATE, Rate};

use crate::perf::registers::REGISTER_MASK;

/// A field that samples can have. See [`Sample`](super::Sample).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Field {
    Ip,
    /// Gives both `pid` and `tid`.
    Tid,
    Time,
    Address,
    Id,
    StreamId,
    Cpu,
    Period,
    Read,
    CallChain,
    Raw,
    /// Needs a hardware event, and a CPU that records branches.
    BranchStack,
    Registers,
    UserStack,
}

impl Field {
    pub(super) fn bit(self) -> u64 {
        u64::from(match self {
            Self::Ip => sys::PERF_SAMPLE_IP,
            Self::Tid => sys::PERF_SAMPLE_TID,
            Self::Time => sys::PERF_SAMPLE_TIME,
            Self::Address => sys::PERF_SAMPLE_ADDR,
            Self::Id => sys::PERF_SAMPLE_ID,
            Self::StreamId => sys::PERF_SAMPLE_STREAM_ID,
            Self::Cpu => sys::PERF_SAMPLE_CPU,
            Self::Period => sys::PERF_SAMPLE_PERIOD,
            Self::Read => sys::PERF_SAMPLE_READ,
            Self::CallChain => sys::PERF_SAMPLE_CALLCHAIN,
            Self::Raw => sys::PERF_SAMPLE_RAW,
            Self::BranchStack => sys::PERF_SAMPLE_BRANCH_STACK,
            Self::Registers => sys::PERF_SAMPLE_REGS_USER,
            Self::UserStack => sys::PERF_SAMPLE_STACK_USER,
        })
    }
}

/// The clock of a sample's time, as in clock_gettime(2). Hardware events take only the first two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Clock {
    Monotonic,
    MonotonicRaw,
    Realtime,
    Boottime,
    Tai,
}

impl Clock {
    pub(super) fn id(self) -> libc::clockid_t {
        match self {
            Self::Monotonic => libc::CLOCK_MONOTONIC,
            Self::MonotonicRaw => libc::CLOCK_MONOTONIC_RAW,
            Self::Realtime => libc::CLOCK_REALTIME,
            Self::Boottime => libc::CLOCK_BOOTTIME,
            Self::Tai => libc::CLOCK_TAI,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Target {
    OpeningThread,
    Thread(u32),
    Cpu(u32),
}

/// The settings of a [`Sampler`](super::Sampler) that is yet to be opened.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    /// The sampled event, and those that are read with it.
    pub(super) events: Vec<String>,
    pub(super) rate: Rate,
    pub(super) target: Target,
    pub(super) clock: Clock,
    pub(super) fields: u64,
    pub(super) registers: u64,
    pub(super) stack_bytes: u32,
    pub(super) buffer_bytes: usize,
    pub(super) batch: u32,
    pub(super) signal: Option<i32>,
}

impl Options {
    pub(super) fn new(event: &str) -> Self {
        let options = Self {
            events: vec![event.into()],
            rate: DEFAULT_RATE,
            target: Target::OpeningThread,
            clock: Clock::Monotonic,
            fields: 0,
            registers: REGISTER_MASK,
            stack_bytes: 8192,
            buffer_bytes: 256 * 1024,
            batch: 1,
            signal: None,
        };
        options.fields(&[Field::Ip, Field::Tid, Field::Time, Field::Period])
    }

    /// Samples for each second that the thread runs. By default 999.
    pub fn frequency(self, hertz: u64) -> Self {
        Self { rate: Rate::Hertz(hertz), ..self }
    }

    /// A sample for every so many events, instead.
    pub fn period(self, events: u64) -> Self {
        Self { rate: Rate::Period(events), ..self }
    }

    /// The thread to sample, by its id. By default the one that opens the sampler.
    pub fn thread(self, tid: u32) -> Self {
        Self { target: Target::Thread(tid), ..self }
    }

    /// Samples whatever runs on one CPU, instead. That needs the privileges of `perftap start -C`.
    pub fn cpu(self, cpu: u32) -> Self {
        Self { target: Target::Cpu(cpu), ..self }
    }

    /// By default [`Clock::Monotonic`].
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// The fields of each sample. By default the instruction pointer, thread, time and period.
    pub fn fields(self, fields: &[Field]) -> Self {
        Self { fields: fields.iter().fold(0, |bits, field| bits | field.bit()), ..self }
    }

    /// Another event for [`Field::Read`] to give the count of.
    pub fn also_read(mut self, event: &str) -> Self {
        self.events.push(event.into());
        self
    }

    /// For [`Field::Registers`]: a bit for each number in `asm/perf_regs.h`. On x86-64 the default is
    /// the general registers and `rip`; elsewhere there is none.
    pub fn register_mask(self, registers: u64) -> Self {
        Self { registers, ..self }
    }

    /// For [`Field::UserStack`]: how much to copy, up to 64 KiB. By default 8 KiB.
    pub fn stack_bytes(self, stack_bytes: u32) -> Self {
        Self { stack_bytes, ..self }
    }

    /// Rounded up to a power of two, and counted as locked memory. By default 256 KiB.
    pub fn buffer_bytes(self, buffer_bytes: usize) -> Self {
        Self { buffer_bytes, ..self }
    }

    /// How many samples make the sampler readable. By default 1. A half-full buffer does too.
    pub fn batch(self, samples: u32) -> Self {
        Self { batch: samples, ..self }
    }

    /// Announces each batch by this signal to the thread that opens the sampler, in place of its
    /// descriptor. The caller handles or blocks the signal; it is sent by a thread of the sampler's.
    pub fn signal(self, number: i32) -> Self {
        Self { signal: Some(number), ..self }
    }
}
