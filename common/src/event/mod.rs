//! Translates events from perf's syntax into the numbers that the kernel wants.
//!
//! A *list* is events and `{groups}` separated by commas. Several lists separated by semicolons are
//! *sets*, which successive windows count in rotation. `list` parses both. `catalog` parses one event, with
//! its `modifiers` and `terms`, and looks its name up in the built-in table (`names`), in sysfs (`pmu`) and
//! in tracefs (`tracepoint`). `encoding` says how an event is stored on the board.

mod catalog;
mod code;
mod definition;
mod encoding;
mod error;
mod list;
mod modifiers;
mod names;
pub mod pmc;
pub mod pmu;
mod syntax;
mod terms;
#[cfg(test)]
mod tests;
mod tracepoint;

pub use catalog::{Catalog, parse_event};
pub use code::EventCode;
pub(crate) use definition::add_missing;
pub use definition::{Event, Rate, Scale, spell, unused_name};
pub(crate) use encoding::name_behind_placeholder;
pub use error::{EventError, MAX_EVENTS};
pub use list::{parse_list, parse_sets};
pub use modifiers::{Level, Modifiers};
pub use names::{BuiltinEvent, builtin_events};
pub use terms::find_on_pmu;
