//! A schedule is a start that waits for a time or a trigger, perhaps many times over.
//!
//! The board holds the schedule, so no controller has to stay. Any agent may *fire* it, which orders a
//! window or, for a flight recorder, a snapshot. The order of the fields here is part of the protocol.

use serde::{Deserialize, Serialize};

use super::trigger::Trigger;
use crate::condition::Condition;
use crate::recording::WindowNumber;
use crate::recording::frame::ClockOffset;
use crate::spec::Spec;

/// When a schedule fires, and how often.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    /// The time of the next firing, on the monotonic clock. A trigger is watched from this time on.
    pub due_ns: Option<u64>,
    /// The interval between two firings by the clock.
    pub every_ns: Option<u64>,
    pub trigger: Option<Trigger>,
    /// The number of firings, or `None` for no limit.
    pub count: Option<u32>,
    /// The number of the schedule's whole windows that stay on disk, or `None` for all.
    pub keep: Option<u32>,
    /// The length of a flight recorder's history. A firing then saves that history, and opens no window.
    pub last_ns: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    /// The time at which the schedule was given, on the monotonic clock. It also identifies the schedule.
    pub id: u64,
    pub timing: Timing,
    /// The number of firings so far.
    pub fired: u32,
    pub label: Option<String>,
    pub spec: Spec,
    pub duration_ns: Option<u64>,
    pub clock: Option<ClockOffset>,
    /// The number of the next window that the clock opens, if several nodes must agree on it.
    pub(super) next_window: Option<WindowNumber>,
    /// With `--keep`, the schedule's windows that were on disk at the last firing, oldest first.
    pub(super) kept: Vec<WindowNumber>,
}

/// What the firings of a schedule do. A session can have one schedule of each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScheduleKind {
    /// Each firing opens a window.
    Windows,
    /// Each firing saves a snapshot.
    FlightRecorder,
}

impl ScheduleKind {
    pub const ALL: [Self; 2] = [Self::Windows, Self::FlightRecorder];

    pub fn other(self) -> Self {
        match self {
            Self::Windows => Self::FlightRecorder,
            Self::FlightRecorder => Self::Windows,
        }
    }
}

impl Timing {
    pub fn kind(&self) -> ScheduleKind {
        if self.last_ns.is_some() { ScheduleKind::FlightRecorder } else { ScheduleKind::Windows }
    }
}

/// What a schedule waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScheduleState<'a> {
    /// The schedule fires at this time.
    AwaitingTime { due_ns: u64 },
    /// The schedule fires when an agent sees the trigger, but not before `from_ns`.
    AwaitingTrigger { trigger: &'a Trigger, from_ns: u64 },
    /// The schedule will not fire again. Only a flight recorder stays on the board in this state, for
    /// `perftap snapshot` to save.
    Exhausted,
}

/// The outcome of [`Schedule::advance`].
#[derive(Debug, PartialEq)]
pub(super) struct Firing {
    pub begins_ns: u64,
    /// The number that the window must have, if several nodes must agree on it.
    pub window: Option<WindowNumber>,
}

impl Schedule {
    pub fn state(&self) -> ScheduleState<'_> {
        if self.timing.count.is_some_and(|count| self.fired >= count) {
            return ScheduleState::Exhausted;
        }
        match (&self.timing.trigger, self.timing.due_ns) {
            (Some(trigger), due_ns) => {
                ScheduleState::AwaitingTrigger { trigger, from_ns: due_ns.unwrap_or(0) }
            }
            (None, Some(due_ns)) => ScheduleState::AwaitingTime { due_ns },
            (None, None) => ScheduleState::Exhausted,
        }
    }

    pub fn can_fire(&self) -> bool {
        !matches!(self.state(), ScheduleState::Exhausted)
    }

    pub fn kind(&self) -> ScheduleKind {
        self.timing.kind()
    }

    pub fn is_flight_recorder(&self) -> bool {
        self.kind() == ScheduleKind::FlightRecorder
    }

    /// Returns the condition of `--when`.
    pub fn condition(&self) -> Option<&Condition> {
        if let Some(Trigger::Condition(condition)) = &self.timing.trigger { Some(condition) } else { None }
    }

    /// Counts a firing, and moves on to the next time. Times that have long passed, as while the job
    /// was stopped, are skipped together with their window numbers.
    pub(super) fn advance(&mut self, now_ns: u64) -> Firing {
        let due_ns = match self.state() {
            ScheduleState::AwaitingTime { due_ns } => Some(due_ns),
            ScheduleState::AwaitingTrigger { .. } | ScheduleState::Exhausted => None,
        };
        self.fired = self.fired.saturating_add(1);
        let Some(mut begins_ns) = due_ns else { return Firing { begins_ns: now_ns, window: None } };
        let mut window = self.next_window;
        if let Some(every_ns) = self.timing.every_ns.filter(|every_ns| *every_ns > 0) {
            let missed = now_ns.saturating_sub(begins_ns) / every_ns;
            begins_ns += missed * every_ns;
            window = window.map(|window| WindowNumber(window.0.saturating_add(missed as u32)));
            self.timing.due_ns = Some(begins_ns.saturating_add(every_ns));
        }
        self.next_window = window.map(|window| WindowNumber(window.0.saturating_add(1)));
        Firing { begins_ns, window }
    }
}

/// A snapshot tells the agents to save their flight recorders' history as one window.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The time at which it was asked for, on the monotonic clock. It also identifies the snapshot.
    pub id: u64,
    pub window: WindowNumber,
    pub label: Option<String>,
    /// The trigger that has fired, and the process in which it did.
    pub cause: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(timing: Timing) -> Schedule {
        Schedule {
            id: 1,
            timing,
            fired: 0,
            label: None,
            spec: Spec::default(),
            duration_ns: None,
            clock: None,
            next_window: Some(WindowNumber(1)),
            kept: Vec::new(),
        }
    }

    #[test]
    fn a_stopped_job_gets_one_late_window_with_the_number_of_its_time() {
        let mut schedule =
            schedule(Timing { due_ns: Some(100), every_ns: Some(10), count: Some(2), ..Timing::default() });
        assert_eq!(schedule.advance(95), Firing { begins_ns: 100, window: Some(WindowNumber(1)) });
        assert_eq!(schedule.state(), ScheduleState::AwaitingTime { due_ns: 110 });
        assert_eq!(schedule.advance(145), Firing { begins_ns: 140, window: Some(WindowNumber(5)) });
        assert_eq!(schedule.state(), ScheduleState::Exhausted);
    }

    #[test]
    fn a_time_beside_a_trigger_only_delays_the_watching() {
        let trigger = Trigger::Region { name: "step".into(), entries: 1 };
        let mut schedule =
            schedule(Timing { due_ns: Some(100), trigger: Some(trigger.clone()), ..Timing::default() });
        assert_eq!(schedule.advance(500), Firing { begins_ns: 500, window: None });
        assert_eq!(schedule.state(), ScheduleState::AwaitingTrigger { trigger: &trigger, from_ns: 100 });
    }
}
