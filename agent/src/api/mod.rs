//! The Rust API, and the entry points that the controller calls.

pub mod agent;
pub mod counters;
pub mod error;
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
