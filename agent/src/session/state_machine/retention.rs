//! Decides when `--keep` removes a schedule's older windows from the disk. [`Retention`] decides which.
//!
//! The agent that fires a schedule is responsible for the removal that follows. It waits until every
//! agent has closed the new window, because only then can it tell whether that window is *whole*, which
//! means that every agent has written its file to the end.

use perftap_common::control::{Member, Retention};
use perftap_common::recording::WindowNumber;

use super::step::{Action, BoardCall, Call, Inputs};

/// The agent delays its answer for at most this long while it waits for the others, so that whoever
/// hears that the window has closed finds the old windows gone.
const ANSWER_TIMEOUT_NS: u64 = 1_000_000_000;

/// An answer wakes only controllers, so the agent reads the others' slots at this interval.
const POLL_INTERVAL_NS: u64 = 2_000_000;

/// While one agent hangs, as under SIGSTOP, no window closes on all. So the queue keeps only this many.
const MAX_PENDING: usize = 4;

/// A window that this agent has ordered for a schedule, and whose retention has not been applied yet.
#[derive(Debug)]
struct PendingWindow {
    retention: Retention,
    /// This is `None` while the window is open on this agent.
    closed: Option<Closing>,
    /// Whether any agent has failed in the window. A slot forgets its failure at the next window.
    has_failed: bool,
}

/// The first wanted state in which this agent saw a window closed.
#[derive(Clone, Copy, Debug)]
struct Closing {
    sequence: u32,
    seen_ns: u64,
}

/// The pending windows, oldest first.
#[derive(Debug, Default)]
pub struct RetentionQueue(Vec<PendingWindow>);

impl RetentionQueue {
    pub fn push(&mut self, retention: Retention) {
        if self.0.len() == MAX_PENDING {
            self.0.remove(0);
        }
        self.0.push(PendingWindow { retention, closed: None, has_failed: false });
    }

    /// Drops a window that was refused, because its number may go to another window.
    pub fn forget(&mut self, window: WindowNumber) {
        self.0.retain(|pending| pending.retention.window != window);
    }

    /// Asks for the other agents' slots if a pending window has closed on this agent.
    pub fn check(&self, inputs: Inputs<'_>, is_leaving: bool) -> Option<Call> {
        let open = open_window(inputs, is_leaving);
        let has_closed = self.0.iter().any(|pending| Some(pending.retention.window) != open);
        has_closed.then_some(Call::Board(BoardCall::ReadOthers))
    }

    /// Applies the retention of each window that all agents have closed. An agent that `is_leaving` cannot
    /// wait for the others, and relies on their files alone.
    pub fn on_others_read(
        &mut self,
        others: &[Member],
        is_leaving: bool,
        inputs: Inputs<'_>,
        actions: &mut Vec<Action>,
    ) {
        let open = open_window(inputs, is_leaving);
        for mut pending in std::mem::take(&mut self.0) {
            let window = pending.retention.window;
            if Some(window) != open {
                let closing = *pending
                    .closed
                    .get_or_insert(Closing { sequence: inputs.wanted.sequence, seen_ns: inputs.now_ns });
                let mut slots = others.iter().map(|other| &other.slot).chain([inputs.slot]);
                pending.has_failed |= slots.any(|slot| slot.failure_in(window).is_some());
                let has_closed =
                    |other: &Member| !other.is_live() || other.slot.has_carried_out(closing.sequence);
                if is_leaving || others.iter().all(has_closed) {
                    actions.push(Action::ApplyRetention {
                        retention: pending.retention,
                        has_failed: pending.has_failed,
                    });
                    continue;
                }
            }
            self.0.push(pending);
        }
    }

    /// Returns whether the answer has to wait until the other agents have closed the latest window.
    pub fn delays_answer(&self, inputs: Inputs<'_>) -> bool {
        let closed = self.0.last().and_then(|pending| pending.closed);
        inputs.wanted.order.is_none()
            && closed.is_some_and(|closing| inputs.now_ns < closing.seen_ns + ANSWER_TIMEOUT_NS)
    }

    pub fn next_wake_ns(&self, inputs: Inputs<'_>) -> Option<u64> {
        self.delays_answer(inputs).then_some(inputs.now_ns + POLL_INTERVAL_NS)
    }
}

fn open_window(inputs: Inputs<'_>, is_leaving: bool) -> Option<WindowNumber> {
    inputs.wanted.order.as_ref().map(|order| order.window).filter(|_| !is_leaving)
}
