//! Turns the errno of a failed perf call into a message with its cause and its remedy.

use std::os::unix::fs::MetadataExt;

use nix::errno::Errno;
use nix::sys::resource::Resource;
use perftap_common::event::EventCode;
use perftap_common::process::{self, Pid};
use perftap_common::recording::frame::{Missing, MissingStatus};

use super::calls::Kernel;
use super::system::current_tid;
use super::{attr, seccomp};

/// Why a pinned event has no count, or no samples.
pub const LOST_PINNED: &str = "it is pinned and found no free counter, so the kernel turned it off; pin fewer \
                               events, or free the counters of other profilers and the NMI watchdog";

/// What the NMI watchdog does to the PMU, and the remedy.
pub const NMI_WATCHDOG: &str = "the NMI watchdog holds one of the PMU's counters, and a group that needs them all \
                                never runs; root can free it with `sysctl kernel.nmi_watchdog=0`";

/// What an event was being opened on. The same errno has a different cause in each case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    /// The agent's own thread, in user mode only.
    OwnUserCode,
    /// The agent's own thread, in kernel mode too.
    OwnKernelCode,
    /// A thread of the job, after the same event has been opened on the agent's own thread.
    JobThread,
    WholeCpu,
}

/// Explains why `perf_event_open` failed with `errno`.
pub fn refusal(kernel: &dyn Kernel, errno: Errno, code: EventCode, attempt: Attempt) -> Missing {
    use MissingStatus::{Denied, NotCounted, Unsupported};
    // Each start on a machine with no PMU has several refusals, which this setting does not explain.
    let paranoid = if errno == Errno::EACCES { kernel.sysctl("perf_event_paranoid").unwrap_or(0) } else { 0 };
    let has_core_pmu = || kernel.pmus().iter().any(|pmu| pmu.is_core);
    let (status, why) = match errno {
        Errno::EACCES | Errno::EPERM if attempt == Attempt::JobThread => (
            Denied,
            "this user may not observe the process, which is another user's, set-uid or not dumpable; \
             use `perftap attach` as root"
                .into(),
        ),
        Errno::EACCES if is_restricted_to_administrators(kernel, paranoid) => {
            let (level, allowed) = match attempt {
                Attempt::WholeCpu => (0, "whole CPUs"),
                Attempt::OwnKernelCode => (1, "the kernel's code"),
                Attempt::OwnUserCode | Attempt::JobThread => (2, "users' own processes"),
            };
            let why = format!(
                "kernel.perf_event_paranoid is {paranoid}, at which this kernel refuses all perf events without \
                 CAP_SYS_ADMIN, even with CAP_PERFMON; root can allow measuring {allowed} with \
                 `sysctl kernel.perf_event_paranoid={level}`"
            );
            (Denied, why)
        }
        Errno::EACCES if paranoid > 0 && attempt == Attempt::WholeCpu => (
            Denied,
            format!(
                "measuring whole CPUs needs root, CAP_PERFMON, or kernel.perf_event_paranoid at 0 and not {paranoid}; \
                 leave out -a and -C to measure your own job"
            ),
        ),
        Errno::EACCES if paranoid >= 2 && attempt == Attempt::OwnKernelCode => (
            Denied,
            format!(
                "kernel.perf_event_paranoid is {paranoid}, which hides the kernel from ordinary users; \
                 root can allow it with `sysctl kernel.perf_event_paranoid=1`"
            ),
        ),
        Errno::EACCES => (
            Denied,
            "a security policy such as SELinux denies perf_event_open (EACCES); allow perf_event in it"
                .into(),
        ),
        Errno::EPERM => (
            Denied,
            "a seccomp filter, as containers have, blocks perf_event_open (EPERM); \
             allow that call, as with `docker run --cap-add PERFMON`"
                .into(),
        ),
        seccomp::UNTRIED => (
            Denied,
            "the job is under a seccomp filter that may kill it for calling perf_event_open; allow that call \
             before `perftap run`, or use `perftap attach` from outside the filter"
                .into(),
        ),
        Errno::ENOSYS => (
            Unsupported,
            "this kernel or sandbox has no perf_event_open (ENOSYS); it needs CONFIG_PERF_EVENTS".into(),
        ),
        Errno::ENOENT | Errno::ENODEV | Errno::EOPNOTSUPP if code.needs_core_pmu() && !has_core_pmu() => (
            Unsupported,
            "this machine has no hardware PMU; a virtual machine needs one passed through by its host".into(),
        ),
        Errno::ENOENT | Errno::ENODEV | Errno::EOPNOTSUPP => {
            (Unsupported, format!("this CPU or kernel does not offer the event ({errno:?}); choose another"))
        }
        Errno::EMFILE => (
            NotCounted,
            format!(
                "the limit of {} open files is too low for the job's threads; raise `ulimit -n` before launching",
                kernel.soft_limit(Resource::RLIMIT_NOFILE)
            ),
        ),
        Errno::ENFILE => {
            (NotCounted, "the machine is out of file handles; root can raise fs.file-max".into())
        }
        Errno::ENOSPC if code.is_breakpoint() => {
            (NotCounted, "the CPU's breakpoint registers are all taken; watch fewer addresses".into())
        }
        Errno::EINVAL if code.is_breakpoint() => (
            Unsupported,
            "the CPU cannot watch that; align the address to its length, and on x86 use w, rw or x".into(),
        ),
        Errno::EINVAL => {
            (Unsupported, "the kernel rejects the event as given (EINVAL); check its terms, and that its group fits the PMU".into())
        }
        Errno::EBUSY => (NotCounted, "another tool has the PMU to itself (EBUSY); stop that tool".into()),
        other => (NotCounted, format!("perf_event_open failed: {other}")),
    };
    Missing { status, why }
}

/// Whether the kernel refuses this user even the most harmless event because of `paranoid`. Levels above 2
/// come from a patch of Debian's, Ubuntu's and Android's, and to any other kernel they mean the same as 2.
fn is_restricted_to_administrators(kernel: &dyn Kernel, paranoid: i64) -> bool {
    paranoid > 2 && kernel.open_event(&attr::placeholder(), current_tid(), None).err() == Some(Errno::EACCES)
}

/// Explains why this user cannot count an event that happens only in the kernel.
pub fn hidden_kernel(kernel: &dyn Kernel, code: EventCode) -> Missing {
    refusal(kernel, Errno::EACCES, code, Attempt::OwnKernelCode)
}

/// Explains why not even the smallest ring could be mapped.
pub fn ring_refusal(kernel: &dyn Kernel, errno: Errno) -> Missing {
    let why = match errno {
        Errno::EPERM => format!(
            "this user may lock no more memory for perf's buffers (ulimit -l is {} KiB); \
             raise `ulimit -l` before launching, or kernel.perf_event_mlock_kb",
            kernel.soft_limit(Resource::RLIMIT_MEMLOCK) / 1024
        ),
        Errno::EAGAIN => format!(
            "the job has called mlockall(MCL_FUTURE), and may lock no more memory for perf's buffers \
             (ulimit -l is {} KiB); raise `ulimit -l` before launching, or use `perftap run --outside`",
            kernel.soft_limit(Resource::RLIMIT_MEMLOCK) / 1024
        ),
        other => format!("perf's buffers could not be mapped: {other}"),
    };
    Missing { status: MissingStatus::NotCounted, why }
}

pub const READERS_UNDER_SECCOMP: &str = "Python's functions are not named, since a seccomp filter may forbid reading \
                                         them; have it allow process_vm_readv and sched_setaffinity";

pub const MEMORY_UNDER_SECCOMP: &str = "a seccomp filter may forbid process_vm_readv; have it allow that call and \
                                        sched_setaffinity, or run perftap outside the filter";

/// Explains why the kernel has refused to show the memory or the registers of a process.
pub fn memory_refusal(kernel: &dyn Kernel, pid: Pid) -> &'static str {
    let own_uid = nix::unistd::geteuid().as_raw();
    let status = kernel.read_text(&format!("/proc/{pid}/status")).unwrap_or_default();
    let real_uid = process::field(&status, "Uid").and_then(|ids| ids.split_whitespace().next()?.parse().ok());
    // The files of a process that is not dumpable belong to root.
    let has_own_files =
        std::fs::metadata(format!("/proc/{pid}/syscall")).is_ok_and(|file| file.uid() == own_uid);
    if !kernel.is_root() && real_uid.is_some_and(|uid: u32| uid != own_uid) {
        "it is another user's; run perftap as that user, or as root"
    } else if !kernel.is_root() && !has_own_files {
        "it is not dumpable, as after a change of user or `prctl(PR_SET_DUMPABLE, 0)`; run perftap as root"
    } else if let Some(reason) = yama(kernel) {
        reason
    } else if seccomp::filters().is_some() {
        MEMORY_UNDER_SECCOMP
    } else {
        "a security policy, or a container without CAP_SYS_PTRACE, forbids it; allow ptrace access to the job"
    }
}

/// Says what the Yama security module keeps this user's outside agents from reading, if anything.
pub fn yama(kernel: &dyn Kernel) -> Option<&'static str> {
    match kernel.sysctl("yama/ptrace_scope")? {
        3.. => Some(
            "kernel.yama.ptrace_scope=3 lets no process read another's memory; launch the job with `perftap run`",
        ),
        _ if kernel.is_root() => None,
        2 => Some(
            "kernel.yama.ptrace_scope=2 lets only root read another process's memory; launch the job with \
             `perftap run`, or measure as root",
        ),
        1 => Some(
            "kernel.yama.ptrace_scope=1 lets only a process's ancestors read its memory; launch the job with \
             `perftap run` or `perftap record`, attach as root, or set that to 0",
        ),
        _ => None,
    }
}
