//! Works out how much memory one agent may lock for rings.
//!
//! The kernel charges a ring first to the user's *allowance*, which is `perf_event_mlock_kb` for each CPU,
//! and then to the `RLIMIT_MEMLOCK` of the process. All of a user's agents draw on the one allowance.

use nix::sys::resource::{RLIM_INFINITY, Resource};
use perftap_common::process::Pid;

use super::event_ring::KIB;
use crate::kernel::Kernel;

/// However much could be locked, a node's agents together take only this much for each CPU. They may
/// always take this much each.
const NODE_BYTES_PER_CPU: usize = 2048 * KIB;

/// A smaller node has the total of one with this many CPUs.
const MIN_NODE_CPUS: usize = 16;

/// With less memory than this, an agent's samples would hold too little of their stacks.
const MIN_USEFUL_BYTES: usize = 96 * KIB;

/// Before this version, io_uring, `MSG_ZEROCOPY` and AF_XDP count the used allowance against
/// `RLIMIT_MEMLOCK`. Some older kernels have the fix too, but nothing tells which.
const FIRST_LINUX_WITH_SEPARATE_ALLOWANCE: [u32; 2] = [7, 3];

/// Before this version, each ring beyond the allowance is charged with all the earlier ones again, so that a
/// few of them can use up the job's limit.
const FIRST_LINUX_WITH_EXACT_CHARGES: [u32; 2] = [5, 4];

/// Returns the bytes that one of `agents` on this node may lock, control pages included. `job` lists the
/// processes that it measures.
pub fn share(kernel: &dyn Kernel, cpus: usize, agents: usize, mut job: impl Iterator<Item = Pid>) -> usize {
    let agents = agents.max(1);
    let wanted = (NODE_BYTES_PER_CPU * cpus.max(MIN_NODE_CPUS) / agents).max(NODE_BYTES_PER_CPU);
    let limit = kernel.soft_limit(Resource::RLIMIT_MEMLOCK);
    if limit == RLIM_INFINITY || kernel.is_root() {
        return wanted;
    }
    let allowance = kernel.sysctl("perf_event_mlock_kb").unwrap_or(516).max(0) as usize * KIB * cpus;
    // Half of the limit is left to the job.
    let our_half = usize::try_from(limit / 2).unwrap_or(usize::MAX / 2);
    let version = linux_version(kernel);
    if allowance > our_half && version < FIRST_LINUX_WITH_SEPARATE_ALLOWANCE {
        let harmless = our_half / agents;
        // A limit that is too low for sampling is also too low for most uses of io_uring. It is exceeded
        // unless the job is seen to be such a use.
        if harmless >= MIN_USEFUL_BYTES || job.any(|pid| uses_io_uring(kernel, pid)) {
            return wanted.min(harmless);
        }
    }
    let beyond_allowance = if version < FIRST_LINUX_WITH_EXACT_CHARGES { 0 } else { our_half };
    wanted.min(allowance / agents + beyond_allowance)
}

fn linux_version(kernel: &dyn Kernel) -> [u32; 2] {
    let release = kernel.read_text("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit());
    [(); 2].map(|()| numbers.next().and_then(|number| number.parse().ok()).unwrap_or(0))
}

/// Whether a process has mapped the queues of an io_uring.
fn uses_io_uring(kernel: &dyn Kernel, pid: Pid) -> bool {
    kernel.read_text(&format!("/proc/{pid}/maps")).is_ok_and(|maps| maps.contains("anon_inode:[io_uring]"))
}
