//! The whole source of `libperftap-rocm.so`, which is the only library of perftap's that has `rocprofiler_configure`.
//! It passes that call on to `libperftap-gpu.so`, which is in the same directory. `src/rocm/mod.rs` says why.

use std::ffi::{c_char, c_int, c_void};

const RTLD_LAZY: c_int = 1;

type Configure = unsafe extern "C" fn(u32, *const c_char, u32, *mut c_void) -> *const c_void;

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> Option<Configure>;
}

/// # Safety
/// Only rocprofiler-sdk may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rocprofiler_configure(
    version: u32,
    runtime_version: *const c_char,
    priority: u32,
    client: *mut c_void,
) -> *const c_void {
    // SAFETY: the library is perftap's own, and its function has the signature of this one.
    unsafe {
        let library = dlopen(c"$ORIGIN/libperftap-gpu.so".as_ptr(), RTLD_LAZY);
        let configure =
            if library.is_null() { None } else { dlsym(library, c"perftap_rocm_configure".as_ptr()) };
        configure.map_or(std::ptr::null(), |configure| configure(version, runtime_version, priority, client))
    }
}
