//! Chooses the CPUs that get rings. A thread's samples and records are seen only on those CPUs.

use std::collections::BTreeSet;

use perftap_common::cpus::parse_list;
use perftap_common::process::{self, Pid, Tid};

use crate::kernel::Kernel;

/// With up to this many CPUs, all get rings. That is cheap, and stays right wherever the job moves.
const MAX_CPUS_TO_COVER_ALL: usize = 16;

/// The CPUs that have rings.
#[derive(Default)]
pub struct RingCpus {
    pub cpus: Vec<u32>,
    /// Whether some online CPUs are left out, because no thread of the job may run there now.
    pub is_narrowed: bool,
}

/// Returns every online CPU on a small machine, and otherwise those on which the threads may run.
pub fn choose(kernel: &dyn Kernel, threads: impl Iterator<Item = (Pid, Tid)>) -> RingCpus {
    let online = kernel.online_cpus();
    let cpus = match &online {
        Some(online) if online.len() <= MAX_CPUS_TO_COVER_ALL => online.clone(),
        Some(online) => &allowed_cpus(kernel, threads) & online,
        None => allowed_cpus(kernel, threads),
    };
    RingCpus { is_narrowed: online.is_none_or(|online| cpus != online), cpus: cpus.into_iter().collect() }
}

/// Returns the union of the threads' affinity masks.
fn allowed_cpus(kernel: &dyn Kernel, threads: impl Iterator<Item = (Pid, Tid)>) -> BTreeSet<u32> {
    let read_affinity = |(pid, tid)| {
        let status = kernel.read_text(&format!("/proc/{pid}/task/{tid}/status")).ok()?;
        parse_list(process::field(&status, "Cpus_allowed_list")?)
    };
    threads.filter_map(read_affinity).flatten().collect()
}
