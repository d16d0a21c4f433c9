//! Reads each CPU's user and system time from `/proc/stat`.
//!
//! A clock event on a whole CPU counts idle time too, so only these times tell how busy the CPU was.

use std::collections::{BTreeSet, HashMap};

use perftap_common::clock;
use perftap_common::metric::{SYSTEM_TIME, USER_TIME};
use perftap_common::recording::frame::{Counter, Source, Unit};

use crate::kernel::Kernel;

/// The time that one CPU has spent in each mode. System time includes interrupts.
#[derive(Clone, Copy)]
pub struct CpuTime {
    pub cpu: u32,
    pub user_ns: u64,
    pub system_ns: u64,
}

/// Measures the times of some CPUs from a baseline.
pub struct CpuTimeMeter {
    kernel: &'static dyn Kernel,
    cpus: BTreeSet<u32>,
    baseline: HashMap<u32, CpuTime>,
}

impl CpuTimeMeter {
    pub fn new(kernel: &'static dyn Kernel, cpus: BTreeSet<u32>) -> Self {
        Self { kernel, cpus, baseline: HashMap::new() }
    }

    /// Returns the counters that stand for these times in a recording: user time, and then system time.
    pub fn counters() -> Vec<Counter> {
        let counter =
            |name: &str| Counter { name: name.into(), unit: Unit::Nanoseconds, source: Ok(Source::Procfs) };
        vec![counter(USER_TIME), counter(SYSTEM_TIME)]
    }

    /// Reads the baseline.
    pub fn start(&mut self) {
        let times = read_since_boot(self.kernel).into_iter().filter(|time| self.cpus.contains(&time.cpu));
        self.baseline = times.map(|time| (time.cpu, time)).collect();
    }

    /// Returns the time that each CPU has used since [`CpuTimeMeter::start`].
    pub fn read(&self) -> Vec<CpuTime> {
        let mut used = Vec::new();
        for now in read_since_boot(self.kernel) {
            if let Some(baseline) = self.baseline.get(&now.cpu) {
                used.push(CpuTime {
                    cpu: now.cpu,
                    user_ns: now.user_ns.saturating_sub(baseline.user_ns),
                    system_ns: now.system_ns.saturating_sub(baseline.system_ns),
                });
            }
        }
        used
    }
}

fn read_since_boot(kernel: &dyn Kernel) -> Vec<CpuTime> {
    let tick_ns = clock::tick_ns();
    kernel
        .read_text("/proc/stat")
        .unwrap_or_default()
        .lines()
        .filter_map(|line| parse_line(line, tick_ns))
        .collect()
}

/// Parses a `cpuN` line. The line of the totals has no number after `cpu`, and gives `None`.
fn parse_line(line: &str, tick_ns: u64) -> Option<CpuTime> {
    let numbers: Vec<u64> =
        line.strip_prefix("cpu")?.split(' ').map_while(|field| field.parse().ok()).collect();
    let [cpu, user, nice, system, _idle, _iowait, irq, softirq, ..] = numbers[..] else { return None };
    Some(CpuTime {
        cpu: cpu as u32,
        user_ns: (user + nice) * tick_ns,
        system_ns: (system + irq + softirq) * tick_ns,
    })
}
