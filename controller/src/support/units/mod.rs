//! Formats numbers for people to read, with no more digits than their measurement justifies.

mod estimate;
mod format;

pub use estimate::{Estimate, estimated_per_second};
pub use format::*;
