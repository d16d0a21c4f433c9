//! Opens a plan's events on whole CPUs, and reads how busy each was.

use std::collections::{BTreeSet, HashMap};

use perftap_common::event::Code;
use perftap_common::recording::frame::{Counter, Scope, Source, Unit};
use perftap_common::{clock, cpus, metric};

use super::descriptor_pool::{Shelf, Stocker};
use super::event_set::{Piece, Role, Target};
use super::plan::Plan;
use super::streams::Streams;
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
    streams: &mut Streams,
) -> Result<Shelf, String> {
    let mut tracker = attr::tracker(true, false);
    tracker.set_inherit(0);
    let stocker = Stocker::new(kernel, plan, streams, &tracker);
    let cpus: Vec<u32> = cpus.iter().copied().collect();
    let pieces: Vec<Piece> = (cpus.iter().enumerate())
        .flat_map(|(row, cpu)| stocker.kit.pieces(row, Target::Cpu(*cpu), true, None))
        .collect();
    let (shelf, refusals) = stocker.stock(&pieces);
    let Some(first) = refusals.into_iter().min_by_key(|refusal| refusal.row) else { return Ok(shelf) };
    let (what, code) = match first.role {
        Role::Counter((_, counter)) => (&*plan.counters[counter].counter.name, plan.counters[counter].code),
        Role::Feed(_) => ("sampling", plan.sampled_code()),
    };
    let why = explain::refusal(kernel, first.errno, code, Attempt::WholeCpu).why;
    Err(format!("CPU {} refuses {what}: {why}", cpus[first.row]))
}

/// User and system time by CPU. A per-CPU clock event counts idle time too, so only these tell
/// how busy a CPU was.
pub struct Meter {
    kernel: &'static dyn Kernel,
    cpus: BTreeSet<u32>,
    before: HashMap<u32, [u64; 2]>,
}

impl Meter {
    pub fn new(kernel: &'static dyn Kernel, cpus: BTreeSet<u32>) -> Self {
        Self { kernel, cpus, before: HashMap::new() }
    }

    pub fn start(&mut self) {
        self.before = ticks(self.kernel).into_iter().filter(|(cpu, _)| self.cpus.contains(cpu)).collect();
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

fn ticks(kernel: &dyn Kernel) -> Vec<(u32, [u64; 2])> {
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
