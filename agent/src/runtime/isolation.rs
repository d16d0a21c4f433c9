//! How the agent's threads keep out of the job's way.

use std::io;
use std::os::fd::IntoRawFd;

use nix::fcntl::OFlag;
use nix::sched::{CloneFlags, CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::stat::Mode;
use perftap_common::recording::frame::Thread;

use crate::kernel::{Kernel, current_tid, seccomp};

/// Every thread of an agent has this name, from birth if another of them spawned it. That is how
/// they are told from the job's.
pub const THREAD_NAME: &str = Thread::AGENT;

/// Gives the calling thread an empty descriptor table of its own, with `/dev/null` on 0 to 2.
///
/// The job can then neither close our descriptors nor run short because of them. In return this
/// thread must never run the job's code, nor call `exit`: the job's numbers mean other files here.
pub fn withdraw(kernel: &dyn Kernel) -> io::Result<()> {
    if kernel.unshare_descriptors_below(0).is_err() {
        kernel.unshare(CloneFlags::CLONE_FILES)?;
        // A copy of the job's pipe that stayed open here would keep its reader from ever seeing the end.
        for fd in kernel.list(&format!("/proc/self/task/{}/fd", current_tid()))? {
            // SAFETY: the table is now this thread's alone, and nothing on it uses these copies.
            unsafe { libc::close(fd.cast_signed()) };
        }
    }
    for _ in 0..=2 {
        let _ = nix::fcntl::open("/dev/null", OFlag::O_RDWR, Mode::empty()).map(IntoRawFd::into_raw_fd);
    }
    // Where this is refused we share the job's directory, root and umask, which harms neither.
    if kernel.unshare(CloneFlags::CLONE_FS).is_ok() {
        nix::sys::stat::umask(Mode::S_IRWXG | Mode::S_IRWXO);
        // The job may later want to unmount the directory that it was started in.
        let _ = nix::unistd::chdir("/");
    }
    Ok(())
}

/// Asks for short turns on the CPU, which come soon after a wake-up even on a busy machine. That
/// needs no privilege, and takes no more of the job's time. Kernels before 6.12 ignore it.
pub fn take_short_turns() {
    const SLICE_NS: u64 = 100_000;
    // SAFETY: it is plain data, for which all zeros is a value. Both calls get its size, and it outlives them.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        let is_read = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size_of_val(&attr), 0) == 0;
        if is_read && attr.sched_policy == libc::SCHED_OTHER as u32 {
            attr.sched_runtime = SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

/// Moves the calling thread to `cpu` if it may run there, and leaves the scheduler free to move it on.
pub fn move_to(cpu: u32) {
    let (us, mut only) = (nix::unistd::Pid::from_raw(0), CpuSet::new());
    // A filter may kill for a call that it does not expect.
    if seccomp::filters().is_none()
        && let Ok(allowed) = sched_getaffinity(us)
        && allowed.is_set(cpu as usize) == Ok(true)
        && only.set(cpu as usize).and_then(|()| sched_setaffinity(us, &only)).is_ok()
    {
        // That fails only if none of them is left to us, and then the kernel has chosen others.
        let _ = sched_setaffinity(us, &allowed);
    }
}

/// Gives the calling thread a copy of the table that it shares.
pub fn copy_table(kernel: &dyn Kernel) -> nix::Result<()> {
    kernel.unshare_descriptors_below(u32::MAX).or_else(|_| kernel.unshare(CloneFlags::CLONE_FILES))
}
