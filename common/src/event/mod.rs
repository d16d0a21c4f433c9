//! Translates events from perf's syntax into the numbers that the kernel wants.
//!
//! A *list* is events and `{groups}` separated by commas. Several lists separated by semicolons are
//! *sets*, which successive windows count in rotation. `catalog` parses both, and looks names up in the
//! built-in table (`names`), in sysfs (`pmu`) and in tracefs (`tracepoint`).

mod catalog;
mod code;
mod definition;
mod error;
mod names;
pub mod pmc;
pub mod pmu;
mod syntax;
mod tracepoint;

pub use catalog::{Catalog, parse_event, parse_list, parse_sets};
pub use code::EventCode;
pub(crate) use definition::add_missing;
pub use definition::{Event, Level, spell};
pub use error::{EventError, MAX_EVENTS, MAX_SETS, SpellingError};
pub use names::{BuiltinEvent, builtin_events};
