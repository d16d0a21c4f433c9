//! Divides one thread's blocked time between the stacks that it blocked in. This file does no I/O.
//!
//! The switch records give each wait's length. Its stack comes from the kernel's sample at the switch, or from a
//! *round*, in which the agent reads all blocked threads. A long wait is certain to meet a round, so its stack gets
//! its exact length. Short ones are sampled: their total is shared out by how many rounds have met each stack.

use perftap_common::recording::frame::Wait;

use crate::sources::context::stacks::InternedStack;

/// The mean time between two rounds.
pub const ROUND_INTERVAL_NS: u64 = 10_000_000;
pub const LONG_WAIT_NS: u64 = 2 * ROUND_INTERVAL_NS;
/// If rounds were missed, one meeting stands for no more than this.
const MAX_NS_PER_MEETING: u64 = 10 * ROUND_INTERVAL_NS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaitStack {
    pub stack: InternedStack,
    pub is_for_gil: bool,
}

/// What is known about the stack of a wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Evidence {
    None,
    /// The kernel has sampled the thread as it blocked.
    Sampled(WaitStack),
    /// The agent has read the thread, which holds only if the wait lasts until `read_ns`.
    Read {
        stack: WaitStack,
        read_ns: u64,
    },
    /// The thread had been woken by `read_ns`. If it had no CPU yet, its time is a wait for one.
    Woken {
        read_ns: u64,
    },
    Unreadable,
}

struct CurrentWait {
    began_ns: u64,
    /// The blocked time that no stack has got yet.
    pending_ns: u64,
    evidence: Evidence,
    /// The number of rounds that have met the wait.
    meetings: u64,
    is_counted: bool,
}

/// A round's read of a thread that may have switched since its latest record. Later records say which wait it has met.
struct Probe {
    began_ns: u64,
    evidence: Evidence,
}

/// What one stack has got since the last checkpoint.
struct StackSums {
    stack: WaitStack,
    count: u64,
    exact_ns: u64,
    /// The number of waits that have ended, of those in `exact_ns`.
    wakeups: u64,
    meetings: u64,
}

#[derive(Default)]
pub struct ThreadWaits {
    current: Option<CurrentWait>,
    probe: Option<Probe>,
    /// Whether a wait that the kernel has not sampled has ended since the last round.
    is_switching: bool,
    stacks: Vec<StackSums>,
    /// The time of the short waits that has not been shared out yet.
    short_ns: u64,
    short_meetings: u64,
    /// The number of short waits, and of all waits, that have ended since the last checkpoint.
    short_wakeups: u64,
    wakeups: u64,
}

/// The waits that a checkpoint reports.
#[derive(Default)]
pub struct Settled {
    pub waits: Vec<Wait>,
    /// Whether any stack's time has ever been estimated from rounds.
    pub has_estimates: bool,
}

impl ThreadWaits {
    /// Begins a wait, unless the thread is in one.
    pub fn begin(&mut self, time_ns: u64, evidence: Evidence) {
        self.current.get_or_insert(CurrentWait {
            began_ns: time_ns,
            pending_ns: 0,
            evidence,
            meetings: 0,
            is_counted: false,
        });
    }

    /// Forgets a wait that the thread turns out not to have been in.
    pub fn cancel(&mut self) {
        self.current = None;
    }

    pub fn add_blocked_time(&mut self, length_ns: u64) {
        if let Some(wait) = &mut self.current {
            wait.pending_ns += length_ns;
        }
    }

    /// Counts a round for a wait whose stack is known. Returns whether the round must probe the thread instead.
    pub fn meet_round(&mut self) -> bool {
        let is_switching = std::mem::take(&mut self.is_switching);
        match &mut self.current {
            Some(wait) if wait.evidence != Evidence::None => {
                wait.meetings += 1;
                false
            }
            current => current.is_some() || is_switching,
        }
    }

    pub fn set_probe(&mut self, began_ns: u64, evidence: Evidence) {
        self.probe = Some(Probe { began_ns, evidence });
    }

    /// Gives the probe to the wait that it has met, if any, once the thread's records reach as far as the probe.
    pub fn resolve_probe(&mut self, known_until_ns: u64) {
        let Some(probe) = self.probe.take_if(|probe| probe.began_ns <= known_until_ns) else { return };
        if let Some(wait) = self.current.as_mut().filter(|wait| wait.began_ns <= probe.began_ns) {
            wait.meetings += 1;
            if wait.evidence == Evidence::None {
                wait.evidence = probe.evidence;
            }
        }
    }

    /// Forgets the evidence, because the numbers of its stacks are no longer valid.
    pub fn forget_stacks(&mut self) {
        self.set_evidence(Evidence::None);
        self.probe = None;
    }

    /// Returns when the current wait began, if its stack has yet to be read.
    pub fn unread_since_ns(&self) -> Option<u64> {
        self.current.as_ref().filter(|wait| wait.evidence == Evidence::None).map(|wait| wait.began_ns)
    }

    pub fn set_evidence(&mut self, evidence: Evidence) {
        if let Some(wait) = &mut self.current {
            wait.evidence = evidence;
        }
    }

    /// Ends the current wait, because the thread has got a CPU.
    pub fn end(&mut self, time_ns: u64) {
        self.resolve_probe(time_ns);
        let Some(wait) = self.current.take() else { return };
        self.wakeups += 1;
        self.is_switching |= !matches!(wait.evidence, Evidence::Sampled(_));
        let stack = wait.stack_at(time_ns);
        if wait.is_exact(time_ns) {
            if let Some(sums) = stack.map(|stack| self.sums_of(stack)) {
                sums.count += u64::from(!wait.is_counted);
                sums.exact_ns += wait.pending_ns;
                sums.wakeups += 1;
            }
            return;
        }
        self.short_ns += wait.pending_ns;
        self.short_wakeups += 1;
        if !matches!(wait.evidence, Evidence::Woken { read_ns } if read_ns <= time_ns) {
            self.short_meetings += wait.meetings;
        }
        if let Some(sums) = stack.filter(|_| wait.meetings > 0).map(|stack| self.sums_of(stack)) {
            sums.count += 1;
            sums.meetings += wait.meetings;
        }
    }

    fn sums_of(&mut self, stack: WaitStack) -> &mut StackSums {
        let index = self.stacks.iter().position(|sums| sums.stack == stack).unwrap_or_else(|| {
            self.stacks.push(StackSums { stack, count: 0, exact_ns: 0, wakeups: 0, meetings: 0 });
            self.stacks.len() - 1
        });
        &mut self.stacks[index]
    }

    /// Gives the current wait's time so far to its stack, unless that must wait for a later checkpoint.
    pub fn advance_to(&mut self, now_ns: u64, is_last: bool) {
        self.resolve_probe(now_ns);
        let Some(mut wait) = self.current.take() else { return };
        if let Some(stack) = wait.stack_at(now_ns).filter(|_| is_last || wait.is_exact(now_ns)) {
            let sums = self.sums_of(stack);
            sums.count += u64::from(!std::mem::replace(&mut wait.is_counted, true));
            sums.exact_ns += std::mem::take(&mut wait.pending_ns);
        }
        self.current = Some(wait);
    }

    /// Moves the time since the last call to `settled`, and returns how much of it was for the GIL.
    ///
    /// `delay_ns` of that time has turned out to be waits for a CPU, which follow each wake-up.
    pub fn settle(&mut self, mut delay_ns: u64, settled: &mut Settled) -> u64 {
        let delay_per_wakeup_ns = delay_ns / std::mem::take(&mut self.wakeups).max(1);
        let mut take_delay = |blocked_ns: &mut u64, wanted_ns: u64| {
            let taken_ns = wanted_ns.min(*blocked_ns).min(delay_ns);
            *blocked_ns -= taken_ns;
            delay_ns -= taken_ns;
            wanted_ns - taken_ns
        };
        // What one stack has too little time for is taken from the next.
        let mut owed_ns =
            take_delay(&mut self.short_ns, std::mem::take(&mut self.short_wakeups) * delay_per_wakeup_ns);
        let mut ns_per_meeting = 0;
        if self.short_meetings > 0 {
            ns_per_meeting = (std::mem::take(&mut self.short_ns) / std::mem::take(&mut self.short_meetings))
                .min(MAX_NS_PER_MEETING);
        }
        let mut gil_ns = 0;
        for mut sums in self.stacks.drain(..) {
            owed_ns = take_delay(&mut sums.exact_ns, owed_ns + sums.wakeups * delay_per_wakeup_ns);
            let blocked_ns = sums.exact_ns + sums.meetings * ns_per_meeting;
            let InternedStack { thread, node, is_whole } = sums.stack.stack;
            settled.waits.push(Wait { thread, node, whole: is_whole, times: sums.count, blocked_ns });
            settled.has_estimates |= sums.meetings > 0;
            gil_ns += if sums.stack.is_for_gil { blocked_ns } else { 0 };
        }
        gil_ns
    }
}

impl CurrentWait {
    /// Returns the wait's stack, given that it has lasted until `time_ns`.
    fn stack_at(&self, time_ns: u64) -> Option<WaitStack> {
        match self.evidence {
            Evidence::Sampled(stack) => Some(stack),
            Evidence::Read { stack, read_ns } if read_ns <= time_ns => Some(stack),
            _ => None,
        }
    }

    fn is_exact(&self, time_ns: u64) -> bool {
        matches!(self.evidence, Evidence::Sampled(_)) || time_ns >= self.began_ns + LONG_WAIT_NS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    fn read(node: u32, read_ns: u64) -> Evidence {
        let stack = InternedStack { thread: 0, node, is_whole: true };
        Evidence::Read { stack: WaitStack { stack, is_for_gil: false }, read_ns }
    }

    /// Returns the milliseconds of each node after waits that have these lengths. A round meets those with evidence.
    fn divide(waits: &[(u64, Evidence)]) -> Vec<(u32, u64)> {
        let mut thread = ThreadWaits::default();
        for &(length_ms, evidence) in waits {
            thread.begin(0, Evidence::None);
            if evidence != Evidence::None {
                thread.set_probe(0, evidence);
            }
            thread.add_blocked_time(length_ms * MS);
            thread.end(length_ms * MS);
        }
        let mut settled = Settled::default();
        thread.settle(0, &mut settled);
        settled.waits.iter().map(|wait| (wait.node, wait.blocked_ns / MS)).collect()
    }

    #[test]
    fn a_long_wait_is_exact_and_short_ones_share_their_total() {
        let unseen = (9, Evidence::None);
        let waits =
            [(50, read(1, 0)), (1, read(2, 0)), unseen, unseen, unseen, (1, read(3, 0)), (1, read(3, 0))];
        assert_eq!(divide(&waits), [(1, 50), (2, 10), (3, 20)]);
    }

    #[test]
    fn a_stack_that_was_read_after_its_wait_gets_nothing_and_nor_do_the_others_get_its_time() {
        assert_eq!(divide(&[(50, read(1, 51 * MS)), (5, read(2, 6 * MS)), (5, read(3, 0))]), [(3, 5)]);
    }

    #[test]
    fn a_probe_belongs_to_the_wait_that_lasts_through_it() {
        for (began_ms, expected) in [(1, vec![]), (3, vec![]), (5, vec![7]), (7, vec![])] {
            let (mut thread, mut settled) = (ThreadWaits::default(), Settled::default());
            thread.set_probe(began_ms * MS, read(7, (began_ms + 2) * MS));
            for (from_ms, to_ms) in [(0, 2), (4, 8)] {
                thread.begin(from_ms * MS, Evidence::None);
                thread.add_blocked_time((to_ms - from_ms) * MS);
                thread.end(to_ms * MS);
            }
            thread.settle(0, &mut settled);
            assert_eq!(Vec::from_iter(settled.waits.iter().map(|wait| wait.node)), expected, "{began_ms}");
        }
    }
}
