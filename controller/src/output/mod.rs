//! Turns analysed windows into text, JSON, an HTML page, and the formats of other tools.
//!
//! Nothing here reads a recording or a session, parses arguments, or chooses where its output goes.

pub mod catalog;
pub mod checks;
mod dump_records;
pub mod export;
pub mod html;
pub mod json;
pub mod records;
mod stacks;
pub mod status;
pub mod text;
