//! Opens a plan's events on whole CPUs, for a *per-CPU window* (`-a` or `-C`).

use std::collections::BTreeSet;

use perftap_common::cpus::{self, Cpus, CpusError};
use perftap_common::event::EventCode;

use super::descriptor_pool::{DescriptorPool, PoolBuilder};
use super::event_set::{EventRole, EventTarget};
use super::plan::Plan;
use super::rings::RingSet;
use crate::kernel::attr::{self, SideBand};
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{EVERY_THREAD, Kernel};

/// Why whole CPUs cannot be measured.
#[derive(Debug, thiserror::Error)]
pub enum PerCpuError {
    #[error("cannot read {}; mount /sys", cpus::ONLINE)]
    NoOnlineList,
    #[error(transparent)]
    Offline(#[from] CpusError),
    /// The kernel refuses even a dummy event on a whole CPU.
    #[error("{why}")]
    Unavailable { why: String },
    #[error("CPU {cpu} refuses {event}: {why}")]
    EventRefused { cpu: u32, event: String, why: String },
    #[error("cannot claim the CPUs in {directory}: {0}", directory = perftap_common::name::SHM_DIRECTORY)]
    CannotClaim(std::io::Error),
    #[error(
        "CPU {} is being measured by {holder} of uid {uid}; stop that window, or choose other CPUs with -C",
        cpus::spell(.cpus)
    )]
    AlreadyClaimed { cpus: BTreeSet<u32>, holder: String, uid: u32 },
}

/// Returns the CPUs that `wanted` means on this machine, if this user may measure them.
pub fn resolve(kernel: &dyn Kernel, wanted: &Cpus) -> Result<BTreeSet<u32>, PerCpuError> {
    let online = kernel.online_cpus().ok_or(PerCpuError::NoOnlineList)?;
    let chosen = wanted.resolve(&online)?;
    match kernel.open_event(&attr::placeholder(), EVERY_THREAD, chosen.first().copied()) {
        Ok(_) => Ok(chosen),
        Err(errno) => Err(PerCpuError::Unavailable {
            why: explain::refusal(kernel, errno, EventCode::DUMMY, Attempt::WholeCpu).why,
        }),
    }
}

/// Opens the events on every CPU or on none: if one CPU refuses an event, nothing stays open.
pub fn open(
    kernel: &'static dyn Kernel,
    cpus: &BTreeSet<u32>,
    plan: &Plan,
    rings: &mut RingSet,
) -> Result<DescriptorPool, PerCpuError> {
    let mut tracker = attr::tracker(SideBand { mmaps: true, switches: false });
    tracker.set_inherit(0);
    let builder = PoolBuilder::new(kernel, plan, rings, &tracker);
    let cpus: Vec<u32> = cpus.iter().copied().collect();
    let mut requests = Vec::new();
    for (row, cpu) in cpus.iter().enumerate() {
        requests.extend(builder.event_set.requests_for(row, EventTarget::Cpu(*cpu), true, None));
    }
    let (pool, failures) = builder.open(&requests);
    let Some(first) = failures.into_iter().min_by_key(|failure| failure.row) else { return Ok(pool) };
    let (event, code) = match first.role {
        EventRole::Counter(key) => {
            let planned = &plan.counters[key.counter];
            (planned.counter.name.clone(), planned.code)
        }
        EventRole::RingWriter(_) => ("sampling".into(), plan.sampled_code()),
    };
    let why = explain::refusal(kernel, first.errno, code, Attempt::WholeCpu).why;
    Err(PerCpuError::EventRefused { cpu: cpus[first.row], event, why })
}
