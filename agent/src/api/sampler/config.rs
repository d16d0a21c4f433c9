//! What a sampler samples, and the checks on those settings.

use perf_event_open_sys::bindings as sys;
use perftap_common::event::{self, Event};
use perftap_common::spec::{self, DEFAULT_RATE, Rate, Spec};

use crate::api::error::Error;
use crate::api::event_names;
use crate::kernel::{Kernel, Linux};
use crate::perf::registers::REGISTER_MASK;

const MAX_BUFFER_BYTES: usize = 1 << 30;

/// A field that each [`Sample`](super::Sample) can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Field {
    /// The instruction pointer.
    Ip,
    /// The ids of the process and the thread.
    Tid,
    /// The time, on the sampler's [`Clock`].
    Time,
    /// The data address, of a page fault or a breakpoint for example.
    Address,
    /// The event's id.
    Id,
    /// The id of the event that wrote the sample, which differs for an inherited copy.
    StreamId,
    /// The CPU on which the sample was taken.
    Cpu,
    /// The number of events that the sample stands for.
    Period,
    /// The counts of the sampled event, and of those added with [`also_read`](super::Options::also_read).
    Read,
    /// The return addresses that the kernel finds by following frame pointers.
    CallChain,
    /// The event's own data, such as a tracepoint's fields.
    Raw,
    /// The latest branches taken. This needs a hardware event, and a CPU that records branches.
    BranchStack,
    /// The user-space registers that [`register_mask`](super::Options::register_mask) chooses.
    Registers,
    /// A copy of the user stack, whose size [`stack_bytes`](super::Options::stack_bytes) sets.
    UserStack,
}

impl Field {
    /// Returns the field's bit in `perf_event_attr::sample_type`.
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

/// The clock of a sample's time, as in clock_gettime(2). Hardware events accept only the first two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clock {
    /// `CLOCK_MONOTONIC`.
    Monotonic,
    /// `CLOCK_MONOTONIC_RAW`.
    MonotonicRaw,
    /// `CLOCK_REALTIME`.
    Realtime,
    /// `CLOCK_BOOTTIME`.
    Boottime,
    /// `CLOCK_TAI`.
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
pub enum SampleTarget {
    OpeningThread,
    Thread(u32),
    Cpu(u32),
}

/// The settings behind [`Options`](super::Options), whose methods describe them.
#[derive(Clone, Debug)]
pub struct SamplerConfig {
    /// The sampled event, followed by those that are read with it.
    pub events: Vec<String>,
    pub rate: Rate,
    pub target: SampleTarget,
    pub clock: Clock,
    /// The [`Field::bit`] of each chosen field.
    pub field_bits: u64,
    pub register_mask: u64,
    pub stack_bytes: u32,
    pub buffer_bytes: usize,
    pub batch_samples: u32,
    pub signal: Option<i32>,
}

impl SamplerConfig {
    /// Returns the default settings for sampling `event`.
    pub fn new(event: &str) -> Self {
        Self {
            events: vec![event.into()],
            rate: DEFAULT_RATE,
            target: SampleTarget::OpeningThread,
            clock: Clock::Monotonic,
            field_bits: Field::Ip.bit() | Field::Tid.bit() | Field::Time.bit() | Field::Period.bit(),
            register_mask: REGISTER_MASK,
            stack_bytes: 8192,
            buffer_bytes: 256 * 1024,
            batch_samples: 1,
            signal: None,
        }
    }

    /// Parses the events, and applies what the sampled event's own spelling asks for: the other members of
    /// its group, its `period` or `freq`, and the counts of `:S`. Afterwards `self.events` has a name for each.
    pub fn parse_events(&mut self) -> Result<Vec<Event>, Error> {
        let mut events = event::parse_list(&self.events[0])?;
        let Event { group, modifiers, rate, .. } = events[0];
        if events.len() == 1 {
            events = event_names::parse(&self.events)?;
        } else if modifiers.reads_group && group.is_some() && events.iter().all(|event| event.group == group)
        {
            let also_read = self.events.split_off(1);
            self.events = events.iter().map(|event| event.name.clone()).collect();
            if !also_read.is_empty() {
                events.extend(event_names::parse(&also_read)?);
                self.events.extend(also_read);
            }
        } else {
            let message = "a sampler samples one event; name one, or have others read with it, as in {a,b}:S";
            return Err(Error::UnknownEvent(message.into()));
        }
        self.rate = rate.unwrap_or(self.rate);
        if modifiers.reads_group {
            self.field_bits |= Field::Read.bit();
        }
        for event in &mut events {
            // The sampler makes its own group, and fills its own samples.
            event.group = None;
            event.modifiers.reads_group = false;
        }
        Ok(events)
    }

    pub fn has(&self, field: Field) -> bool {
        self.field_bits & field.bit() != 0
    }

    /// Checks the settings, and expresses them as the [`Spec`] of a window, from which events are planned.
    pub fn to_spec(&self, mut events: Vec<Event>) -> Result<Spec, Error> {
        self.check_rate()?;
        let invalid = |message: &str| Err(Error::Setting(message.into()));
        if self.buffer_bytes > MAX_BUFFER_BYTES {
            return invalid("a sampler's buffer has at most 1 GiB; ask for less");
        }
        if self.batch_samples == 0 {
            return invalid("a batch has at least one sample; ask for 1 or more");
        }
        if self.has(Field::Registers) && self.register_mask == 0 {
            return invalid("no register is chosen; give a register_mask");
        }
        if self.signal.is_some_and(|signal| !(1..=libc::SIGRTMAX()).contains(&signal)) {
            return invalid("there is no such signal; give one such as SIGIO");
        }
        let stack_bytes = spec::parse_stack_bytes(&self.stack_bytes.to_string())
            .map_err(|error| Error::Setting(error.to_string()))?;
        Ok(Spec {
            sample_event: events.remove(0),
            counters: events,
            rate: Some(self.rate),
            stack_bytes,
            ..Spec::default()
        })
    }

    fn check_rate(&self) -> Result<(), Error> {
        let limit = (&Linux as &dyn Kernel)
            .sysctl("perf_event_max_sample_rate")
            .map_or(u64::MAX, |limit| limit as u64);
        match self.rate {
            Rate::Hertz(hertz) if (1..=limit).contains(&hertz) => Ok(()),
            Rate::Hertz(hertz) => Err(Error::Setting(format!(
                "{hertz} is not a frequency; give 1 to {limit}, which is kernel.perf_event_max_sample_rate"
            ))),
            Rate::Period(period) => match spec::parse_period(&period.to_string()) {
                Ok(_) => Ok(()),
                Err(error) => Err(Error::Setting(error.to_string())),
            },
        }
    }
}
