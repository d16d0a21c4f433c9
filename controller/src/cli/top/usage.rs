//! Measures the CPUs and the memory that a session's job uses, whether or not a window is open.

use std::time::Duration;

use perftap_agent::load::{Load, Usage};
use perftap_common::cgroup::Cgroup;
use perftap_common::control::{Session, Slot};
use perftap_common::process::{ProcessId, Stat};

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
        let roots: Vec<ProcessId> = live.flat_map(|member| roots_of(&member.slot)).collect();
        if roots != self.roots {
            self.load = Load::of(&roots);
            self.roots = roots;
        }
        if self.load.is_none() {
            self.usage = None;
        }
    }
}

/// Returns an agent's process, or those processes of its cgroup whose parents are outside that.
fn roots_of(slot: &Slot) -> Vec<ProcessId> {
    let Some(cgroup) = Cgroup::of_agent(slot) else { return vec![slot.shown_process()] };
    let pids = cgroup.processes().pids;
    let processes = pids.iter().filter_map(|pid| Stat::read(*pid));
    processes
        .filter(|stat| !pids.contains(&stat.parent) && stat.id != slot.process)
        .map(|stat| stat.id)
        .collect()
}
