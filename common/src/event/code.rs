//! The numbers by which the kernel identifies an event.

use perf_event_open_sys::bindings as sys;
use serde::{Deserialize, Serialize};

/// The fields of `perf_event_attr` that say which event is meant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventCode {
    /// The attribute's `type`: a `PERF_TYPE_*` constant, or the number of a PMU.
    pub kind: u32,
    pub config: u64,
    /// For a breakpoint, this is the address.
    pub config1: u64,
    /// For a breakpoint, this is the length.
    pub config2: u64,
    /// The attribute's `bp_type`.
    pub breakpoint_access: u32,
}

impl EventCode {
    pub const TASK_CLOCK: Self = Self::software(sys::PERF_COUNT_SW_TASK_CLOCK);
    pub const CPU_CLOCK: Self = Self::software(sys::PERF_COUNT_SW_CPU_CLOCK);
    pub const PAGE_FAULTS: Self = Self::software(sys::PERF_COUNT_SW_PAGE_FAULTS);
    pub const CONTEXT_SWITCHES: Self = Self::software(sys::PERF_COUNT_SW_CONTEXT_SWITCHES);
    pub const CPU_MIGRATIONS: Self = Self::software(sys::PERF_COUNT_SW_CPU_MIGRATIONS);
    pub const DUMMY: Self = Self::software(sys::PERF_COUNT_SW_DUMMY);
    pub const CGROUP_SWITCHES: Self = Self::software(sys::PERF_COUNT_SW_CGROUP_SWITCHES);

    pub const fn of(kind: u32, config: u64) -> Self {
        Self { kind, config, config1: 0, config2: 0, breakpoint_access: 0 }
    }

    pub(super) const fn software(config: u32) -> Self {
        Self::of(sys::PERF_TYPE_SOFTWARE, config as u64)
    }

    pub(super) const fn hardware(config: u32) -> Self {
        Self::of(sys::PERF_TYPE_HARDWARE, config as u64)
    }

    /// Whether it counts nanoseconds of CPU time.
    pub fn is_clock(self) -> bool {
        self == Self::TASK_CLOCK || self == Self::CPU_CLOCK
    }

    /// Whether it is a generic or raw hardware event, which the cores' own PMU counts.
    pub fn needs_core_pmu(self) -> bool {
        matches!(self.kind, sys::PERF_TYPE_HARDWARE | sys::PERF_TYPE_HW_CACHE | sys::PERF_TYPE_RAW)
    }

    /// Whether it occupies a counter of some PMU, and so may be multiplexed with other events.
    pub fn needs_pmu_counter(self) -> bool {
        self.needs_core_pmu() || self.kind >= sys::PERF_TYPE_MAX
    }

    pub fn is_breakpoint(self) -> bool {
        self.kind == sys::PERF_TYPE_BREAKPOINT
    }

    pub fn is_tracepoint(self) -> bool {
        self.kind == sys::PERF_TYPE_TRACEPOINT
    }

    fn is_generic(self) -> bool {
        matches!(self.kind, sys::PERF_TYPE_HARDWARE | sys::PERF_TYPE_HW_CACHE)
    }

    /// Returns the PMU of the one kind of core that a generic event has been restricted to.
    pub fn core_kind(self) -> Option<u32> {
        let kind = (self.config >> sys::PERF_PMU_TYPE_SHIFT) as u32;
        (self.is_generic() && kind != 0).then_some(kind)
    }

    /// Returns a generic event without its restriction to one kind of core, and any other as it is.
    pub fn on_any_core(self) -> Self {
        if self.is_generic() { Self { config: self.config & u64::from(u32::MAX), ..self } } else { self }
    }

    /// Returns the same generic event on one kind of core of a hybrid CPU, or `None` if it is not generic.
    pub fn on_core(self, pmu_kind: u32) -> Option<Self> {
        let config = self.on_any_core().config | u64::from(pmu_kind) << sys::PERF_PMU_TYPE_SHIFT;
        self.is_generic().then_some(Self { config, ..self })
    }
}
