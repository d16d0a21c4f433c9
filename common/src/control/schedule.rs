//! Windows that open themselves. The board holds what is pending, and any agent may fire it.

use serde::{Deserialize, Serialize};

use crate::condition::Condition;
use crate::recording::WindowNumber;
use crate::recording::frame::ClockOffset;
use crate::spec::Spec;

/// Their numbers are kept on the board.
pub const MAX_KEPT: u32 = 4096;

/// What a start waits for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    /// On the monotonic clock. With a trigger, that is watched from then on.
    pub due_ns: Option<u64>,
    pub every_ns: Option<u64>,
    pub trigger: Option<Trigger>,
    /// How many times it fires; `None` for no end.
    pub count: Option<u32>,
    pub keep: Option<u32>,
    /// How much a flight recorder holds. Firing then saves that, and opens no window.
    pub last_ns: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Trigger {
    When(Condition),
    Region { name: String, entries: u64 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    /// When it was given, on the monotonic clock.
    pub id: u64,
    pub timing: Timing,
    pub fired: u32,
    pub label: Option<String>,
    pub spec: Spec,
    pub duration_ns: Option<u64>,
    pub clock: Option<ClockOffset>,
    /// The number of the next window that a time opens, where nodes must agree on it.
    pub(super) next_window: Option<WindowNumber>,
    /// Its windows that were on disk at the last firing, oldest first, if only so many are kept.
    pub(super) kept: Vec<WindowNumber>,
}

impl Schedule {
    /// False for a flight recorder that only `snapshot` saves.
    pub fn can_fire(&self) -> bool {
        let Timing { due_ns, trigger, count, .. } = &self.timing;
        (due_ns.is_some() || trigger.is_some()) && count.is_none_or(|count| self.fired < count)
    }

    /// When the clock alone will next fire it.
    pub fn due_ns(&self) -> Option<u64> {
        self.timing.due_ns.filter(|_| self.can_fire() && self.timing.trigger.is_none())
    }

    /// Counts a firing, and returns when its window begins and the number that it must have. Times
    /// that have long passed, as while the job was stopped, are left out.
    pub(super) fn advance(&mut self, now_ns: u64) -> (u64, Option<WindowNumber>) {
        let due_ns = self.due_ns();
        self.fired = self.fired.saturating_add(1);
        let Some(mut begins_ns) = due_ns else { return (now_ns, None) };
        let mut window = self.next_window;
        if let Some(every_ns) = self.timing.every_ns.filter(|every_ns| *every_ns > 0) {
            let missed = now_ns.saturating_sub(begins_ns) / every_ns;
            begins_ns += missed * every_ns;
            window = window.map(|window| WindowNumber(window.0.saturating_add(missed as u32)));
            self.timing.due_ns = Some(begins_ns.saturating_add(every_ns));
        }
        self.next_window = window.map(|window| WindowNumber(window.0.saturating_add(1)));
        (begins_ns, window)
    }
}

/// What the flight recorders are to save.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// When it was asked for, on the monotonic clock.
    pub id: u64,
    pub window: WindowNumber,
    pub label: Option<String>,
    /// What has fired, and where.
    pub cause: Option<String>,
}
