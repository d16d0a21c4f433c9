//! What every view shows of Python's frames, and of stacks that are cut, guessed or unnamed.
//!
//! The recordings are written here, so that every figure has an exact answer.

pub mod made_up;
mod marks;
mod python;
mod rates;
mod unnamed;
