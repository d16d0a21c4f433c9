//! The state machine that follows the board's schedules, of which one opens windows and one is a flight recorder.
//!
//! Each has a [`TriggerMachine`], and they share one probe. Two measurements would compete for the PMU and for
//! lockable memory, so the probe makes way for a window. The flight recorder then retains what the window
//! measures, and its condition is tested on that.

use perftap_common::control::{Schedule, ScheduleKind, WantedState};

use super::step::{Action, BoardCall, Call, Coverage, CoveringAgent, Inputs, ProbePlan, ScheduledCondition};
use super::trigger::TriggerMachine;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ProbeState {
    /// The schedules need no probe, a window is in its way, or it has not been opened yet.
    Closed,
    /// The probe measures all that the schedules need from this agent.
    Full,
    /// The agent of an ancestor records this rank, so the probe measures only what the conditions need.
    ConditionOnly,
    /// The probe has failed, or another agent measures the whole CPUs.
    Unavailable,
}

#[derive(Debug)]
pub struct ScheduleMachine {
    windows: TriggerMachine,
    recorder: TriggerMachine,
    /// The schedule that the latest tick was for, and so the one that a reply is about.
    ticked: ScheduleKind,
    probe: ProbeState,
    /// Whether the flight recorder holds anything that this agent has measured, with a probe or in a window.
    has_history: bool,
    /// When the probe or the window in its place was last read.
    last_read_ns: u64,
    covering_agent: Option<CoveringAgent>,
    /// The latest snapshot that the agent has seen, whether or not it had anything to save.
    last_snapshot_id: u64,
    read_interval_ns: u64,
}

impl ScheduleMachine {
    pub fn new(read_interval_ns: u64) -> Self {
        Self {
            windows: TriggerMachine::new(ScheduleKind::Windows),
            recorder: TriggerMachine::new(ScheduleKind::FlightRecorder),
            ticked: ScheduleKind::Windows,
            probe: ProbeState::Closed,
            has_history: false,
            last_read_ns: 0,
            covering_agent: None,
            last_snapshot_id: 0,
            read_interval_ns,
        }
    }

    pub fn covering_agent(&self) -> Option<CoveringAgent> {
        self.covering_agent
    }

    pub fn next_wake_ns(&self, inputs: Inputs<'_>) -> Option<u64> {
        let next_read_ns = self.is_probe_open().then_some(self.last_read_ns + self.read_interval_ns);
        [self.windows.due_ns(inputs), self.recorder.due_ns(inputs), next_read_ns].into_iter().flatten().min()
    }

    /// Saves a new snapshot, and then closes a probe that is no longer wanted or is in a window's way.
    pub fn on_wanted_read(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) {
        self.covering_agent = None;
        if let Some(snapshot) = &inputs.wanted.snapshot
            && snapshot.id > self.last_snapshot_id
        {
            self.last_snapshot_id = snapshot.id;
            if self.has_history {
                actions.push(Action::SaveSnapshot(snapshot.clone()));
            }
        }
        self.adopt_schedules(inputs, actions);
        if inputs.wanted.order.is_some() {
            self.windows.interrupt();
            // A rank that its launcher's agent measures has no window on which to test the recorder's condition.
            if self.probe != ProbeState::ConditionOnly || !self.recorder.has_condition() {
                self.suspend_probe(actions);
            }
        }
    }

    /// Opens a probe if one is needed, and then begins to watch the triggers. That comes before the
    /// answer, because the answer may let the job start.
    pub fn converge(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) -> Option<Call> {
        let is_decided =
            matches!(self.probe, ProbeState::Full | ProbeState::Unavailable) || self.covering_agent.is_some();
        if let Some(schedule) = schedule_of_probe(inputs.wanted)
            && inputs.wanted.order.is_none()
            && !is_decided
        {
            return Some(Call::FindCoverage {
                given_ns: schedule.id,
                is_per_cpu: schedule.spec.cpus.is_some(),
            });
        }
        self.windows.start_watching(inputs, actions);
        self.recorder.start_watching(inputs, actions);
        None
    }

    pub fn on_coverage_found(
        &mut self,
        coverage: Coverage,
        inputs: Inputs<'_>,
        actions: &mut Vec<Action>,
    ) -> Option<Call> {
        let schedule = schedule_of_probe(inputs.wanted)?;
        let (foreign, history_ns) = match coverage {
            Coverage::Own { foreign } => (foreign, schedule.timing.last_ns),
            Coverage::OtherAgentsCpus => {
                self.probe = ProbeState::Unavailable;
                return None;
            }
            Coverage::Ancestor(agent) => {
                self.covering_agent = Some(agent);
                // A rank tests the conditions itself, because the launcher above it does not.
                let has_condition = self.windows.has_condition() || self.recorder.has_condition();
                if inputs.slot.rank.is_none() || !has_condition || self.probe != ProbeState::Closed {
                    return None;
                }
                (Vec::new(), None)
            }
        };
        if history_ns.is_none() || self.is_probe_open() {
            self.close_probe(actions);
        }
        let mut spec = match history_ns {
            Some(_) => schedule.spec.for_window(0),
            None => schedule.spec.without_measurements(),
        };
        let mut conditions = Vec::new();
        for kind in ScheduleKind::ALL {
            if let Some(schedule) = inputs.wanted.schedule(kind)
                && let Some(condition) = schedule.condition()
            {
                spec.add_condition(condition, &schedule.spec);
                conditions
                    .push(ScheduledCondition { schedule_id: schedule.id, condition: condition.clone() });
            }
        }
        Some(Call::OpenProbe(Box::new(ProbePlan { spec, foreign, history_ns, conditions })))
    }

    pub fn on_probe_opened(&mut self, inputs: Inputs<'_>) {
        self.last_read_ns = inputs.now_ns;
        self.probe = if self.covering_agent.is_some() { ProbeState::ConditionOnly } else { ProbeState::Full };
        self.has_history = self.probe == ProbeState::Full && inputs.wanted.flight_recorder().is_some();
    }

    /// Calls off the schedule that is at fault, or else the one that the probe was for.
    pub fn on_probe_failed(
        &mut self,
        schedule_id: Option<u64>,
        why: String,
        inputs: Inputs<'_>,
    ) -> Option<Call> {
        self.probe = ProbeState::Unavailable;
        let id = schedule_id.unwrap_or(schedule_of_probe(inputs.wanted)?.id);
        Some(Call::Board(BoardCall::Abandon { id, why }))
    }

    pub fn on_window_opened(&mut self, inputs: Inputs<'_>) {
        self.has_history |= is_window_retained(inputs.wanted);
    }

    pub fn on_window_flushed(&mut self, inputs: Inputs<'_>) {
        if is_window_retained(inputs.wanted) {
            self.last_read_ns = inputs.now_ns;
            self.recorder.note_new_counts();
        }
    }

    pub fn on_tick(
        &mut self,
        kind: ScheduleKind,
        is_region_reached: bool,
        inputs: Inputs<'_>,
        actions: &mut Vec<Action>,
    ) -> Option<Call> {
        // The first tick comes before the first read of the board. A schedule that is due by then fires
        // here, so that its window is open before the job starts.
        self.adopt_schedules(inputs, actions);
        // Only the first tick of an iteration reads the probe, so that both triggers see the counts at once.
        if kind == ScheduleKind::ALL[0]
            && self.is_probe_open()
            && inputs.now_ns >= self.last_read_ns + self.read_interval_ns
        {
            self.last_read_ns = inputs.now_ns;
            actions.push(Action::CheckpointProbe);
            self.recorder.note_new_counts();
            if inputs.wanted.order.is_none() {
                self.windows.note_new_counts();
            }
        }
        self.ticked = kind;
        let trigger = self.ticked_trigger();
        trigger.start_watching(inputs, actions);
        trigger.poll(is_region_reached, inputs)
    }

    pub fn on_condition_tested(&mut self, holds: bool, interval_ns: u64, inputs: Inputs<'_>) -> Option<Call> {
        let read_ns = self.last_read_ns;
        self.ticked_trigger().on_condition_tested(holds, interval_ns, read_ns, inputs)
    }

    pub fn on_launcher_checked(&mut self, is_launcher: bool, inputs: Inputs<'_>) -> Option<Call> {
        self.ticked_trigger().on_launcher_checked(is_launcher, inputs)
    }

    /// Makes way for another measurement, and keeps a flight recorder's history.
    pub fn suspend_probe(&mut self, actions: &mut Vec<Action>) {
        if self.is_probe_open() {
            actions.push(if self.has_history { Action::SuspendProbe } else { Action::CloseProbe });
        }
        self.probe = ProbeState::Closed;
    }

    fn close_probe(&mut self, actions: &mut Vec<Action>) {
        if std::mem::take(&mut self.has_history) || self.is_probe_open() {
            actions.push(Action::CloseProbe);
        }
        self.probe = ProbeState::Closed;
    }

    fn is_probe_open(&self) -> bool {
        matches!(self.probe, ProbeState::Full | ProbeState::ConditionOnly)
    }

    fn ticked_trigger(&mut self) -> &mut TriggerMachine {
        match self.ticked {
            ScheduleKind::Windows => &mut self.windows,
            ScheduleKind::FlightRecorder => &mut self.recorder,
        }
    }

    /// Takes up any schedule that is new, and closes a probe that was opened for others.
    fn adopt_schedules(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) {
        let had_condition = self.windows.has_condition();
        if self.windows.adopt(inputs, actions) && (had_condition || self.windows.has_condition()) {
            self.suspend_probe(actions);
        }
        if self.recorder.adopt(inputs, actions) {
            self.close_probe(actions);
        }
    }
}

/// Returns the schedule that says what the probe measures, if one is needed.
fn schedule_of_probe(wanted: &WantedState) -> Option<&Schedule> {
    let with_condition =
        wanted.schedule(ScheduleKind::Windows).filter(|schedule| schedule.condition().is_some());
    wanted.flight_recorder().or(with_condition)
}

fn is_window_retained(wanted: &WantedState) -> bool {
    wanted.order.as_ref().is_some_and(|order| wanted.recorder_of(order).is_some())
}
