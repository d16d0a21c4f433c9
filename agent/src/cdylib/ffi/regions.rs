//! The C functions for regions. They report no errors, and ignore a token or a handle that is not valid.

use std::ffi::{c_char, c_int};

use super::strings::region_name;
use crate::sources::regions::job_side::{coroutines, current_thread};

/// Opens a region on this thread.
///
/// # Safety
/// `name` must be null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_region_begin(name: *const c_char) {
    // SAFETY: the caller gives null or a C string, which is copied before this returns.
    current_thread::enter(unsafe { region_name(name) });
}

/// Ends this thread's innermost region.
#[unsafe(no_mangle)]
pub extern "C" fn perftap_region_end() {
    current_thread::leave_innermost();
}

/// Opens a region on this thread, and returns its token.
///
/// # Safety
/// `name` must be null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_region_enter(name: *const c_char) -> u64 {
    // SAFETY: the caller gives null or a C string, which is copied before this returns.
    current_thread::enter(unsafe { region_name(name) })
}

/// Ends the token's region, and any regions that are still open inside it.
#[unsafe(no_mangle)]
pub extern "C" fn perftap_region_leave(token: u64) {
    current_thread::leave(token);
}

/// Takes the token's region off this thread's stack, and returns a handle that any thread may use once.
#[unsafe(no_mangle)]
pub extern "C" fn perftap_region_suspend(token: u64, reason: c_int) -> u64 {
    coroutines::suspend(token, reason as usize)
}

/// Puts a suspended region on this thread's stack, and returns its new token.
///
/// # Safety
/// `name` must be null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_region_resume(handle: u64, name: *const c_char) -> u64 {
    // SAFETY: the caller gives null or a C string, which is copied before this returns.
    coroutines::resume(handle, unsafe { region_name(name) })
}

/// Ends a suspended region.
#[unsafe(no_mangle)]
pub extern "C" fn perftap_region_discard(handle: u64) {
    coroutines::discard(handle);
}
