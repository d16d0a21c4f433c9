//! `perftap export`: windows in the formats of other tools, or as records for a plugin.
//!
//! Every export holds its own symbol names, so it can be read without the job's binaries. To add a format:
//!
//! 1. Write a file like `folded.rs`, which declares an `EXPORTER`, and add its `mod` line here. `shared.rs`
//!    has what most formats need.
//! 2. In `format.rs`, add a variant to `Format`, to `Format::ALL` and to `Format::exporter`. The crate does
//!    not compile until all three agree. The command line and its help follow from them.
//! 3. Add a command to `tests/golden/exports.txt`, and rewrite that file with `PERFTAP_UPDATE_GOLDEN=1`.
//!    Describe the format in `docs/export.md`.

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
