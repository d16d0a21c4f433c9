//! Chooses the CPUs that get rings.

use std::collections::BTreeSet;

use perftap_common::cpus::parse_list;
use perftap_common::process::{self, Pid, Tid};

use crate::kernel::Kernel;

/// Up to this many CPUs, watching all is cheap, and right wherever the job moves itself.
const FEW_CPUS: usize = 16;

#[derive(Default)]
pub struct Watched {
    pub cpus: Vec<u32>,
    /// Whether some online CPUs are left out, because no thread may run there now.
    pub is_narrowed: bool,
}

pub fn choose(kernel: &dyn Kernel, threads: impl Iterator<Item = (Pid, Tid)>) -> Watched {
    let online = kernel.online_cpus();
    let cpus = match &online {
        Some(online) if online.len() <= FEW_CPUS => online.clone(),
        Some(online) => &allowed(kernel, threads) & online,
        None => allowed(kernel, threads),
    };
    Watched { is_narrowed: online.is_none_or(|online| cpus != online), cpus: cpus.into_iter().collect() }
}

/// The CPUs that any of the threads may run on.
pub fn allowed(kernel: &dyn Kernel, threads: impl Iterator<Item = (Pid, Tid)>) -> BTreeSet<u32> {
    let of_thread = |(pid, tid)| {
        let status = kernel.read_text(&format!("/proc/{pid}/task/{tid}/status")).ok()?;
        parse_list(process::field(&status, "Cpus_allowed_list")?)
    };
    threads.filter_map(of_thread).flatten().collect()
}
