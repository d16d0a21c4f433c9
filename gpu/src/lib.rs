//! The *tracers*, which record what a job's GPU runtimes do. This crate is built as `libperftap-gpu.so`.
//!
//! A runtime loads that library only if `perftap run --gpu` has named it in the environment. Each runtime in a process
//! then gets a tracer, whose thread shares the job's descriptor table and makes every call of the vendor's profiling
//! library. It sends what it has recorded to the process's agent, and writes no file.
//!
//! | folder | job | must not know |
//! |---|---|---|
//! | `cuda`, `opencl`, `rocm` | The *back ends*, which turn a vendor's records into `Work`, and report the job's calls | The agent, the recording |
//! | `tracer` | Follows the agent's requests, joins calls with their work, and encodes both | Any vendor |
//! | `loader`, `guard` | Find shared libraries; keep a fault from reaching the job | Tracing |
//!
//! This crate serves `perftap`, which pins its exact version. It has no API that other programs may rely on.
#![doc(hidden)]

pub mod cuda;
mod guard;
pub mod loader;
pub mod opencl;
pub mod rocm;
mod tracer;
