//! Finds out what an agent could do on this machine, by trying it. Only the `perftap` command uses this.

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use perftap_common::cpus::Cpus;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{Counter, Missing, Sampling};
use perftap_common::spec::Spec;

use crate::kernel::{Kernel, Linux, attr, current_tid, explain, seccomp};
pub use crate::perf::cpu_claim::sweep_cpu_claims;
use crate::perf::per_cpu;
use crate::perf::plan::Plan;
use crate::perf::ring_choice::{RingChoice, RingOptions, choose_rings};
use crate::perf::rings::RingKind;
use crate::proc::tree::Listing;
use crate::runtime::isolation;

/// What this user can measure of a [`Spec`] on this machine.
pub struct Measurable {
    pub counters: Vec<Counter>,
    pub sampling: Option<Sampling>,
    /// The ring buffers that sampling would get. This is `None` if nothing would be sampled.
    pub rings: Option<Result<Rings, Missing>>,
}

/// The ring buffers for the samples of a job with one agent.
pub enum Rings {
    OfCpus {
        cpus: usize,
        bytes_each: usize,
    },
    /// Each thread has its own, and together they lock at most `budget`.
    OfThreads {
        budget: usize,
    },
}

/// Opens the events of `spec` on the calling thread, and reports which of them work.
pub fn measurable(spec: &Spec) -> Measurable {
    let kernel = safe_kernel();
    let plan = Plan::new(kernel, spec, None);
    let rings = plan.sampler.as_ref().map(|_| {
        Ok(match choose_rings(kernel, &plan, &Listing::default(), RingOptions::default())? {
            RingChoice::OfCpus(rings) => Rings::OfCpus {
                cpus: rings.cpu_rings().filter(|ring| ring.kind == RingKind::Samples).count(),
                bytes_each: rings.largest_ring_bytes(),
            },
            RingChoice::OfThreads { budget } => Rings::OfThreads { budget },
        })
    });
    Measurable {
        counters: plan.counters.into_iter().map(|planned| planned.counter).collect(),
        sampling: plan.sampling,
        rings,
    }
}

/// Returns what the NMI watchdog takes from the PMU, if it is on.
pub fn nmi_watchdog() -> Option<&'static str> {
    ((&Linux as &dyn Kernel).sysctl("nmi_watchdog") == Some(1)).then_some(explain::NMI_WATCHDOG)
}

/// Returns why an attached agent could not read Python's frames or blocked stacks, if it could not.
pub fn obstacle_to_reading_memory() -> Option<&'static str> {
    if may_read_memory() { explain::yama(&Linux) } else { Some(explain::READERS_UNDER_SECCOMP) }
}

/// The reason that this user cannot measure some whole CPUs.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CpusError(per_cpu::PerCpuError);

/// Checks that this user can measure these whole CPUs.
pub fn check_cpus(wanted: &Cpus) -> Result<(), CpusError> {
    per_cpu::resolve(safe_kernel(), wanted).map(drop).map_err(CpusError)
}

/// Returns a kernel that opens no event if this process's seccomp filters would kill it for that.
pub(super) fn safe_kernel() -> &'static dyn Kernel {
    seccomp::kernel(Some(&harmless_filters()))
}

/// Whether this process can read the memory of another without being killed by a seccomp filter.
pub(super) fn may_read_memory() -> bool {
    seccomp::filters().is_none() || has_filters_that_spare_readers()
}

/// Returns the value for `PERFTAP_SECCOMP`. It identifies this process's seccomp filters if a process
/// survives `perf_event_open` under them, and is `none` otherwise.
pub fn harmless_filters() -> String {
    let Some(filters) = seccomp::filters() else { return "none".into() };
    let placeholder = attr::placeholder();
    let open = || {
        drop(Linux.open_event(&placeholder, current_tid(), None));
        // The rings of threads are watched through epoll.
        if let Ok(epoll) = Epoll::new(EpollCreateFlags::empty()) {
            let _ = epoll.delete(&epoll.0);
            let _ = epoll.wait(&mut [EpollEvent::empty()], EpollTimeout::ZERO);
        }
        true
    };
    // SAFETY: `open` only makes system calls, so it is async-signal-safe.
    if unsafe { succeeds_in_child(open) } { filters } else { "none".into() }
}

/// Whether this process has seccomp filters, and those do not kill it for the system calls by which
/// Python's frames are read.
pub fn has_filters_that_spare_readers() -> bool {
    let read = || {
        let _ = Linux.read_memory(Pid::current(), &[0], &mut [0]);
        let _ = isolation::pin_thread(current_tid(), 0);
        isolation::request_wakeup_preemption();
        true
    };
    // SAFETY: for one address `read` only makes system calls, so it is async-signal-safe.
    seccomp::filters().is_some() && unsafe { succeeds_in_child(read) }
}

/// Returns whether a thread can have a descriptor table of its own, which an agent inside a job needs.
///
/// # Safety
/// The process must have one thread, because this may fork a child that allocates.
pub unsafe fn can_isolate_thread() -> bool {
    // Only a seccomp filter ever refuses it.
    if seccomp::filters().is_none() {
        return true;
    }
    // SAFETY: the process has one thread, and the child exits without using any of its descriptors.
    unsafe { succeeds_in_child(|| isolation::isolate_thread(&Linux).is_ok()) }
}

/// Runs `trial` in a forked child. Returns false if it fails, or if a seccomp filter kills the child.
///
/// # Safety
/// Either the process must have one thread, or `trial` must be async-signal-safe.
unsafe fn succeeds_in_child(trial: impl FnOnce() -> bool) -> bool {
    // SAFETY: the caller vouches for `trial`, and the child makes only system calls besides.
    match unsafe { fork() } {
        Ok(ForkResult::Child) => {
            // A child that is killed must leave no core file.
            let _ = nix::sys::prctl::set_dumpable(false);
            // SAFETY: this ends the child without running the parent's exit handlers.
            unsafe { libc::_exit((!trial()).into()) }
        }
        // If SIGCHLD is ignored there is no status, and the trial counts as failed.
        Ok(ForkResult::Parent { child }) => matches!(waitpid(child, None), Ok(WaitStatus::Exited(_, 0))),
        Err(_) => false,
    }
}
