//! What is recorded about suspended regions. Those are open but on no thread's stack, as the regions of a
//! coroutine are while it awaits.
//!
//! A thread's stack holds only the regions that are running, so its counters and samples go to those
//! alone. The others are counted by path in the process's *suspension table*, which is the path tree of
//! a buffer that belongs to no thread. Any number of tasks therefore needs only one node for each path.
//! The table is kept outside windows too, and an agent reads it at both edges of a window.

/// Why a region is suspended. The numbers are those of `perftap.h`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SuspendReason {
    /// The region waits, and that is part of its wall time.
    Waiting = 0,
    /// The region has yielded a value, and the time belongs to the consumer.
    #[cfg(feature = "preload")]
    Yielded = 1,
    /// The region's suspensions cannot be seen, so it may be running or waiting.
    Unobserved = 2,
}

/// The wall time that calls have spent suspended.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct SuspendedTime {
    pub wall_ns: u64,
    /// The part of `wall_ns` in which the calls may also have been running.
    pub unobserved_ns: u64,
}

/// What a suspension table holds for one path.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SuspensionState {
    changed_ns: u64,
    /// The number of calls that are suspended now, for each [`SuspendReason`].
    calls: [u64; 3],
    /// The time that calls have spent suspended up to `changed_ns`, for each [`SuspendReason`].
    times_ns: [u64; 3],
    /// The number of calls that were already suspended when the table came to its present agent.
    pub earlier_calls: u64,
}

impl SuspensionState {
    pub const WORDS: usize = 8;

    /// The width of a table's nodes, each of which holds two copies of a state.
    pub const NODE_WIDTH: usize = 2 * Self::WORDS;

    /// Returns the time that the path's calls have spent suspended up to `now_ns`.
    pub fn suspended_time(&self, now_ns: u64) -> SuspendedTime {
        let waiting_ns = self.time_for_reason(SuspendReason::Waiting as usize, now_ns);
        let unobserved_ns = self.time_for_reason(SuspendReason::Unobserved as usize, now_ns);
        SuspendedTime { wall_ns: waiting_ns.wrapping_add(unobserved_ns), unobserved_ns }
    }

    fn time_for_reason(&self, reason: usize, now_ns: u64) -> u64 {
        let elapsed_ns = now_ns.saturating_sub(self.changed_ns);
        self.times_ns[reason].wrapping_add(self.calls[reason].wrapping_mul(elapsed_ns))
    }

    pub fn suspended_calls(&self) -> u64 {
        self.calls.into_iter().fold(0, u64::saturating_add)
    }

    pub fn from_words([changed_ns, a, b, c, a_ns, b_ns, c_ns, earlier_calls]: [u64; Self::WORDS]) -> Self {
        Self { changed_ns, calls: [a, b, c], times_ns: [a_ns, b_ns, c_ns], earlier_calls }
    }
}

/// What only the job's side does.
#[cfg(feature = "preload")]
impl SuspensionState {
    /// Changes the number of calls that are suspended for `reason`.
    pub fn add_calls(&mut self, reason: SuspendReason, change: i64, now_ns: u64) {
        self.times_ns = std::array::from_fn(|reason| self.time_for_reason(reason, now_ns));
        self.changed_ns = now_ns;
        self.calls[reason as usize] = self.calls[reason as usize].saturating_add_signed(change);
    }

    /// Returns a state with the same calls, for an agent that knows nothing of the time before `now_ns`.
    pub fn restarted(&self, now_ns: u64) -> Self {
        Self {
            changed_ns: now_ns,
            calls: self.calls,
            times_ns: [0; 3],
            earlier_calls: self.suspended_calls(),
        }
    }

    pub fn to_words(self) -> [u64; Self::WORDS] {
        let Self { changed_ns, calls: [a, b, c], times_ns: [a_ns, b_ns, c_ns], earlier_calls } = self;
        [changed_ns, a, b, c, a_ns, b_ns, c_ns, earlier_calls]
    }
}
