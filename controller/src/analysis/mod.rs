//! Analyses what was read of a window. It touches no file, process or shared memory.
//!
//! `model` has the types that every report and export is made from, and `aggregate` builds them from a
//! window's files. The other modules answer questions about a finished model.
#![forbid(unsafe_code)]

mod aggregate;
pub mod annotation;
pub mod calls;
pub mod diff;
pub mod dump;
pub mod fail_if;
pub mod frame_choice;
pub mod gpu;
pub mod hotness;
pub mod lines;
mod model;
mod operators;
pub mod scripts;
pub mod stack_sums;
pub mod trends;
pub mod waiting;
mod wall;

pub use aggregate::{WindowMerger, build_dump, build_window};
pub use model::*;
