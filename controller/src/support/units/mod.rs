//! Formats numbers for people to read, with no more digits than their measurement justifies.

mod clock;
mod estimate;
mod format;

pub use clock::{clock_time, clock_time_after, format_instant};
pub use estimate::{Estimate, estimated_per_second};
pub use format::*;
