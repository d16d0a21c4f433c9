//! The back end for ROCm 7, through rocprofiler-sdk 1.
//!
//! A runtime that finds `rocprofiler_configure` in any loaded library loads the SDK, and aborts the job if that is
//! missing. So only `libperftap-rocm.so` has that symbol. It calls [`perftap_rocm_configure`], and a launcher names it
//! in `ROCP_TOOL_LIBRARIES` only once it has loaded the SDK itself.
//!
//! | module | job |
//! |---|---|
//! | `backend` | Makes the SDK's contexts as the runtime starts, and starts and stops them for each trace |
//! | `callbacks` | Takes the job's calls, the kernels' names, and the records of work |
//! | `counters` | Collects the GPU's own counters for each kernel |
//! | [`sdk`] | The SDK's functions and types |

mod backend;
mod callbacks;
mod counters;
pub mod sdk;

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use crate::guard::guarded;
use crate::tracer::{Runtime, end_tracers};
use sdk::{ClientId, Configuration};

/// # Safety
/// The arguments must be those of `rocprofiler_configure`.
#[cfg_attr(feature = "exports", unsafe(no_mangle))]
pub unsafe extern "C" fn perftap_rocm_configure(
    version: u32,
    _runtime_version: *const c_char,
    _priority: u32,
    client: *mut ClientId,
) -> *const Configuration {
    static CONFIGURATION: Configuration =
        Configuration { size: size_of::<Configuration>(), initialize, finalize, data: 0 };
    // The structs of other major versions differ.
    if version / 10_000 != sdk::MAJOR_VERSION {
        guarded(|| {
            let why =
                format!("the job has rocprofiler-sdk {}, and perftap needs that of ROCm 7", version / 10_000);
            Runtime::Rocm.start(|| Box::new(backend::Rocm::failed(why)));
        });
        return ptr::null();
    }
    // SAFETY: the SDK passes its record of this tool, for the tool to name itself in.
    if let Some(client) = unsafe { client.as_mut() } {
        client.name = c"perftap".as_ptr();
    }
    &raw const CONFIGURATION
}

/// The SDK lets a tool make its contexts only during this call.
extern "C" fn initialize(_finalize_early: *const c_void, _: usize) -> c_int {
    guarded(|| Runtime::Rocm.start(|| Box::new(backend::Rocm::configure())));
    0
}

extern "C" fn finalize(_: usize) {
    end_tracers();
}
