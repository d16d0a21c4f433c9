//! Turns the model into text and JSON. Nothing here writes to the terminal or reads a recording.
#![forbid(unsafe_code)]

pub mod catalog;
pub mod checks;
pub mod detail;
pub mod diff;
pub mod off_cpu;
pub mod overview;
pub mod ranks;
pub mod regions;
pub mod status;
pub mod summary;
mod tasks;
pub mod terminal;
