//! Removes a schedule's old windows, once one that this agent has fired has closed on all agents.

use perftap_common::clock;
use perftap_common::control::{Result, Retention, Slot};
use perftap_common::recording::WindowNumber;

use super::Watch;

/// For how long our answer waits for the other agents, so that whoever hears that the window has
/// closed finds the old ones gone.
const ANSWER_TIMEOUT_NS: u64 = 1_000_000_000;

/// Answers wake only controllers, so we look for them this often.
const LOOK_INTERVAL_NS: u64 = 2_000_000;

/// While an agent is stopped no window closes on all, so only this many are waited for.
const MAX_AWAITED: usize = 4;

/// A window that this agent has fired for a schedule with `--keep`.
pub struct Fired {
    retention: Retention,
    /// The sequence number of the first state in which we saw it closed, and when that was.
    closed: Option<(u32, u64)>,
    /// Kept here, because an agent's slot forgets a failure at the next window.
    has_failed: bool,
}

impl Fired {
    pub fn window(&self) -> WindowNumber {
        self.retention.window
    }

    fn note_failures<'a>(&mut self, slots: impl Iterator<Item = &'a Slot>) {
        let mut failures = slots.filter_map(|slot| slot.failure.as_ref());
        self.has_failed |= failures.any(|(window, _)| *window == self.retention.window);
    }
}

impl Watch<'_> {
    pub(super) fn await_window(&mut self, retention: Retention) {
        if self.fired.len() == MAX_AWAITED {
            self.fired.remove(0);
        }
        self.fired.push(Fired { retention, closed: None, has_failed: false });
    }

    /// Needs the board's current state in the seat, and this agent's own file closed. An agent that
    /// `is_leaving` cannot wait for the others, and goes by their files alone.
    pub(super) fn remove_old_windows(&mut self, is_leaving: bool) -> Result<()> {
        let seat = &self.seat;
        let open = seat.wanted.order.as_ref().map(|order| order.window).filter(|_| !is_leaving);
        if self.fired.iter().all(|fired| Some(fired.window()) == open) {
            return Ok(());
        }
        let others = seat.board.members_where(|slot| slot.process != seat.slot.process)?;
        self.fired.retain_mut(|fired| {
            if Some(fired.window()) == open {
                return true;
            }
            let (sequence, _) = *fired.closed.get_or_insert((seat.wanted.sequence, clock::monotonic_ns()));
            fired.note_failures(others.iter().map(|member| &member.slot).chain([&seat.slot]));
            let is_closed = is_leaving
                || others.iter().all(|other| !other.is_live() || other.slot.has_carried_out(sequence));
            if is_closed {
                seat.board.apply_retention(&fired.retention, &seat.output, fired.has_failed);
            }
            !is_closed
        });
        Ok(())
    }

    /// When to look at the other agents again, for as long as our answer waits for them.
    pub(super) fn retention_due_ns(&self) -> Option<u64> {
        let (_, closed_ns) = self.fired.last()?.closed?;
        let now_ns = clock::monotonic_ns();
        (self.seat.wanted.order.is_none() && now_ns < closed_ns + ANSWER_TIMEOUT_NS)
            .then_some(now_ns + LOOK_INTERVAL_NS)
    }
}
