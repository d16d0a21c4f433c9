//! The futex system calls, which sleep on a 32-bit word and wake those who sleep on it.
//!
//! [`wait`] and [`wake`] are safe with any address. Only the kernel accesses it, it writes nothing
//! there, and a bad address gives an error instead of a signal. A signal handler may call both.

use std::ptr;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::time::TimeSpec;

/// Sleeps until a wake or the timeout, unless the word no longer holds `seen`. Returns whether it has timed out.
pub fn wait(address: usize, seen: u32, timeout: Duration) -> bool {
    let timeout = TimeSpec::from_duration(timeout);
    // SAFETY: the kernel validates `address` and only reads it; `timeout` outlives the call.
    let outcome = unsafe {
        libc::syscall(libc::SYS_futex, address, libc::FUTEX_WAIT, seen, ptr::from_ref(timeout.as_ref()))
    };
    Errno::result(outcome) == Err(Errno::ETIMEDOUT)
}

/// Wakes all who sleep on the word.
pub fn wake(address: usize) {
    // SAFETY: the kernel uses `address` as a key, and neither reads nor writes it.
    unsafe { libc::syscall(libc::SYS_futex, address, libc::FUTEX_WAKE, i32::MAX) };
}

/// Adds one to the word and wakes all who sleep on it.
///
/// # Safety
/// Where `address` is mapped, it must be a word that nothing but the kernel accesses.
pub(super) unsafe fn increment_and_wake(address: usize) {
    let add_one = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 1, libc::FUTEX_OP_CMP_EQ, 0);
    // SAFETY: the caller guarantees that no Rust code accesses the word which the kernel writes.
    unsafe {
        libc::syscall(libc::SYS_futex, address, libc::FUTEX_WAKE_OP, i32::MAX, 0_usize, address, add_one)
    };
}
