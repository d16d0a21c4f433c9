//! The crate's public API, which `lib.rs` re-exports. The hidden modules serve only the `perftap` command,
//! which pins this crate's exact version, so they may change in any release.

pub mod agent;
pub mod counters;
#[doc(hidden)]
pub mod dump;
pub mod error;
mod event_names;
pub mod instruction_counter;
#[doc(hidden)]
pub mod load;
#[doc(hidden)]
pub mod outside;
#[doc(hidden)]
pub mod probe;
pub mod region;
pub mod sampler;
pub mod window;
