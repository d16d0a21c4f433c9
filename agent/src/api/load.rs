//! Reads from `/proc` what a job uses while no window is open. Only the `perftap` command uses this.

use std::time::{Duration, Instant};

use perftap_common::process::{self, ProcessId};
use perftap_common::settings::Launch;

use crate::kernel::Linux;
use crate::proc::tree::ProcessTree;
use crate::sources::usage::meter::TreeMeter;

/// Follows the CPU and memory use of some process trees.
pub struct Load {
    meter: TreeMeter,
    last_read: Instant,
    /// The CPU time that the processes had used at `last_read`.
    last_cpu_ns: u64,
}

/// What the processes of a [`Load`] use.
pub struct Usage {
    /// The average number of CPUs that they have kept busy since the previous reading.
    pub busy_cpus: f64,
    pub resident_bytes: u64,
}

impl Load {
    /// Starts to follow the trees below `roots`, or returns `None` if there are none. A root that is in
    /// the tree of another is counted once.
    pub fn of(roots: &[ProcessId]) -> Option<Self> {
        let tree =
            |root: &ProcessId| ProcessTree::new(*root, Launch::carried_by(&process::environ(root.pid)));
        let trees: Vec<ProcessTree> = roots.iter().map(tree).collect();
        let with_orphans: Vec<ProcessId> = trees.iter().flat_map(|tree| tree.roots(&Linux)).collect();
        let first = trees.into_iter().next()?;
        let listing = first.list(&Linux, &with_orphans);
        let mut meter = TreeMeter::new(&Linux, first);
        meter.start(&listing, &[]);
        Some(Self { meter, last_read: Instant::now(), last_cpu_ns: 0 })
    }

    pub fn since_last_read(&self) -> Duration {
        self.last_read.elapsed()
    }

    /// Takes a reading.
    pub fn usage(&mut self) -> Usage {
        let (cpu_ns, resident_bytes) = self.meter.totals();
        let used_ns = cpu_ns.saturating_sub(std::mem::replace(&mut self.last_cpu_ns, cpu_ns));
        let elapsed = std::mem::replace(&mut self.last_read, Instant::now()).elapsed();
        Usage { busy_cpus: used_ns as f64 / elapsed.as_nanos() as f64, resident_bytes }
    }
}
