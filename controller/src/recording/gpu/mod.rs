//! Merges the GPU traces of a window's files. It does no I/O.
//!
//! Several processes may share a device, and it is idle only while none of them has work on it. So the traces stay
//! encoded, at about ten bytes for each kernel, until all files have been read. They are then decoded a host at a time.
//!
//! | module | job |
//! |---|---|
//! | `file` | Takes a file's traces, and the evidence of what its launching threads were doing |
//! | `merger` | Keeps the traces until all files have been read |
//! | `host` | Decodes one host's traces, and puts their work on its devices |
//! | `totals` | Sums the work and the calls that the filter selects |
//! | `stacks` | Shares exact times out between sampled stacks |
//! | `device` | Divides a device's time into its kinds of work, and finds its gaps |
//! | `idle` | Shares the gaps out between the stacks of the threads that ended them |
//! | `sums` | The result |
//! | `join` | Adds the results of several windows together |

mod device;
mod file;
mod host;
mod idle;
mod join;
mod merger;
mod stacks;
mod sums;
mod totals;

pub use merger::GpuMerger;
pub use sums::*;
