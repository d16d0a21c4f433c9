//! Removes a schedule's old windows, once one that this agent has fired has closed on all agents.

use perftap_common::clock;
use perftap_common::control::{Member, Result, Retention};

use super::Watch;

/// For how long our answer waits for the other agents, so that whoever hears that the window has
/// closed finds the old ones gone.
const ANSWER_TIMEOUT_NS: u64 = 1_000_000_000;

/// Answers wake only controllers, so we look for them this often.
const LOOK_INTERVAL_NS: u64 = 2_000_000;

/// A window that this agent has fired for a schedule with `--keep`.
pub struct Fired {
    retention: Retention,
    /// The sequence number of the first state in which we saw it closed, and when that was.
    closed: Option<(u32, u64)>,
}

impl Fired {
    pub fn new(retention: Retention) -> Self {
        Self { retention, closed: None }
    }
}

impl Watch<'_> {
    /// Needs the board's current state in the seat, and this agent's own file closed.
    pub(super) fn remove_old_windows(&mut self) -> Result<()> {
        let Some(fired) = &mut self.fired else { return Ok(()) };
        let wanted = &self.seat.wanted;
        if wanted.order.as_ref().is_some_and(|order| order.window == fired.retention.window) {
            return Ok(());
        }
        let (sequence, _) = *fired.closed.get_or_insert((wanted.sequence, clock::monotonic_ns()));
        let others = self.other_members()?;
        if others.iter().all(|member| !member.is_live() || member.slot.has_carried_out(sequence)) {
            self.apply_retention(&others);
        }
        Ok(())
    }

    /// An agent that leaves cannot wait for the others, so the files alone decide.
    pub(super) fn remove_old_windows_before_leaving(&mut self) {
        if self.fired.is_some()
            && let Ok(others) = self.other_members()
        {
            self.apply_retention(&others);
        }
    }

    /// When to look at the other agents again, for as long as our answer waits for them.
    pub(super) fn retention_due_ns(&self) -> Option<u64> {
        let (_, closed_ns) = self.fired.as_ref()?.closed?;
        let now_ns = clock::monotonic_ns();
        (self.seat.wanted.order.is_none() && now_ns < closed_ns + ANSWER_TIMEOUT_NS)
            .then_some(now_ns + LOOK_INTERVAL_NS)
    }

    fn other_members(&self) -> Result<Vec<Member>> {
        self.seat.board.members_where(|slot| slot.process != self.seat.slot.process)
    }

    fn apply_retention(&mut self, others: &[Member]) {
        let Some(Fired { retention, .. }) = self.fired.take() else { return };
        let mut slots = others.iter().map(|member| &member.slot).chain([&self.seat.slot]);
        let has_failed =
            slots.any(|slot| slot.failure.as_ref().is_some_and(|(window, _)| *window == retention.window));
        retention.apply(&self.seat.output, has_failed);
    }
}
