//! What only the shared library has. One library is preloaded, linked from C and loaded by Python.
//!
//! - [`ffi`] exports the C API, and the entry points of NVTX and ROCTx.
//! - [`preload`] starts an agent when the library is loaded, and interposes on the calls of libc that the
//!   agent must know of.

pub mod ffi;
pub mod preload;
