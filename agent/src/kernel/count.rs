//! The result of reading a counter, and the arithmetic on such results.

use perftap_common::recording::frame::Reading;

/// A counter's value, with its `TOTAL_TIME_ENABLED` and `TOTAL_TIME_RUNNING`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub value: u64,
    pub enabled_ns: u64,
    pub running_ns: u64,
}

impl Count {
    /// Returns what was counted between `earlier` and this count.
    ///
    /// The times are kept only if the event may be multiplexed. For any other event, a difference
    /// between them is noise.
    pub fn since(self, earlier: Self, may_be_multiplexed: bool) -> Reading {
        let enabled = self.enabled_ns.saturating_sub(earlier.enabled_ns);
        let running = self.running_ns.saturating_sub(earlier.running_ns);
        let shared = (may_be_multiplexed && enabled > 0).then_some((enabled, running.min(enabled)));
        Reading { value: self.value.saturating_sub(earlier.value), shared }
    }

    /// Adds the count of the same event on another kind of core.
    ///
    /// A hybrid CPU has an event for each kind of core. Each is enabled all the time, but runs only
    /// while the thread is on its kind.
    pub fn with_other_core(self, other: Self) -> Self {
        Self {
            value: self.value.saturating_add(other.value),
            enabled_ns: self.enabled_ns.min(other.enabled_ns),
            running_ns: self.running_ns.saturating_add(other.running_ns),
        }
    }
}
