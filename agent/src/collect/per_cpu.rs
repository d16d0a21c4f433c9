//! Opens a plan's events on whole CPUs, and reads how busy each was.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;

use perftap_common::event::Code;
use perftap_common::recording::frame::{Counter, Scope, Source, Unit};
use perftap_common::{clock, cpus, metric};

use super::plan::Plan;
use super::shelf::{Role, Shelf};
use super::streams::{Kind, Streams};
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{EVERY_THREAD, Kernel, attr};

/// The CPUs that `wanted` means here, if this user may measure them.
pub fn resolve(kernel: &dyn Kernel, wanted: &cpus::Cpus) -> Result<BTreeSet<u32>, String> {
    let online = kernel.online_cpus();
    let chosen = wanted.among(&online.ok_or_else(|| format!("cannot read {}; mount /sys", cpus::ONLINE))?)?;
    let trial = kernel.open_event(&attr::placeholder(), EVERY_THREAD, chosen.first().copied());
    trial.map(|_| chosen).map_err(|errno| explain::refusal(kernel, errno, Code::DUMMY, Attempt::WholeCpu).why)
}

/// All or nothing: if one CPU refuses an event that another has taken, none stays open.
pub fn open(
    kernel: &'static dyn Kernel,
    cpus: &BTreeSet<u32>,
    plan: &Plan,
    streams: &Streams,
) -> Result<Shelf, String> {
    let mut shelf = Shelf::new(kernel, streams.iter().len());
    let fail = |cpu: u32, what: &str, code, errno| {
        format!("CPU {cpu} refuses {what}: {}", explain::refusal(kernel, errno, code, Attempt::WholeCpu).why)
    };
    for (row, cpu) in cpus.iter().enumerate() {
        for (counter, event) in plan.open_counters(kernel, EVERY_THREAD, Some(*cpu)) {
            let planned = &plan.counters[counter];
            let put = event.and_then(|event| shelf.put(Role::Counter((row, counter)), event));
            put.map_err(|errno| fail(*cpu, &planned.counter.name, planned.code, errno))?;
        }
    }
    let mut tracker = attr::tracker(true, false);
    tracker.set_inherit(0);
    for (stream, sampler) in streams.iter().zip(plan.sampler.iter().cycle()) {
        let attr =
            if stream.kind == Kind::Samples { sampler.on(Some(stream.cpu)).next() } else { Some(&tracker) };
        let Some(attr) = attr else { continue };
        let event = kernel.open_event(attr, EVERY_THREAD, Some(stream.cpu));
        let put = event.and_then(|event| {
            kernel.redirect(event.as_fd(), stream.fd()).and_then(|()| shelf.put(Role::of(stream.kind), event))
        });
        put.map_err(|errno| fail(stream.cpu, "sampling", sampler.code, errno))?;
    }
    Ok(shelf)
}

/// User and system time by CPU. A per-CPU clock event counts idle time too, so only these tell
/// how busy a CPU was.
pub struct Meter {
    kernel: &'static dyn Kernel,
    cpus: BTreeSet<u32>,
    before: BTreeMap<u32, [u64; 2]>,
}

impl Meter {
    pub fn new(kernel: &'static dyn Kernel, cpus: BTreeSet<u32>) -> Self {
        Self { kernel, cpus, before: BTreeMap::new() }
    }

    pub fn start(&mut self) {
        self.before = ticks(self.kernel);
        self.before.retain(|cpu, _| self.cpus.contains(cpu));
    }

    pub fn counters() -> Vec<Counter> {
        let counter = |name: &&str| Counter {
            name: (*name).into(),
            unit: Unit::Nanoseconds,
            source: Ok(Source::Procfs),
        };
        metric::FIGURES[..2].iter().map(counter).collect()
    }

    pub fn read(&self) -> Vec<(Scope, usize, u64)> {
        let used = ticks(self.kernel).into_iter().filter_map(|(cpu, now)| {
            let before = self.before.get(&cpu)?;
            Some(
                [0, 1].map(|at| (Scope::Cpu(cpu), at, now[at].saturating_sub(before[at]) * clock::tick_ns())),
            )
        });
        used.flatten().collect()
    }
}

fn ticks(kernel: &dyn Kernel) -> BTreeMap<u32, [u64; 2]> {
    let of_cpu = |line: &str| {
        let numbers: Vec<u64> =
            line.strip_prefix("cpu")?.split(' ').map_while(|field| field.parse().ok()).collect();
        let [cpu, user, nice, system, _idle, _waiting, interrupts, deferred, ..] = numbers[..] else {
            return None;
        };
        Some((cpu as u32, [user + nice, system + interrupts + deferred]))
    };
    kernel.read_text("/proc/stat").unwrap_or_default().lines().filter_map(of_cpu).collect()
}
