//! The back end for CUDA, through CUPTI. The driver loads this library because `CUDA_INJECTION64_PATH` names it.
//!
//! | module | job |
//! |---|---|
//! | `backend` | Subscribes for a trace, and leaves CUPTI idle afterwards |
//! | `callbacks` | Reports the job's calls |
//! | `buffers`, `records` | Lend buffers to CUPTI, and read the activity records in them |
//! | `clock` | Converts CUPTI's times |
//! | [`library`] | Finds the one copy of CUPTI that the process may have, and the driver |

mod backend;
mod buffers;
mod callbacks;
mod clock;
pub mod library;
mod records;

use std::ffi::c_int;

use crate::guard::guarded;
use crate::tracer::Runtime;

/// The driver calls this as it initializes, on one of the job's threads.
#[cfg_attr(feature = "exports", unsafe(no_mangle))]
#[allow(non_snake_case)]
pub extern "C" fn InitializeInjection() -> c_int {
    guarded(|| {
        // Some versions of CUPTI crash in a process that has no driver.
        if let Some(driver) = library::loaded_driver() {
            Runtime::Cuda.start(|| Box::new(backend::Cuda::new(driver)));
        }
    });
    1
}
