//! Gives the source lines and the instructions of one function their samples, for `annotate`.
//!
//! `choice` finds the function that a name means, and `samples` says which code and files are needed. Once the
//! caller has read those, `listing` puts them together, and `extent` finds where the function is in its file.

mod choice;
mod extent;
mod listing;
mod samples;

pub use choice::find_candidates;
pub use listing::{Annotation, InstructionListing, ListedInstruction, NoInstructions, SourceListing};
pub use samples::FunctionSamples;
