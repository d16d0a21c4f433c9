//! The options of a start, as plain structs that the command line and the library both fill in.
//!
//! They are checked before anything opens. They are also sent to other nodes as JSON, so the serialized
//! names of their fields must not change.

pub mod counter_file;
mod measure;
mod schedule;
mod start;

pub use measure::MeasureOptions;
pub use schedule::{RegionEntry, ScheduleOptions, check_condition_syntax, future_unix_ns};
pub use start::StartOptions;
