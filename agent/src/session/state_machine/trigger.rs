//! Watches the clock or the trigger of one schedule, and decides when to fire it.
//!
//! A new kind of [`Trigger`] does not compile until [`TriggerState`] handles it.

use perftap_common::control::{Schedule, ScheduleKind, ScheduleState, Trigger};

use super::step::{Action, BoardCall, Call, Inputs};

/// A window is ordered this long before its time, so that the agents can arm it and begin punctually.
const ORDER_LEAD_NS: u64 = 100_000_000;

/// What this agent has seen of the schedule's trigger.
#[derive(Debug)]
enum TriggerState {
    /// There is no trigger, so only the clock can fire the schedule.
    Clock,
    Condition {
        /// Whether there are counts that the condition has not been tested on.
        has_new_counts: bool,
        /// Since when the condition has held without a break.
        holding_since_ns: Option<u64>,
        /// How often the schedule had fired when the condition last did not hold. The condition can fire
        /// it only while that is still so, which gives one window for one stall.
        fired_when_clear: u32,
    },
    Region {
        /// How often the schedule had fired when the counting of entries began, if it has begun.
        fired_when_set: Option<u32>,
    },
}

/// Follows the board's schedule of one kind, and starts afresh with each new one.
#[derive(Debug)]
pub struct TriggerMachine {
    kind: ScheduleKind,
    /// The schedule that `state` belongs to.
    schedule_id: Option<u64>,
    state: TriggerState,
}

#[deny(clippy::wildcard_enum_match_arm)]
impl TriggerMachine {
    pub fn new(kind: ScheduleKind) -> Self {
        Self { kind, schedule_id: None, state: TriggerState::Clock }
    }

    pub fn has_condition(&self) -> bool {
        matches!(self.state, TriggerState::Condition { .. })
    }

    /// Takes up the board's schedule. Returns whether that is another than before, or none.
    pub fn adopt(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) -> bool {
        let schedule = inputs.wanted.schedule(self.kind);
        let schedule_id = schedule.map(|schedule| schedule.id);
        if std::mem::replace(&mut self.schedule_id, schedule_id) == schedule_id {
            return false;
        }
        if let TriggerState::Region { .. } = self.state {
            actions.push(Action::ClearRegionTrigger);
        }
        self.state = match schedule.and_then(|schedule| schedule.timing.trigger.as_ref()) {
            None => TriggerState::Clock,
            Some(Trigger::Condition(_)) => {
                TriggerState::Condition { has_new_counts: false, holding_since_ns: None, fired_when_clear: 0 }
            }
            Some(Trigger::Region { .. }) => TriggerState::Region { fired_when_set: None },
        };
        true
    }

    /// Returns when the clock fires the schedule, or when the watching of its trigger begins. Nothing is
    /// due while a window is in the way.
    pub fn due_ns(&self, inputs: Inputs<'_>) -> Option<u64> {
        let schedule = inputs.wanted.schedule(self.kind)?;
        if inputs.wanted.window_in_way_of(self.kind).is_some() {
            return None;
        }
        match schedule.state() {
            ScheduleState::Exhausted => None,
            // A flight recorder would miss the time for which a window is armed.
            ScheduleState::AwaitingTime { due_ns } if inputs.wanted.flight_recorder().is_some() => {
                Some(due_ns)
            }
            ScheduleState::AwaitingTime { due_ns } => Some(due_ns.saturating_sub(ORDER_LEAD_NS)),
            ScheduleState::AwaitingTrigger { from_ns, .. } => match self.state {
                TriggerState::Region { fired_when_set } => {
                    (fired_when_set != Some(schedule.fired)).then_some(from_ns)
                }
                // A condition is tested whenever there are new counts, and needs no timer of its own.
                TriggerState::Clock | TriggerState::Condition { .. } => None,
            },
        }
    }

    fn is_due(&self, inputs: Inputs<'_>) -> bool {
        self.due_ns(inputs).is_some_and(|due_ns| inputs.now_ns >= due_ns)
    }

    /// Begins to watch a trigger whose time has come.
    pub fn start_watching(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) {
        if self.is_due(inputs)
            && let Some(schedule) = inputs.wanted.schedule(self.kind)
            && let Some(Trigger::Region { name, entries }) = &schedule.timing.trigger
        {
            self.state = TriggerState::Region { fired_when_set: Some(schedule.fired) };
            actions.push(Action::SetRegionTrigger { name: name.clone(), entries: *entries });
        }
    }

    pub fn note_new_counts(&mut self) {
        if let TriggerState::Condition { has_new_counts, .. } = &mut self.state {
            *has_new_counts = true;
        }
    }

    /// Forgets how long a condition has held, and any counts that it has not been tested on.
    pub fn interrupt(&mut self) {
        if let TriggerState::Condition { has_new_counts, holding_since_ns, .. } = &mut self.state {
            (*has_new_counts, *holding_since_ns) = (false, None);
        }
    }

    /// Returns the call that fires the schedule, or that finds out whether to.
    pub fn poll(&mut self, is_region_reached: bool, inputs: Inputs<'_>) -> Option<Call> {
        let schedule = inputs.wanted.schedule(self.kind)?;
        let is_watched = match schedule.state() {
            ScheduleState::AwaitingTrigger { from_ns, .. } => inputs.now_ns >= from_ns,
            ScheduleState::AwaitingTime { .. } | ScheduleState::Exhausted => false,
        };
        match &mut self.state {
            TriggerState::Clock => self.is_due(inputs).then(|| fire(schedule)),
            TriggerState::Condition { has_new_counts, .. } => {
                let is_testable = std::mem::take(has_new_counts) && is_watched;
                schedule.condition().filter(|_| is_testable).cloned().map(Call::TestCondition)
            }
            TriggerState::Region { fired_when_set } => {
                if !is_watched || !is_region_reached || *fired_when_set != Some(schedule.fired) {
                    return None;
                }
                // If an open window is in the way of the firing, the entries are counted again.
                *fired_when_set = None;
                Some(fire(schedule))
            }
        }
    }

    /// Takes the outcome of a test on the interval of `interval_ns` that ended at `read_ns`.
    pub fn on_condition_tested(
        &mut self,
        holds: bool,
        interval_ns: u64,
        read_ns: u64,
        inputs: Inputs<'_>,
    ) -> Option<Call> {
        let schedule = inputs.wanted.schedule(self.kind)?;
        let TriggerState::Condition { holding_since_ns, fired_when_clear, .. } = &mut self.state else {
            return None;
        };
        if !holds {
            *holding_since_ns = None;
            *fired_when_clear = schedule.fired;
            return None;
        }
        let since_ns = *holding_since_ns.get_or_insert(read_ns.saturating_sub(interval_ns));
        (*fired_when_clear == schedule.fired && read_ns - since_ns >= schedule.condition()?.lasting_ns)
            .then_some(Call::CheckLauncher)
    }

    /// Fires on a condition that has held for long enough, unless this process is a launcher.
    pub fn on_launcher_checked(&mut self, is_launcher: bool, inputs: Inputs<'_>) -> Option<Call> {
        if is_launcher {
            self.interrupt();
            return None;
        }
        inputs.wanted.schedule(self.kind).map(fire)
    }
}

fn fire(schedule: &Schedule) -> Call {
    let trigger = schedule.timing.trigger.clone();
    Call::Board(BoardCall::Fire { schedule_id: schedule.id, fired: schedule.fired, trigger })
}
