//! Reads the scheduler's totals for one thread, over its whole life.

use perftap_common::process::{self, Pid, Tid};

use crate::kernel::Kernel;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Times {
    pub cpu_ns: u64,
    /// How long the thread has been ready to run without having a CPU.
    pub run_delay_ns: u64,
    /// How often the thread has been given a CPU.
    pub turns: u64,
}

/// Returns `None` if the thread has gone, or the kernel keeps no such times.
pub fn read_times(kernel: &dyn Kernel, pid: Pid, tid: Tid) -> Option<Times> {
    let text = kernel.read_text(&format!("/proc/{pid}/task/{tid}/schedstat")).ok()?;
    let mut numbers = text.split_whitespace().map(|word| word.parse().ok());
    Some(Times { cpu_ns: numbers.next()??, run_delay_ns: numbers.next()??, turns: numbers.next()?? })
}

/// Returns how often the thread has left a CPU.
pub fn read_switches(kernel: &dyn Kernel, pid: Pid, tid: Tid) -> Option<u64> {
    let status = kernel.read_text(&format!("/proc/{pid}/task/{tid}/status")).ok()?;
    let count = |name| process::field(&status, name)?.parse::<u64>().ok();
    Some(count("voluntary_ctxt_switches")? + count("nonvoluntary_ctxt_switches")?)
}

pub fn read_migrations(kernel: &dyn Kernel, pid: Pid, tid: Tid) -> Option<u64> {
    let text = kernel.read_text(&format!("/proc/{pid}/task/{tid}/sched")).ok()?;
    process::field(&text, "se.nr_migrations")?.parse().ok()
}
