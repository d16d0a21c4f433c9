//! Reads the two formats in which runtimes tell profilers about the code that they generate.
//!
//! An agent reads them while a window is open, and the controller reads what is written only afterwards.

pub mod jitdump;
mod naming;
pub mod perf_map;

pub use naming::Naming;

/// A longer name is truncated.
pub const MAX_NAME_BYTES: usize = 1024;
