//! Events, as perf spells them and as the kernel wants them.

mod names;
mod parse;
pub mod pmc;
pub mod pmu;

use perf_event_open_sys::bindings as sys;
use serde::{Deserialize, Serialize};

pub use names::basic;
pub use parse::{Catalog, EventError, MAX_EVENTS, MAX_SETS, parse_event, parse_list, parse_sets};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// What reports call it.
    pub name: String,
    pub code: Code,
    pub level: Level,
    /// Events of one list that have the same number are on the PMU at the same times.
    pub group: Option<u8>,
}

impl Event {
    /// A spelling that reads back as this event with no table, sysfs or libpfm to look in.
    fn spelling(&self) -> String {
        let Code { kind, config, config1, config2, breakpoint_access } = self.code;
        let (name, level) = (&self.name, self.level.modifier());
        format!(
            "{kind}/config={config},config1={config1},config2={config2},bp_type={breakpoint_access},name='{name}'/{level}"
        )
    }
}

/// Spells sets of events so that [`parse_sets`] gives them back.
pub fn spell(sets: &[Vec<Event>]) -> String {
    let spell_group = |events: &[Event]| {
        let members = events.iter().map(Event::spelling).collect::<Vec<_>>().join(",");
        if events[0].group.is_some() { format!("{{{members}}}") } else { members }
    };
    let spell_set = |set: &Vec<Event>| {
        set.chunk_by(|a, b| a.group == b.group).map(spell_group).collect::<Vec<_>>().join(",")
    };
    sets.iter().map(spell_set).collect::<Vec<_>>().join(";")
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

impl Level {
    /// The level of a group's member. As in perf, the group's modifier adds to the member's own.
    fn in_group(self, group: Self) -> Self {
        match (self, group) {
            (level, Self::Permitted) | (Self::Permitted, level) => level,
            (own, group) if own == group => own,
            _ => Self::Both,
        }
    }

    fn modifier(self) -> &'static str {
        match self {
            Self::Permitted => "",
            Self::User => "u",
            Self::Kernel => "k",
            Self::Both => "uk",
        }
    }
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

    /// Whether it may have to take turns with other events.
    pub fn needs_slot(self) -> bool {
        self.needs_pmu() || self.kind >= sys::PERF_TYPE_MAX
    }

    pub fn is_breakpoint(self) -> bool {
        self.kind == sys::PERF_TYPE_BREAKPOINT
    }

    pub fn is_tracepoint(self) -> bool {
        self.kind == sys::PERF_TYPE_TRACEPOINT
    }

    /// The same generic event on one kind of core of a hybrid CPU; `None` if it is not generic.
    pub fn on_core(self, pmu_kind: u32) -> Option<Self> {
        matches!(self.kind, sys::PERF_TYPE_HARDWARE | sys::PERF_TYPE_HW_CACHE)
            .then_some(Self { config: self.config | u64::from(pmu_kind) << sys::PERF_PMU_TYPE_SHIFT, ..self })
    }
}
