//! The CPUs and the memory that a session's job uses, whether or not a window is open.

use std::time::Duration;

use perftap_agent::load::Load;
use perftap_common::control::Session;
use perftap_common::process::ProcessId;

use crate::support::units::bytes;

/// `/proc` counts in ticks of 10 ms, so a shorter stretch would be mostly rounding.
const SHORTEST_STRETCH: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Gauge {
    /// The agents' processes.
    roots: Vec<ProcessId>,
    load: Option<Load>,
    /// `None` until the first stretch has passed.
    pub cells: Option<[String; 2]>,
}

impl Gauge {
    pub fn update(&mut self, session: &Session) {
        if let Some(load) = &mut self.load {
            if load.since_last_read() < SHORTEST_STRETCH {
                return;
            }
            let (cpus, resident_bytes) = load.read();
            self.cells = Some([format!("{cpus:.2}"), bytes(resident_bytes)]);
        }
        let live = session.members.iter().filter(|member| member.is_live());
        let roots: Vec<ProcessId> = live.map(|member| member.slot.shown_process()).collect();
        if roots != self.roots {
            self.load = Load::of(&roots);
            self.roots = roots;
        }
    }
}
