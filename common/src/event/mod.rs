//! Events, as perf spells them and as the kernel wants them.

mod names;
mod parse;

use perf_event_open_sys::bindings as sys;
use serde::{Deserialize, Serialize};

pub use parse::{EventError, MAX_EVENTS, parse_event, parse_list};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// What reports call it; [`parse_event`] reads it back as the same event.
    pub name: String,
    pub code: Code,
    pub level: Level,
}

/// The fields of `perf_event_attr` that say which event is meant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code {
    pub kind: u32,
    pub config: u64,
    /// Also a breakpoint's address.
    pub config1: u64,
    /// Also a breakpoint's length.
    pub config2: u64,
    pub breakpoint_access: u32,
}

/// Whose code an event is counted in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Level {
    /// The program's, and the kernel's too if this user may see it.
    Permitted,
    User,
    Kernel,
    Both,
}

impl Code {
    pub const TASK_CLOCK: Self = Self::software(sys::PERF_COUNT_SW_TASK_CLOCK);
    pub const CPU_CLOCK: Self = Self::software(sys::PERF_COUNT_SW_CPU_CLOCK);
    pub const PAGE_FAULTS: Self = Self::software(sys::PERF_COUNT_SW_PAGE_FAULTS);
    pub const CONTEXT_SWITCHES: Self = Self::software(sys::PERF_COUNT_SW_CONTEXT_SWITCHES);
    pub const CPU_MIGRATIONS: Self = Self::software(sys::PERF_COUNT_SW_CPU_MIGRATIONS);
    pub const DUMMY: Self = Self::software(sys::PERF_COUNT_SW_DUMMY);

    const fn of(kind: u32, config: u64) -> Self {
        Self { kind, config, config1: 0, config2: 0, breakpoint_access: 0 }
    }

    const fn software(config: u32) -> Self {
        Self::of(sys::PERF_TYPE_SOFTWARE, config as u64)
    }

    const fn hardware(config: u32) -> Self {
        Self::of(sys::PERF_TYPE_HARDWARE, config as u64)
    }

    /// Whether it counts nanoseconds of CPU time.
    pub fn is_clock(self) -> bool {
        self == Self::TASK_CLOCK || self == Self::CPU_CLOCK
    }

    pub fn needs_pmu(self) -> bool {
        matches!(self.kind, sys::PERF_TYPE_HARDWARE | sys::PERF_TYPE_HW_CACHE | sys::PERF_TYPE_RAW)
    }

    pub fn is_breakpoint(self) -> bool {
        self.kind == sys::PERF_TYPE_BREAKPOINT
    }
}
