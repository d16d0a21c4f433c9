//! Reads the stacks of the blocked threads at random moments, which needs no privilege.

use std::time::Duration;

use perftap_common::clock;
use perftap_common::random::Random;

use super::accounting::OffCpuAccounts;
use super::waits::{Evidence, ROUND_INTERVAL_NS, WaitStack};
use crate::perf::record::Task;
use crate::proc::system_call::Unread;
use crate::sources::blocked::BlockedReader;
use crate::sources::context::Context;
use crate::sources::context::stacks::Stacks;
use crate::sources::source::delay_until;

/// The rings are not drained meanwhile, so long waits are read for only this long at a time.
const LONG_WAITS_BUDGET_NS: u64 = 8_000_000;
/// Short waits never stop coming, so this bounds the agent's share of a CPU.
const SHORT_WAITS_BUDGET_NS: u64 = 1_000_000;

pub struct Rounds {
    pub reader: BlockedReader,
    next_round_ns: u64,
    random: Random,
}

impl Rounds {
    pub fn new(reader: BlockedReader) -> Self {
        Self { reader, next_round_ns: 0, random: Random::seeded_by_clock() }
    }

    /// Reads the stacks that are due, just after a pass over the rings. Returns the delay until the next call.
    pub fn poll(&mut self, accounts: &mut OffCpuAccounts, context: &mut Context) -> Duration {
        let now_ns = context.drained_until_ns;
        let is_round = now_ns >= self.next_round_ns;
        let (mut long, mut short) = (Vec::new(), Vec::new());
        for (task, waits) in accounts.waits() {
            waits.resolve_probe(now_ns);
            // A wait that is older than the measurement may be about to end, and cannot count as a short one.
            let is_long = |since_ns| since_ns <= context.start_ns || since_ns + ROUND_INTERVAL_NS < now_ns;
            let needs_probe = is_round && waits.meet_round();
            if needs_probe {
                // This counts the meeting even if the budget does not reach the thread.
                waits.set_probe(now_ns, Evidence::None);
            }
            if waits.unread_since_ns().is_some_and(is_long) {
                long.push((task, waits));
            } else if needs_probe {
                short.push((task, waits));
            }
        }
        if is_round {
            // Rounds must not fall in step with a loop of the job, and no thread may always come last.
            self.next_round_ns = now_ns + ROUND_INTERVAL_NS / 2 + self.random.below(ROUND_INTERVAL_NS);
            let first = self.random.below(short.len() as u64) as usize;
            short.rotate_left(first);
        }
        if (!long.is_empty() || !short.is_empty()) && context.events.has_new_filter() {
            self.reader.may_read = false;
        }
        let Some(stacks) = &mut context.stacks else { return Duration::MAX };
        let deadline_ns = clock::monotonic_ns() + SHORT_WAITS_BUDGET_NS;
        for (task, waits) in short {
            let began_ns = clock::monotonic_ns();
            if began_ns > deadline_ns {
                break;
            }
            waits.set_probe(began_ns, self.read(task, stacks));
        }
        let (deadline_ns, mut is_behind) = (clock::monotonic_ns() + LONG_WAITS_BUDGET_NS, false);
        for (task, waits) in long {
            is_behind = clock::monotonic_ns() > deadline_ns;
            if is_behind {
                break;
            }
            waits.set_evidence(self.read(task, stacks));
        }
        if is_behind { Duration::from_millis(1) } else { delay_until(self.next_round_ns) }
    }

    fn read(&mut self, task: Task, stacks: &mut Stacks) -> Evidence {
        match self.reader.read(task, stacks) {
            Ok(blocked) => {
                let stack = WaitStack { stack: blocked.stack, is_for_gil: blocked.waits_for_gil };
                Evidence::Read { stack, read_ns: blocked.read_ns }
            }
            Err(Unread::Running) => Evidence::Woken { read_ns: clock::monotonic_ns() },
            Err(Unread::Refused | Unread::Ended) => Evidence::Unreadable,
        }
    }
}
