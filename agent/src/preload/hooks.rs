//! The calls of libc, other than `exec`, that the agent must know of. Each behaves as libc's does.

use std::ffi::{c_int, c_void};

use super::next::call_next;
use super::{after_fork_in_child, after_setsid, before_exit, without_agent};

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

/// Hooked, where a `pthread_atfork` handler might run before the allocator's has unlocked it.
#[unsafe(no_mangle)]
extern "C" fn fork() -> libc::pid_t {
    let pid = call_next!(FORK() -> libc::pid_t);
    if pid == 0 {
        after_fork_in_child();
    }
    pid
}

#[unsafe(no_mangle)]
extern "C" fn setsid() -> libc::pid_t {
    let session = call_next!(SETSID() -> libc::pid_t);
    if session > 0 {
        after_setsid();
    }
    session
}

/// libc's own calls `fork`, `_exit` and `setsid` where no hook sees them.
#[unsafe(no_mangle)]
extern "C" fn daemon(keep_directory: c_int, keep_stdio: c_int) -> c_int {
    match fork() {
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
    if flags & !harmless == 0 { call() } else { without_agent(call) }
}

#[unsafe(no_mangle)]
extern "C" fn setns(namespace: c_int, kind: c_int) -> c_int {
    let call = || call_next!(SETNS(namespace: c_int, kind: c_int) -> c_int);
    // Threads hop between network namespaces all the time, and need not be alone for it.
    if kind == libc::CLONE_NEWNET { call() } else { without_agent(call) }
}

#[unsafe(no_mangle)]
extern "C" fn capset(header: *mut c_void, data: *const c_void) -> c_int {
    without_agent(|| call_next!(CAPSET(header: *mut c_void, data: *const c_void) -> c_int))
}
