//! What a job uses while no window is open, by `/proc`. For the `perftap` command, and no API for others.

use std::time::{Duration, Instant};

use perftap_common::process::{self, ProcessId};
use perftap_common::settings::Launch;

use crate::kernel::Linux;
use crate::proc::tree::Tree;
use crate::sources::cpu::usage::Meter;

/// Follows the processes that some agents cover.
pub struct Load {
    meter: Meter,
    /// When it was last read, and the CPU time by then.
    last: (Instant, u64),
}

impl Load {
    /// `None` if there are no `roots`. One that is below another counts once.
    pub fn of(roots: &[ProcessId]) -> Option<Self> {
        let tree = |root: &ProcessId| Tree::new(*root, Launch::carried_by(&process::environ(root.pid)));
        let trees: Vec<Tree> = roots.iter().map(tree).collect();
        let with_orphans: Vec<ProcessId> = trees.iter().flat_map(|tree| tree.roots(&Linux)).collect();
        let first = trees.into_iter().next()?;
        let listing = first.list(&Linux, &with_orphans);
        let mut meter = Meter::new(&Linux, first);
        meter.start(&listing, &[]);
        Some(Self { meter, last: (Instant::now(), 0) })
    }

    pub fn since_last_read(&self) -> Duration {
        self.last.0.elapsed()
    }

    /// How many CPUs they have kept busy since the last call, and the bytes that they hold now.
    pub fn read(&mut self) -> (f64, u64) {
        let (cpu_ns, resident_bytes) = self.meter.totals();
        let (then, cpu_then_ns) = std::mem::replace(&mut self.last, (Instant::now(), cpu_ns));
        (cpu_ns.saturating_sub(cpu_then_ns) as f64 / then.elapsed().as_nanos() as f64, resident_bytes)
    }
}
