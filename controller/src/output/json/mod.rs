//! The typed model of perftap's results, which serialises to the JSON that `--json` prints.
//!
//! Each `*Json` struct is one JSON object, with its fields in the order in which they are printed. The HTML
//! page, the plugins and the Rust library's `records` are made from the same structs. Scripts rely on the
//! names, so a field may be added, but never renamed or removed. `docs/reports.md` describes each field.

mod annotation;
mod availability;
mod by_name;
mod catalog;
mod checks;
mod counter;
mod diff;
mod dump;
mod functions;
mod gpu;
mod moments;
mod overview;
mod process;
mod ranks;
mod region;
mod report;
mod schema;
mod unnamed;
mod unsampled;
mod window;

pub use annotation::AnnotationJson;
pub use availability::{Availability, describe_missing};
pub use by_name::ByName;
pub use catalog::CatalogJson;
pub use checks::ChecksJson;
pub use counter::{CounterJson, CountersJson};
pub use diff::DiffJson;
pub use dump::DumpJson;
pub use functions::{FunctionJson, ScriptFunctionJson, ScriptLineJson};
pub use gpu::GpuJson;
pub use overview::OverviewJson;
pub use process::{ProcessJson, ThreadJson};
pub use region::{IpcJson, RegionJson};
pub use report::ReportJson;
pub use schema::SCHEMA;
pub use window::{WindowJson, WindowSummaryJson};
