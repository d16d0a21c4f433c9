//! Sleeping on, and waking, a 32-bit word.
//!
//! These take any address: only the kernel touches it, and a bad one is an error, not a signal.
//! They are safe to call from a signal handler.

use std::ptr;
use std::time::Duration;

use nix::sys::time::TimeSpec;

/// Sleeps until a wake or the timeout, unless the word no longer holds `seen`.
pub fn wait(address: usize, seen: u32, timeout: Duration) {
    let timeout = TimeSpec::from_duration(timeout);
    // SAFETY: the kernel validates `address` and only reads it; `timeout` outlives the call.
    unsafe {
        libc::syscall(libc::SYS_futex, address, libc::FUTEX_WAIT, seen, ptr::from_ref(timeout.as_ref()))
    };
}

pub fn wake(address: usize) {
    // SAFETY: the kernel uses `address` as a key, and neither reads nor writes it.
    unsafe { libc::syscall(libc::SYS_futex, address, libc::FUTEX_WAKE, i32::MAX) };
}

/// Adds one to the word and wakes all who sleep on it.
///
/// # Safety
/// Where `address` is mapped, it must be a word that nothing but the kernel accesses.
pub(super) unsafe fn bump_and_wake(address: usize) {
    let add_one = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 1, libc::FUTEX_OP_CMP_EQ, 0);
    // SAFETY: the caller vouches for the word that the kernel writes.
    unsafe {
        libc::syscall(libc::SYS_futex, address, libc::FUTEX_WAKE_OP, i32::MAX, 0_usize, address, add_one)
    };
}
