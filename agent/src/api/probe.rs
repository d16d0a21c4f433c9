//! Tries out what an agent would need. For the `perftap` command, and no API for others.

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use perftap_common::cpus::Cpus;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{Counter, Missing, Sampling};
use perftap_common::spec::Spec;

use crate::kernel::{Kernel, Linux, attr, current_tid, seccomp};
pub use crate::perf::cpu_claim::sweep_cpu_claims;
use crate::perf::plan::Plan;
use crate::perf::streams::{Kind, Streams};
use crate::perf::{per_cpu, ring_cpus};
use crate::runtime::isolation;

pub struct Abilities {
    pub counters: Vec<Counter>,
    pub sampling: Option<Sampling>,
    /// How many CPUs have buffers, and how many bytes each has for samples.
    pub buffers: Option<Result<(usize, usize), Missing>>,
}

/// What this user could measure of `spec` on this machine.
pub fn abilities(spec: &Spec) -> Abilities {
    let kernel = seccomp::kernel(Some(&harmless_filters()));
    let plan = Plan::new(kernel, spec, None);
    let buffers = plan.sampler.as_ref().map(|sampler| {
        let cpus = ring_cpus::choose(kernel, [(Pid::current(), current_tid())].into_iter()).cpus;
        Streams::open(kernel, &cpus, &[(Kind::Samples, sampler.attr())])
            .map(|streams| (cpus.len(), streams.largest_ring_bytes()))
    });
    Abilities {
        counters: plan.counters.into_iter().map(|p| p.counter).collect(),
        sampling: plan.sampling,
        buffers,
    }
}

/// Says why this user cannot measure these whole CPUs, if that is so.
pub fn check_cpus(wanted: &Cpus) -> Result<(), String> {
    per_cpu::resolve(seccomp::kernel(Some(&harmless_filters())), wanted).map(drop)
}

/// The value for `PERFTAP_SECCOMP`. The process must have one thread.
pub fn harmless_filters() -> String {
    let open = || {
        drop(Linux.open_event(&attr::placeholder(), current_tid(), None));
        true
    };
    seccomp::filters().filter(|_| in_throwaway_process(open)).unwrap_or_else(|| "none".into())
}

/// Whether a thread can keep its descriptors apart from its process's, as an agent inside a job must.
/// The process must have one thread.
pub fn can_run_inside() -> bool {
    // Only a filter ever refuses.
    seccomp::filters().is_none() || in_throwaway_process(|| isolation::withdraw(&Linux).is_ok())
}

/// False if the trial fails, or kills the process that makes it.
fn in_throwaway_process(trial: impl FnOnce() -> bool) -> bool {
    // SAFETY: the callers' process has one thread.
    match unsafe { fork() } {
        Ok(ForkResult::Child) => {
            // Being killed must leave no core file.
            let _ = nix::sys::prctl::set_dumpable(false);
            // SAFETY: ends the child without running the parent's exit handlers.
            unsafe { libc::_exit((!trial()).into()) }
        }
        // If SIGCHLD is ignored there is no status, and we take the worst for true.
        Ok(ForkResult::Parent { child }) => matches!(waitpid(child, None), Ok(WaitStatus::Exited(_, 0))),
        Err(_) => false,
    }
}
