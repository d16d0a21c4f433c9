//! Unwinds the copy of a user stack that a sample carries.
//!
//! `walk` is the loop over a sample's frames (`frame`). For each address it asks a [`CodeLookup`] for a
//! [`Step`], which says how to reach the caller, and `caller` takes that step. `kernel_chain` continues where
//! the copy ends. `plain_walk` is a shortcut for the stacks in which each step has a `plain_rule`.
//!
//! Most steps are rules from DWARF call frame information (CFI). `image` reads the ELF file, `index` holds its
//! tables, `eh_frame` and `debug_frame` find an `entry` with the help of `search`, and `rule` decodes and
//! applies it. `go_table` reads Go's own table, and `goroutine` the stack from which Go has called C.
//!
//! Where there is no table, `x86_64` and `aarch64` read the instructions. `inferences` asks for those of x86-64,
//! and keeps the answers in an `inference_cache`. `fallback` takes the steps that need no rule.
//!
//! A blocked thread shows hardly any registers. Its frame pointer comes from a function's prologue, or from a
//! `scan` of its stack, whose results `tail_calls` helps to rank.
//!
//! This layer knows nothing of mappings or symbols.

mod aarch64;
mod arch;
mod caller;
mod debug_frame;
mod eh_frame;
mod entry;
mod fallback;
mod frame;
mod go_table;
mod goroutine;
pub mod image;
mod index;
mod inference_cache;
mod inferences;
mod kernel_chain;
mod lookup;
mod plain_rule;
mod plain_walk;
mod rule;
mod scan;
mod search;
mod state;
mod step;
mod tail_calls;
mod walk;
mod x86_64;

#[cfg(test)]
mod tests;

pub use arch::Arch;
pub use frame::UserFrame;
pub use index::IndexedImage;
pub use inference_cache::Inferences;
pub use lookup::{CodeLookup, CodePoint};
pub use plain_rule::PlainPoint;
pub use step::Step;
pub use walk::{unwind, unwind_blocked};
