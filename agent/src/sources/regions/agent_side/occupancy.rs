//! Finds out which events fit the PMU together, by counting them on the calling thread.
//!
//! Nothing else tells. The kernel checks a group only against an empty PMU, so it accepts one that never
//! runs beside the NMI watchdog or another tool's pinned events. And many events can use only some counters.

use std::os::fd::{AsFd, OwnedFd};

use crate::kernel::{Attr, Count, Kernel, attr, current_tid};

/// Events that are all on the PMU at once, on the calling thread.
pub struct Occupancy<'a> {
    /// This is `None` for a PMU that the thread cannot reach, and everything is then taken to fit.
    kernel: Option<&'a dyn Kernel>,
    events: Vec<OwnedFd>,
}

impl<'a> Occupancy<'a> {
    pub fn new(kernel: Option<&'a dyn Kernel>) -> Self {
        Self { kernel, events: Vec::new() }
    }

    /// Adds an event, unless that makes the kernel multiplex. Returns whether it fits.
    pub fn try_add(&mut self, attr: &Attr) -> bool {
        let Some(kernel) = self.kernel else { return true };
        // An event that cannot be opened alone, such as a top-down metric, takes no counter of its own.
        let Ok(event) = kernel.open_event(&as_trial(*attr), current_tid(), None) else { return true };
        self.events.push(event);
        let fits = self.are_all_running(kernel);
        if !fits {
            self.events.pop();
        }
        fits
    }

    /// Every event is read twice, because the kernel may at any moment rotate another one off the PMU.
    fn are_all_running(&self, kernel: &dyn Kernel) -> bool {
        let read_all = || -> nix::Result<Vec<Count>> {
            self.events.iter().map(|event| kernel.read_event(event.as_fd())).collect()
        };
        let (Ok(first), Ok(second)) = (read_all(), read_all()) else { return false };
        let waited_ns = |count: &Count| count.enabled_ns.saturating_sub(count.running_ns);
        first.iter().zip(&second).all(|(first, second)| waited_ns(first) == waited_ns(second))
    }
}

/// Turns a counter or a sampler into an event that takes the same place on the PMU, and does nothing else.
fn as_trial(mut attr: Attr) -> Attr {
    attr.set_inherit(0);
    attr.set_disabled(0);
    attr.set_pinned(0);
    if attr::is_sampler(&attr) {
        attr::without_sampling(&mut attr);
    }
    attr.read_format = attr::COUNT_WITH_TIMES;
    attr
}
