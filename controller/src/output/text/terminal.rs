// SHIM
pub use super::layout::{columns, fit, join_lines as joined, table, wrap as wrapped};
pub use crate::support::terminal::{Style, printable};
