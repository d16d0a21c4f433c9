//! Reads the machine's steal and interrupt time, by which `task-clock` may exceed user plus system time.

use perftap_common::clock;
use perftap_common::recording::frame::MachineTime;

use crate::kernel::Kernel;

/// Returns the totals since boot.
pub fn read(kernel: &dyn Kernel) -> Option<MachineTime> {
    let text = kernel.read_text("/proc/stat").ok()?;
    let fields = text.lines().next()?.strip_prefix("cpu ")?.split_whitespace();
    let ticks: Vec<u64> = fields.map_while(|field| field.parse().ok()).collect();
    let [_user, _nice, _system, _idle, _iowait, irq, softirq, steal, ..] = ticks[..] else { return None };
    Some(MachineTime { steal_ns: steal * clock::tick_ns(), irq_ns: (irq + softirq) * clock::tick_ns() })
}

/// Returns what the totals have gained since `earlier` was read.
pub fn since(kernel: &dyn Kernel, earlier: MachineTime) -> Option<MachineTime> {
    let now = read(kernel)?;
    Some(MachineTime {
        steal_ns: now.steal_ns.saturating_sub(earlier.steal_ns),
        irq_ns: now.irq_ns.saturating_sub(earlier.irq_ns),
    })
}
