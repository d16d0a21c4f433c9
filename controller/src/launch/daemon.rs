//! Detaches a helper's process from the job that it was started beside.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use nix::sys::signal::SigSet;
use nix::unistd::setsid;
use perftap_agent::outside::raise_limits;

/// Gives up the terminal, descriptors, signal mask and soft limits that were inherited from the job. A
/// signal to terminate sets `is_terminated` from now on.
///
/// # Safety
///
/// Nothing in the process may own a descriptor above 2, since all of them are closed.
pub unsafe fn daemonize(is_terminated: &Arc<AtomicBool>) -> Result<()> {
    setsid()?;
    // The process was started as /proc/self/exe, so `top` and `pgrep` would show it as "exe". Nothing
    // else depends on its name.
    let _ = nix::sys::prctl::set_name(c"perftap");
    // A pipe of the job's that stayed open here would keep its reader waiting.
    let open: Vec<RawFd> = std::fs::read_dir("/proc/self/fd")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    for fd in open.into_iter().filter(|fd| *fd > libc::STDERR_FILENO) {
        // SAFETY: The caller guarantees that nothing owns the descriptor.
        unsafe { libc::close(fd) };
    }
    SigSet::empty().thread_set_mask()?;
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(is_terminated))?;
    }
    raise_limits();
    Ok(())
}
