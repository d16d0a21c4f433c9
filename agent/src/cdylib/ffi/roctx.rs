//! ROCTx's ranges and marks, as regions.
//!
//! ROCTx is a shared library, so these stand in front of it. Each call also goes on to it, and so to
//! any tool of AMD's that listens there, and returns what it returns.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;

use super::{Text, pushed};
use crate::sources::regions::ranges;

/// No NVTX domain has this address.
const DOMAIN: usize = 1;

/// Sets ROCTx's ids apart from NVTX's, which count from 1 too.
const ID_BIT: u64 = 1 << 63;

const LIBRARIES: [&CStr; 5] = [
    c"librocprofiler-sdk-roctx.so.1",
    c"librocprofiler-sdk-roctx.so.0",
    c"libroctx64.so.4",
    c"libroctx64.so.1",
    c"libroctx64.so",
];

/// A library that came with a plug-in or a Python module is not in the global scope.
fn find(name: &CStr) -> *mut c_void {
    // SAFETY: the names are C strings, and nothing is loaded that is not loaded already.
    unsafe {
        let loaded = LIBRARIES
            .iter()
            .map(|library| libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD));
        let scopes = [libc::RTLD_NEXT].into_iter().chain(loaded.filter(|handle| !handle.is_null()));
        let found = scopes.map(|scope| libc::dlsym(scope, name.as_ptr())).find(|address| !address.is_null());
        // The job must not find an error of ours there.
        libc::dlerror();
        found.unwrap_or(std::ptr::null_mut())
    }
}

/// Calls ROCTx's own function, if the process has one.
macro_rules! theirs {
    ($name:literal($($argument:ident: $type:ty),*) -> $output:ty) => {{
        type Function = Option<extern "C" fn($($type),*) -> $output>;
        static THEIRS: OnceLock<Function> = OnceLock::new();
        // SAFETY: the address is null, or that of a function with the signature that ours has.
        let function = THEIRS.get_or_init(|| unsafe { std::mem::transmute::<*mut c_void, Function>(find($name)) });
        function.map(|function| function($($argument),*))
    }};
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn roctxMarkA(name: Text) {
    theirs!(c"roctxMarkA"(name: Text) -> ());
    pushed::mark(name.region_name());
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn roctxRangePushA(name: Text) -> c_int {
    theirs!(c"roctxRangePushA"(name: Text) -> c_int).unwrap_or(pushed::push(DOMAIN, name.region_name()))
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn roctxRangePop() -> c_int {
    let ours = pushed::pop(DOMAIN);
    theirs!(c"roctxRangePop"() -> c_int).unwrap_or(ours)
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn roctxRangeStartA(name: Text) -> u64 {
    let theirs = theirs!(c"roctxRangeStartA"(name: Text) -> u64);
    let ours = ranges::start(name.region_name(), theirs.map(|id| id | ID_BIT));
    theirs.unwrap_or(ours)
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn roctxRangeStop(id: u64) {
    let is_theirs = theirs!(c"roctxRangeStop"(id: u64) -> ()).is_some();
    ranges::end(if is_theirs { id | ID_BIT } else { id });
}
