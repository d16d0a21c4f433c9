//! What a new thread has done before it got a tracker of its own.

use perftap_common::clock;
use perftap_common::process::Stat;

use crate::kernel::Kernel;
use crate::perf::record::Task;
use crate::proc::scheduling::{self, Times};
use crate::proc::tasks::read_thread_stat;

/// The count of a thread that keeps switching is taken as it is after this many readings.
const MAX_READINGS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct LateThread {
    pub task: Task,
    pub born_ns: u64,
    /// The time up to which the totals go. The thread's earlier switch records are included in them.
    pub read_ns: u64,
    pub times: Times,
    /// This and `migrations` are 0 unless switches were asked for.
    pub switches: u64,
    pub migrations: u64,
    pub last_cpu: u32,
    pub is_running: bool,
}

impl LateThread {
    /// Reads a thread whose tracker is already open. Returns `None` if the thread has gone.
    pub fn read(kernel: &dyn Kernel, task: Task, born_ns: u64, needs_switches: bool) -> Option<(Self, Stat)> {
        let Task { pid, tid } = task;
        let read_switches =
            || if needs_switches { scheduling::read_switches(kernel, pid, tid) } else { Some(0) };
        let mut switches = read_switches()?;
        let mut read_ns = 0;
        // If the count is the same on both sides of a time, no switch is counted twice or not at all.
        for _ in 0..MAX_READINGS {
            read_ns = clock::monotonic_ns();
            let Some(again) = read_switches().filter(|again| *again != switches) else { break };
            switches = again;
        }
        let migrations = needs_switches.then(|| scheduling::read_migrations(kernel, pid, tid)).flatten();
        let times = scheduling::read_times(kernel, pid, tid).unwrap_or_default();
        let stat = read_thread_stat(kernel, pid, tid)?;
        let thread = Self {
            task,
            born_ns,
            read_ns,
            times,
            switches,
            migrations: migrations.unwrap_or(0),
            last_cpu: stat.last_cpu,
            is_running: stat.state == 'R',
        };
        Some((thread, stat))
    }
}
