//! The calls of libc, other than `exec` and `setuid`, that the agent must know of. Each behaves as libc's does.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::errno::Errno;

use super::next::call_next;
use super::{before_exit, mark_as_daemon, quietly, without_agent};
use crate::runtime::mailbox::MAILBOX;
use crate::runtime::memory;

/// Shells end this way, and it runs no exit handlers.
#[unsafe(no_mangle)]
extern "C" fn _exit(status: c_int) -> ! {
    before_exit();
    call_next!(EXIT(status: c_int) -> !)
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn _Exit(status: c_int) -> ! {
    _exit(status)
}

#[unsafe(no_mangle)]
extern "C" fn quick_exit(status: c_int) -> ! {
    before_exit();
    call_next!(QUICK_EXIT(status: c_int) -> !)
}

#[unsafe(no_mangle)]
extern "C" fn setsid() -> libc::pid_t {
    let session = call_next!(SETSID() -> libc::pid_t);
    if session > 0 {
        quietly(mark_as_daemon);
    }
    session
}

/// libc's own calls `_exit` and `setsid` where no hook sees them.
#[unsafe(no_mangle)]
extern "C" fn daemon(keep_directory: c_int, keep_stdio: c_int) -> c_int {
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
        // SAFETY: the caller has asked for descriptors 0 to 2 to be replaced, and `null` is ours.
        unsafe {
            let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
            if null == -1 {
                return -1;
            }
            (0..=2).for_each(|standard| _ = libc::dup2(null, standard));
            if null > 2 {
                libc::close(null);
            }
        }
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn unshare(flags: c_int) -> c_int {
    let call = || call_next!(UNSHARE(flags: c_int) -> c_int);
    // The agent shares none of these with the job, so it is not in their way.
    let harmless = libc::CLONE_FILES | libc::CLONE_FS | libc::CLONE_SYSVSEM;
    if flags & !harmless == 0 { call() } else { as_only_thread(call) }
}

#[unsafe(no_mangle)]
extern "C" fn setns(namespace: c_int, kind: c_int) -> c_int {
    let call = || call_next!(SETNS(namespace: c_int, kind: c_int) -> c_int);
    // Threads hop between network namespaces all the time, and need not be alone for it.
    if kind == libc::CLONE_NEWNET { call() } else { as_only_thread(call) }
}

/// Runs a call that fails with EINVAL, and changes nothing, while the process has a second thread.
fn as_only_thread(call: impl Fn() -> c_int) -> c_int {
    if !MAILBOX.has_agent() {
        return call();
    }
    without_agent(|| {
        // The kernel counts a thread for a moment after it has ended.
        for _ in 0..20 {
            let outcome = call();
            if outcome == 0 || Errno::last() != Errno::EINVAL {
                return outcome;
            }
            std::thread::sleep(Duration::from_micros(500));
        }
        call()
    })
}

/// The call changes only the calling thread, and the agent must not keep what the job has dropped.
#[unsafe(no_mangle)]
extern "C" fn capset(header: *mut c_void, data: *const c_void) -> c_int {
    let outcome = call_next!(CAPSET(header: *mut c_void, data: *const c_void) -> c_int);
    if outcome == 0 {
        without_agent(|| ());
    }
    outcome
}

/// The kernel holds the whole address space against the limit, with the rings of an open window.
#[unsafe(no_mangle)]
extern "C" fn mlockall(flags: c_int) -> c_int {
    let call = || {
        let outcome = call_next!(MLOCKALL(flags: c_int) -> c_int);
        if outcome == 0 {
            memory::ARE_NEW_MAPPINGS_LOCKED.store(flags & libc::MCL_FUTURE != 0, Relaxed);
        }
        outcome
    };
    let errno = Errno::last_raw();
    let outcome = call();
    if outcome == 0 || Errno::last() != Errno::ENOMEM || !MAILBOX.has_agent() {
        return outcome;
    }
    Errno::set_raw(errno);
    without_agent(call)
}
