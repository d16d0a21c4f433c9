//! Feeds arbitrary bytes to each of the controller's parsers, for `fuzz/` and for a seeded unit test.
//!
//! Each entry point panics only if it has found a fault. None writes a file, starts a process or touches a
//! session. To add one, list it in [`TARGETS`] with some valid inputs, and give it a file in `fuzz/fuzz_targets`.

mod binaries;
mod cluster;
mod libraries;
mod options;
mod seeds;
#[cfg(test)]
mod tests;
mod windows;

pub use binaries::{elf, kallsyms, symbol_name};
pub use cluster::{cluster_message, slurm};
pub use options::{command_line, counter_file, selection};
pub use seeds::{FuzzTarget, TARGETS};
pub use windows::window;
