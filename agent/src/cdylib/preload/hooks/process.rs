//! Hooks on the calls by which a process ends without running its exit handlers, or detaches itself.

use std::ffi::c_int;

use super::next::call_next;
use crate::cdylib::preload::{daemon_mark, lifecycle};
use crate::runtime::panics::catch_on_job_thread;

/// Shells end in this way.
#[unsafe(no_mangle)]
pub extern "C" fn _exit(status: c_int) -> ! {
    lifecycle::before_exit();
    // SAFETY: the signature is libc's.
    unsafe { call_next!(EXIT(status: c_int) -> !) }
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub extern "C" fn _Exit(status: c_int) -> ! {
    _exit(status)
}

#[unsafe(no_mangle)]
pub extern "C" fn quick_exit(status: c_int) -> ! {
    lifecycle::before_exit();
    // SAFETY: the signature is libc's.
    unsafe { call_next!(QUICK_EXIT(status: c_int) -> !) }
}

#[unsafe(no_mangle)]
pub extern "C" fn setsid() -> libc::pid_t {
    // SAFETY: the signature is libc's.
    let session = unsafe { call_next!(SETSID() -> libc::pid_t) };
    if session > 0 {
        catch_on_job_thread(daemon_mark::mark_this_process);
    }
    session
}

/// Replaces libc's `daemon`, which calls `_exit` and `setsid` internally, where no hook sees them.
///
/// # Safety
/// This forks and returns in the child, where the rules of fork(2) apply to the caller. Unless `keep_stdio`
/// is set, it also replaces descriptors 0 to 2.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn daemon(keep_directory: c_int, keep_stdio: c_int) -> c_int {
    // SAFETY: the caller has asked for a fork, and only its own code runs in the child afterwards.
    match unsafe { libc::fork() } {
        -1 => return -1,
        0 => {}
        _ => _exit(0),
    }
    if setsid() == -1 {
        return -1;
    }
    if keep_directory == 0 {
        let _ = nix::unistd::chdir("/");
    }
    if keep_stdio == 0 {
        // SAFETY: the caller has asked for descriptors 0 to 2 to be replaced, and nothing else owns `null`.
        unsafe {
            let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
            if null == -1 {
                return -1;
            }
            for standard in 0..=2 {
                libc::dup2(null, standard);
            }
            if null > 2 {
                libc::close(null);
            }
        }
    }
    0
}
