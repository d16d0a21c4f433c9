//! Unwinds Go, which has no `.eh_frame`, and which runs C and its own runtime on another stack.
//!
//! `table` reads the sizes of frames from the table that Go's runtime uses, and which no flag strips.
//! `goroutine` reads the stack from which C was called.

mod goroutine;
mod table;

pub use goroutine::GoroutineStack;
pub use table::{GoFunction, GoTable};
