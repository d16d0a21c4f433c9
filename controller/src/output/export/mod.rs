//! `perftap export`: windows in the formats of other tools, or as records for a plugin.
//!
//! Every export holds its own symbol names, so it can be read without the job's binaries.
//! ARCHITECTURE.md says how to add a format.

mod csv;
mod destination;
mod exporter;
mod exposition;
mod firefox;
mod firefox_markers;
mod folded;
mod format;
mod json;
mod openmetrics;
mod perfetto;
pub mod plugin;
mod pprof;
mod proto;
mod shared;

pub use destination::{Destination, WindowWriter};
pub use exporter::Layout;
pub use format::Format;
pub use shared::profile_of;
