//! The state machine that follows the board's schedule: it watches the clock or the trigger, fires the
//! schedule, and keeps a probe open for as long as that is needed.
//!
//! The state has two independent parts, [`TriggerState`] and [`ProbeState`]. Both start afresh with each
//! schedule. A new kind of [`Trigger`] does not compile until [`TriggerState`] handles it.

use perftap_common::condition::Condition;
use perftap_common::control::{Schedule, ScheduleState, Trigger};

use super::step::{Action, BoardCall, Call, Coverage, CoveringAgent, Inputs, ProbePlan};

/// A window is ordered this long before its time, so that the agents can arm it and begin punctually.
const ORDER_LEAD_NS: u64 = 100_000_000;

/// What this agent has seen of the schedule's trigger.
#[derive(Debug)]
enum TriggerState {
    /// There is no trigger, so only the clock can fire the schedule.
    Clock,
    Condition {
        condition: Condition,
        /// Since when the condition has held without a break.
        holding_since_ns: Option<u64>,
        /// How often the schedule had fired when the condition last did not hold. The condition can fire
        /// it only while that is still so, which gives one window for one stall.
        fired_when_clear: u32,
    },
    Region {
        name: String,
        entries: u64,
        /// How often the schedule had fired when the counting of entries began, if it has begun.
        fired_when_set: Option<u32>,
    },
}

#[deny(clippy::wildcard_enum_match_arm)]
impl TriggerState {
    fn new(trigger: Option<&Trigger>) -> Self {
        match trigger.cloned() {
            None => Self::Clock,
            Some(Trigger::Condition(condition)) => {
                Self::Condition { condition, holding_since_ns: None, fired_when_clear: 0 }
            }
            Some(Trigger::Region { name, entries }) => Self::Region { name, entries, fired_when_set: None },
        }
    }

    /// Returns the condition whose counters the probe has to measure.
    fn condition(&self) -> Option<&Condition> {
        match self {
            Self::Condition { condition, .. } => Some(condition),
            Self::Clock | Self::Region { .. } => None,
        }
    }

    /// Returns when the clock fires the schedule, or when the watching of its trigger begins. Nothing is
    /// due while a window is open.
    fn due_ns(&self, schedule: &Schedule, inputs: Inputs<'_>) -> Option<u64> {
        if inputs.wanted.begun_order().is_some() {
            return None;
        }
        match schedule.state() {
            ScheduleState::Exhausted => None,
            ScheduleState::AwaitingTime { due_ns } if schedule.is_flight_recorder() => Some(due_ns),
            ScheduleState::AwaitingTime { due_ns } => Some(due_ns.saturating_sub(ORDER_LEAD_NS)),
            ScheduleState::AwaitingTrigger { from_ns, .. } => match self {
                Self::Region { fired_when_set, .. } => {
                    (*fired_when_set != Some(schedule.fired)).then_some(from_ns)
                }
                // A condition is tested whenever the probe is read, and needs no timer of its own.
                Self::Clock | Self::Condition { .. } => None,
            },
        }
    }

    fn is_due(&self, schedule: &Schedule, inputs: Inputs<'_>) -> bool {
        self.due_ns(schedule, inputs).is_some_and(|due_ns| inputs.now_ns >= due_ns)
    }

    /// Begins to watch a trigger whose time has come.
    fn start_watching(&mut self, schedule: &Schedule, inputs: Inputs<'_>, actions: &mut Vec<Action>) {
        let is_due = self.is_due(schedule, inputs);
        match self {
            Self::Region { name, entries, fired_when_set } if is_due => {
                *fired_when_set = Some(schedule.fired);
                actions.push(Action::SetRegionTrigger { name: name.clone(), entries: *entries });
            }
            Self::Clock | Self::Condition { .. } | Self::Region { .. } => {}
        }
    }

    /// Returns the call that fires the schedule, or that finds out whether to.
    fn poll(&mut self, schedule: &Schedule, findings: TickFindings, inputs: Inputs<'_>) -> Option<Call> {
        let is_watched = matches!(schedule.state(), ScheduleState::AwaitingTrigger { from_ns, .. } if inputs.now_ns >= from_ns);
        match self {
            Self::Clock => self.is_due(schedule, inputs).then(|| fire(schedule)),
            Self::Condition { condition, .. } => {
                (is_watched && findings.has_new_counts).then(|| Call::TestCondition(condition.clone()))
            }
            Self::Region { fired_when_set, .. } => {
                if !is_watched || !findings.is_region_reached || *fired_when_set != Some(schedule.fired) {
                    return None;
                }
                // If an open window is in the way of the firing, the entries are counted again.
                *fired_when_set = None;
                Some(fire(schedule))
            }
        }
    }

    /// Forgets how long a condition has held.
    fn interrupt(&mut self) {
        match self {
            Self::Condition { holding_since_ns, .. } => *holding_since_ns = None,
            Self::Clock | Self::Region { .. } => {}
        }
    }
}

/// What a tick has found that a trigger may be waiting for.
#[derive(Clone, Copy)]
struct TickFindings {
    has_new_counts: bool,
    is_region_reached: bool,
}

#[derive(Clone, Copy, Debug)]
enum ProbeState {
    /// The schedule needs no probe, a window is in its way, or it has not been opened yet.
    Closed,
    /// The probe measures all that the schedule needs from this agent.
    Full { last_read_ns: u64 },
    /// The agent of an ancestor records this rank, so the probe measures only what the condition needs.
    ConditionOnly { last_read_ns: u64 },
    /// The probe has failed, or another agent measures the whole CPUs.
    Unavailable,
}

#[derive(Debug)]
pub struct ScheduleMachine {
    /// The schedule that `trigger` and `probe` belong to.
    schedule_id: Option<u64>,
    trigger: TriggerState,
    probe: ProbeState,
    covering_agent: Option<CoveringAgent>,
    /// The latest snapshot that the agent has seen, whether or not it had anything to save.
    last_snapshot_id: u64,
    read_interval_ns: u64,
}

impl ScheduleMachine {
    pub fn new(read_interval_ns: u64) -> Self {
        Self {
            schedule_id: None,
            trigger: TriggerState::Clock,
            probe: ProbeState::Closed,
            covering_agent: None,
            last_snapshot_id: 0,
            read_interval_ns,
        }
    }

    pub fn covering_agent(&self) -> Option<CoveringAgent> {
        self.covering_agent
    }

    pub fn next_wake_ns(&self, inputs: Inputs<'_>) -> Option<u64> {
        let due_ns = self.trigger.due_ns(inputs.wanted.schedule.as_ref()?, inputs);
        let next_read_ns = self.last_read_ns().map(|last_read_ns| last_read_ns + self.read_interval_ns);
        due_ns.into_iter().chain(next_read_ns).min()
    }

    /// Saves a new snapshot, and then closes a probe that is no longer wanted or is in a window's way.
    pub fn on_wanted_read(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) {
        self.covering_agent = None;
        if let Some(snapshot) = &inputs.wanted.snapshot
            && snapshot.id > self.last_snapshot_id
        {
            self.last_snapshot_id = snapshot.id;
            if let ProbeState::Full { .. } = self.probe {
                actions.push(Action::SaveSnapshot(snapshot.clone()));
            }
        }
        self.adopt_schedule(inputs, actions);
        if inputs.wanted.order.is_some() {
            self.close_probe(actions);
            self.trigger.interrupt();
        }
    }

    /// Opens a probe if one is needed, and then begins to watch the trigger. That comes before the
    /// answer, because the answer may let the job start.
    pub fn converge(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) -> Option<Call> {
        let schedule = inputs.wanted.schedule.as_ref()?;
        let needs_probe = inputs.wanted.order.is_none()
            && (schedule.is_flight_recorder() || self.trigger.condition().is_some());
        let is_decided = matches!(self.probe, ProbeState::Full { .. } | ProbeState::Unavailable)
            || self.covering_agent.is_some();
        if needs_probe && !is_decided {
            return Some(Call::FindCoverage {
                given_ns: schedule.id,
                is_per_cpu: schedule.spec.cpus.is_some(),
            });
        }
        self.trigger.start_watching(schedule, inputs, actions);
        None
    }

    pub fn on_coverage_found(
        &mut self,
        coverage: Coverage,
        inputs: Inputs<'_>,
        actions: &mut Vec<Action>,
    ) -> Option<Call> {
        let schedule = inputs.wanted.schedule.as_ref()?;
        let condition = self.trigger.condition().cloned();
        let (foreign, history_ns) = match coverage {
            Coverage::Own { foreign } => (foreign, schedule.timing.last_ns),
            Coverage::OtherAgentsCpus => {
                self.probe = ProbeState::Unavailable;
                return None;
            }
            Coverage::Ancestor(agent) => {
                self.covering_agent = Some(agent);
                // A rank tests the condition itself, because the launcher above it does not.
                let tests_condition = inputs.slot.rank.is_some() && condition.is_some();
                if !tests_condition || !matches!(self.probe, ProbeState::Closed) {
                    return None;
                }
                (Vec::new(), None)
            }
        };
        self.close_probe(actions);
        let spec = schedule.spec.for_trigger(condition.as_ref(), history_ns.is_some());
        Some(Call::OpenProbe(Box::new(ProbePlan { spec, foreign, history_ns, condition })))
    }

    pub fn on_probe_opened(&mut self, inputs: Inputs<'_>) {
        let last_read_ns = inputs.now_ns;
        self.probe = match self.covering_agent {
            Some(_) => ProbeState::ConditionOnly { last_read_ns },
            None => ProbeState::Full { last_read_ns },
        };
    }

    pub fn on_probe_failed(&mut self, why: String) -> Option<Call> {
        self.probe = ProbeState::Unavailable;
        Some(Call::Board(BoardCall::Abandon { id: self.schedule_id?, why }))
    }

    pub fn on_tick(
        &mut self,
        is_region_reached: bool,
        inputs: Inputs<'_>,
        actions: &mut Vec<Action>,
    ) -> Option<Call> {
        // The first tick comes before the first read of the board. A schedule that is due by then fires
        // here, so that its window is open before the job starts.
        self.adopt_schedule(inputs, actions);
        let schedule = inputs.wanted.schedule.as_ref()?;
        let mut findings = TickFindings { has_new_counts: false, is_region_reached };
        if let ProbeState::Full { last_read_ns } | ProbeState::ConditionOnly { last_read_ns } =
            &mut self.probe
            && inputs.now_ns >= *last_read_ns + self.read_interval_ns
        {
            *last_read_ns = inputs.now_ns;
            actions.push(Action::CheckpointProbe);
            findings.has_new_counts = true;
        }
        self.trigger.start_watching(schedule, inputs, actions);
        self.trigger.poll(schedule, findings, inputs)
    }

    pub fn on_condition_tested(&mut self, holds: bool, interval_ns: u64, inputs: Inputs<'_>) -> Option<Call> {
        let (fired, read_ns) = (inputs.wanted.schedule.as_ref()?.fired, self.last_read_ns()?);
        let TriggerState::Condition { condition, holding_since_ns, fired_when_clear } = &mut self.trigger
        else {
            return None;
        };
        if !holds {
            *holding_since_ns = None;
            *fired_when_clear = fired;
            return None;
        }
        let since_ns = *holding_since_ns.get_or_insert(read_ns.saturating_sub(interval_ns));
        (*fired_when_clear == fired && read_ns - since_ns >= condition.lasting_ns)
            .then_some(Call::CheckLauncher)
    }

    /// Fires on a condition that has held for long enough, unless this process is a launcher.
    pub fn on_launcher_checked(&mut self, is_launcher: bool, inputs: Inputs<'_>) -> Option<Call> {
        if is_launcher {
            self.trigger.interrupt();
            return None;
        }
        inputs.wanted.schedule.as_ref().map(fire)
    }

    /// Starts afresh if the board has another schedule than before, or none.
    fn adopt_schedule(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) {
        let schedule = inputs.wanted.schedule.as_ref();
        let schedule_id = schedule.map(|schedule| schedule.id);
        if schedule_id != self.schedule_id {
            self.schedule_id = schedule_id;
            self.trigger = TriggerState::new(schedule.and_then(|schedule| schedule.timing.trigger.as_ref()));
            self.close_probe(actions);
            actions.push(Action::ClearRegionTrigger);
        }
    }

    fn close_probe(&mut self, actions: &mut Vec<Action>) {
        if self.last_read_ns().is_some() {
            actions.push(Action::CloseProbe);
        }
        self.probe = ProbeState::Closed;
    }

    /// Returns `None` unless a probe is open.
    fn last_read_ns(&self) -> Option<u64> {
        match self.probe {
            ProbeState::Full { last_read_ns } | ProbeState::ConditionOnly { last_read_ns } => {
                Some(last_read_ns)
            }
            ProbeState::Closed | ProbeState::Unavailable => None,
        }
    }
}

fn fire(schedule: &Schedule) -> Call {
    let trigger = schedule.timing.trigger.clone();
    Call::Board(BoardCall::Fire { schedule_id: schedule.id, fired: schedule.fired, trigger })
}
