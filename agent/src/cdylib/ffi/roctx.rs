//! Turns ROCTx's ranges and marks into regions. With `--gpu`, its pause and its resume close and open a window.
//!
//! ROCTx is a shared library, so these functions interpose on it. Each also calls the real function, so
//! that any tool of AMD's still sees the call, and returns what that returns.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use perftap_common::settings;

use super::push_pop;
use super::strings::region_name;
use crate::api::window;
use crate::runtime::panics::catch_on_job_thread;
use crate::sources::regions::job_side::ranges;

/// ROCTx's pushes are a domain of their own. NVTX's domains are addresses, and none has this one.
const DOMAIN: usize = 1;

/// This bit keeps the range ids that ROCTx chooses apart from perftap's own, since both count from 1.
const ROCTX_ID_BIT: u64 = 1 << 63;

const LIBRARIES: [&CStr; 5] = [
    c"librocprofiler-sdk-roctx.so.1",
    c"librocprofiler-sdk-roctx.so.0",
    c"libroctx64.so.4",
    c"libroctx64.so.1",
    c"libroctx64.so",
];

/// Returns the address of the real function, or null. The libraries are also searched by name, because
/// one that came with a plug-in or a Python module is not in the global scope.
fn find_real(name: &CStr) -> *mut c_void {
    // SAFETY: the names are C strings, and nothing is loaded that is not loaded already.
    unsafe {
        let loaded = LIBRARIES
            .iter()
            .map(|library| libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD));
        let scopes = [libc::RTLD_NEXT].into_iter().chain(loaded.filter(|handle| !handle.is_null()));
        let found = scopes.map(|scope| libc::dlsym(scope, name.as_ptr())).find(|address| !address.is_null());
        // This clears the error of a failed lookup, which the job's own `dlerror` must not return.
        libc::dlerror();
        found.unwrap_or(std::ptr::null_mut())
    }
}

/// Calls the real function, and returns `None` if the process has none. This is unsafe: the signature
/// must be the real function's, and the arguments must be valid for it.
macro_rules! call_real {
    ($name:literal($($argument:ident: $type:ty),*) -> $output:ty) => {{
        type Function = Option<unsafe extern "C" fn($($type),*) -> $output>;
        static REAL: OnceLock<Function> = OnceLock::new();
        let real = REAL.get_or_init(|| std::mem::transmute::<*mut c_void, Function>(find_real($name)));
        real.map(|function| function($($argument),*))
    }};
}

/// # Safety
/// `name` must be null or a C string.
#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub unsafe extern "C" fn roctxMarkA(name: *const c_char) {
    // SAFETY: the signature is ROCTx's, and the caller gives null or a C string.
    unsafe {
        call_real!(c"roctxMarkA"(name: *const c_char) -> ());
        push_pop::mark(region_name(name));
    }
}

/// # Safety
/// `name` must be null or a C string.
#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub unsafe extern "C" fn roctxRangePushA(name: *const c_char) -> c_int {
    // SAFETY: the signature is ROCTx's, and the caller gives null or a C string.
    unsafe {
        let real_level = call_real!(c"roctxRangePushA"(name: *const c_char) -> c_int);
        let own_level = push_pop::push(DOMAIN, region_name(name));
        real_level.unwrap_or(own_level)
    }
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub extern "C" fn roctxRangePop() -> c_int {
    let own_level = push_pop::pop(DOMAIN);
    // SAFETY: the signature is ROCTx's.
    unsafe { call_real!(c"roctxRangePop"() -> c_int) }.unwrap_or(own_level)
}

/// # Safety
/// `name` must be null or a C string.
#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub unsafe extern "C" fn roctxRangeStartA(name: *const c_char) -> u64 {
    // SAFETY: the signature is ROCTx's, and the caller gives null or a C string.
    unsafe {
        let real_id = call_real!(c"roctxRangeStartA"(name: *const c_char) -> u64);
        let own_id = ranges::start(region_name(name), real_id.map(|id| id | ROCTX_ID_BIT));
        real_id.unwrap_or(own_id)
    }
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub extern "C" fn roctxRangeStop(id: u64) {
    // SAFETY: the signature is ROCTx's.
    let has_real = unsafe { call_real!(c"roctxRangeStop"(id: u64) -> ()) }.is_some();
    ranges::end(if has_real { id | ROCTX_ID_BIT } else { id });
}

/// A window is of the whole job, whichever thread `tid` names.
#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub extern "C" fn roctxProfilerPause(tid: u64) -> c_int {
    command_window(|| _ = window::stop());
    // SAFETY: the signature is ROCTx's.
    unsafe { call_real!(c"roctxProfilerPause"(tid: u64) -> c_int) }.unwrap_or(0)
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub extern "C" fn roctxProfilerResume(tid: u64) -> c_int {
    command_window(|| _ = window::start(None));
    // SAFETY: the signature is ROCTx's.
    unsafe { call_real!(c"roctxProfilerResume"(tid: u64) -> c_int) }.unwrap_or(0)
}

/// Without `--gpu` these calls are meant for some other tool. The job is not told of a failure, since it has not asked
/// for a window.
fn command_window(command: fn()) {
    if std::env::var_os(settings::GPU).is_some() {
        catch_on_job_thread(command);
    }
}
