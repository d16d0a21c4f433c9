//! Reads a recording from the disk: selects its windows, merges their stacks and symbolizes them.
//!
//! A recording is a directory with one subdirectory for each window. That holds a window file from each
//! agent that took part, the symbols that controllers have looked up (`HOST.names`), and sometimes a label.

mod container;
pub mod filter;
mod generated_code;
pub mod gpu;
pub mod heading;
pub mod label;
pub mod merge;
pub mod off_cpu;
mod parse;
pub mod period;
pub mod rates;
pub mod read;
pub mod read_many;
pub mod select;
pub mod stretch;
pub mod subsample;
mod sums;
pub mod symbols;
mod tables;
pub mod window_file;
