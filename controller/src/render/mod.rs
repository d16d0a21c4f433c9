//! Turns the model into text and JSON. Nothing here writes to the terminal or reads a recording.
#![forbid(unsafe_code)]

pub mod catalog;
pub mod checks;
pub mod folded;
pub mod json;
pub mod status;
pub mod summary;
pub mod text;
pub mod units;
