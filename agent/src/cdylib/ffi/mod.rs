//! The C ABI, which `include/perftap.h` declares and the Python package calls, and the adapters that turn
//! NVTX's and ROCTx's ranges into regions.
//!
//! No panic leaves an exported function. Each one that takes a pointer accepts null, and either gives it
//! a meaning or reports an error.

mod agent;
mod counters;
mod errors;
mod gpu;
mod nvtx;
mod push_pop;
mod regions;
mod roctx;
mod strings;
