//! What only the shared library has: the C ABI, and the hooks that preloading puts on libc.

pub mod ffi;
pub mod preload;
