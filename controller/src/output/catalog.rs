//! The findings of `perftap list`, from which its text and its JSON are made.

use crate::analysis::{Missing, Source};

/// The events and the built-in metrics that perftap knows by name.
pub struct Catalog {
    pub events: Vec<CatalogEntry>,
    pub metrics: Vec<CatalogEntry>,
    /// Whether libpfm4 is installed, which adds the CPU vendor's event names.
    pub has_libpfm: bool,
}

/// An event or a metric.
pub struct CatalogEntry {
    pub name: String,
    pub description: String,
    /// The formula of a metric. An event has none.
    pub formula: Option<String>,
    /// How this user can measure it on this machine, or why that is not possible.
    pub source: Result<Source, Missing>,
}
