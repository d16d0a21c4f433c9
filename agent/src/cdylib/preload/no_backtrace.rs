//! Leaves the standard library's printing of backtraces out of the library, of which it would be a tenth.
//!
//! The library has a panic hook of its own, so that code never runs, but the default hook refers to it. Once
//! the walk that it begins with does nothing, link-time optimization removes the rest. Unwinding for a panic
//! does not use that walk.

use std::ffi::{c_int, c_void};

/// `_URC_END_OF_STACK` in the Itanium C++ ABI.
const END_OF_STACK: c_int = 5;

// The symbol is hidden, so that the job's own calls still reach libgcc.
std::arch::global_asm!(".hidden _Unwind_Backtrace");

/// Replaces the function of this name in the library's private copy of libgcc.
#[unsafe(no_mangle)]
extern "C" fn _Unwind_Backtrace(_visit: *const c_void, _argument: *mut c_void) -> c_int {
    END_OF_STACK
}
