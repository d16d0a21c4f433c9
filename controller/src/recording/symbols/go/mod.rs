//! Finds functions, inlined calls and source lines in the tables that Go's runtime keeps for its tracebacks.
//!
//! A stripped program still has them. `module_data` finds them in the file, and `table` reads them. The
//! formats are those of Go 1.16 and later, on 64-bit little-endian machines.

mod image;
mod module_data;
mod table;

pub use module_data::{find_table, is_go};
