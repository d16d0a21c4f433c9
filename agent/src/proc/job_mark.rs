//! Sets and reads the *job mark*: a mapping of an empty memfd, whose name says which job a daemon belongs to.
//!
//! An orphan is otherwise recognised by a variable in its environment, which daemons overwrite to set their
//! title. A mapping passes to forked children too, shows in `/proc`, and needs no cleaning up.

use perftap_common::process::{Pid, ProcessId};

use crate::kernel::Kernel;

/// The memfd's name is this prefix, the pid of the job's first process, a dot and that process's start time.
const PREFIX: &str = "perftap-job.";

/// Marks this process, until its next `exec`, as part of the job whose first process is `root`.
#[cfg(feature = "preload")]
pub fn set(root: ProcessId) -> nix::Result<()> {
    use nix::sys::memfd::{MFdFlags, memfd_create};
    use nix::sys::mman::{MapFlags, ProtFlags, mmap};

    let name = format!("{PREFIX}{}.{}", root.pid, root.started);
    let file = memfd_create(name.as_str(), MFdFlags::MFD_CLOEXEC)?;
    let length = std::num::NonZeroUsize::MIN;
    // SAFETY: the kernel chooses the address, so no existing memory is affected.
    unsafe { mmap(None, length, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE, file, 0) }.map(drop)
}

/// Returns the first process of the job that `pid` is marked as part of.
pub fn read(kernel: &dyn Kernel, pid: Pid) -> Option<ProcessId> {
    let maps = kernel.read_text(&format!("/proc/{pid}/maps")).ok()?;
    let name = maps.lines().find_map(|line| line.split_once(" /memfd:")?.1.strip_prefix(PREFIX))?;
    let (pid, started) = name.split(' ').next()?.split_once('.')?;
    Some(ProcessId { pid: Pid(pid.parse().ok()?), started: started.parse().ok()? })
}
