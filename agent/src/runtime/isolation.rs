//! Separates the agent's threads from the job's descriptors and directory, and sets how they are scheduled.

use std::io;
use std::os::fd::IntoRawFd;

use nix::fcntl::OFlag;
use nix::sched::{CloneFlags, CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::stat::Mode;
use perftap_common::process::{Stat, Tid};
use perftap_common::recording::frame::ThreadEntry;

use crate::kernel::{Kernel, current_tid, seccomp};

/// Tells perftap's threads from the job's. A thread that another of them spawns has such a name from the start.
pub fn is_perftaps(thread: &Stat) -> bool {
    ThreadEntry::is_perftaps(thread.name.as_bytes())
}

/// Gives the calling thread an empty descriptor table of its own, with `/dev/null` on 0 to 2. If the
/// kernel allows it, the thread also gets a working directory and a umask of its own.
///
/// The job can then neither close the agent's descriptors nor run short because of them.
///
/// # Safety
/// This closes every descriptor, as the calling thread sees them. From then on, that thread and the
/// threads that it spawns must not use or drop a descriptor that was opened earlier. So they must
/// neither run the job's code nor call `exit`, which runs the job's exit handlers.
pub unsafe fn isolate_thread(kernel: &dyn Kernel) -> io::Result<()> {
    // SAFETY: the caller gives up every descriptor.
    if unsafe { kernel.unshare_and_close_from(0) }.is_err() {
        kernel.unshare(CloneFlags::CLONE_FILES)?;
        // A copy of the job's pipe that stayed open here would keep its reader from ever seeing the end.
        for fd in kernel.list(&format!("/proc/self/task/{}/fd", current_tid()))? {
            // SAFETY: the table is now this thread's alone, and the caller gives up these copies.
            unsafe { libc::close(fd.cast_signed()) };
        }
    }
    for _ in 0..=2 {
        let _ = nix::fcntl::open("/dev/null", OFlag::O_RDWR, Mode::empty()).map(IntoRawFd::into_raw_fd);
    }
    // If this is refused, the agent shares the job's directory, root and umask, which harms neither.
    if kernel.unshare(CloneFlags::CLONE_FS).is_ok() {
        nix::sys::stat::umask(Mode::S_IRWXG | Mode::S_IRWXO);
        // The job may later want to unmount the directory that it was started in.
        let _ = nix::unistd::chdir("/");
    }
    Ok(())
}

/// Asks the scheduler for short time slices, so that the calling thread runs soon after a wake-up even
/// on a busy machine. That needs no privilege and takes no more CPU time. Kernels before 6.12 ignore it.
pub fn request_short_time_slices() {
    request_short_time_slices_under(&[libc::SCHED_OTHER]);
}

/// Does the same, and also leaves the policies under which a thread that wakes never preempts another.
pub fn request_wakeup_preemption() {
    request_short_time_slices_under(&[libc::SCHED_OTHER, libc::SCHED_BATCH, libc::SCHED_IDLE]);
}

fn request_short_time_slices_under(policies: &[i32]) {
    const SLICE_NS: u64 = 100_000;
    // SAFETY: `sched_attr` is plain data, so all zeros is valid. Both calls know its size, and it outlives
    // them.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        let is_read = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size_of_val(&attr), 0) == 0;
        if is_read && policies.contains(&attr.sched_policy.cast_signed()) {
            (attr.sched_policy, attr.sched_runtime) = (libc::SCHED_OTHER as u32, SLICE_NS);
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

/// Lets one of the agent's threads run only on `cpu`.
pub fn pin_thread(tid: Tid, cpu: u32) -> nix::Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu as usize)?;
    sched_setaffinity(nix::unistd::Pid::from_raw(tid.0.cast_signed()), &only)
}

/// Moves the calling thread to `cpu` if it may run there, and leaves the scheduler free to move it on.
pub fn move_to_cpu(cpu: u32) {
    let this_thread = nix::unistd::Pid::from_raw(0);
    // A seccomp filter may kill the job for a call that it does not expect.
    if seccomp::filters().is_none()
        && let Ok(allowed) = sched_getaffinity(this_thread)
        && allowed.is_set(cpu as usize) == Ok(true)
        && pin_thread(current_tid(), cpu).is_ok()
    {
        // This fails only if none of those CPUs is allowed any more, and then the kernel has chosen others.
        let _ = sched_setaffinity(this_thread, &allowed);
    }
}

/// Gives the calling thread a private copy of the descriptor table that it shares.
pub fn unshare_descriptor_table(kernel: &dyn Kernel) -> nix::Result<()> {
    // SAFETY: no descriptor has so high a number, so none is closed.
    unsafe { kernel.unshare_and_close_from(u32::MAX) }.or_else(|_| kernel.unshare(CloneFlags::CLONE_FILES))
}
