//! Reads a recording's files, names their addresses and merges their stacks.

pub mod filter;
pub mod merge;
pub mod read;
pub mod symbols;
