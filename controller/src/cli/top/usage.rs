//! Measures the CPUs and the memory that a session's job uses, whether or not a window is open.

use std::time::Duration;

use perftap_agent::load::{Load, Usage};
use perftap_common::control::Session;
use perftap_common::process::ProcessId;

/// `/proc` counts in ticks of 10 ms, so the usage over a shorter interval would be mostly rounding error.
const MIN_READ_INTERVAL: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct UsageMeter {
    /// The processes that the agents measure, together with their descendants.
    roots: Vec<ProcessId>,
    load: Option<Load>,
    /// The usage in the latest interval, or `None` until the first has passed.
    pub usage: Option<Usage>,
}

impl UsageMeter {
    pub fn update(&mut self, session: &Session) {
        if let Some(load) = &mut self.load {
            if load.since_last_read() < MIN_READ_INTERVAL {
                return;
            }
            self.usage = Some(load.usage());
        }
        let live = session.members.iter().filter(|member| member.is_live());
        let roots: Vec<ProcessId> = live.map(|member| member.slot.shown_process()).collect();
        if roots != self.roots {
            self.load = Load::of(&roots);
            self.roots = roots;
        }
    }
}
