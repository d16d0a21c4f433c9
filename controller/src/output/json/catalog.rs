//! The document that `list --json` prints.

use serde::Serialize;

use super::availability::Availability;
use super::schema::SCHEMA;
use crate::analysis::Source;
use crate::output::catalog::{Catalog, CatalogEntry};

#[derive(Serialize)]
pub struct CatalogJson<'a> {
    schema: u32,
    events: Vec<CatalogEntryJson<'a>>,
    metrics: Vec<CatalogEntryJson<'a>>,
    libpfm: bool,
}

impl<'a> CatalogJson<'a> {
    pub fn of(catalog: &'a Catalog) -> Self {
        Self {
            schema: SCHEMA,
            events: catalog.events.iter().map(CatalogEntryJson::of).collect(),
            metrics: catalog.metrics.iter().map(CatalogEntryJson::of).collect(),
            libpfm: catalog.has_libpfm,
        }
    }
}

#[derive(Serialize)]
struct CatalogEntryJson<'a> {
    name: &'a str,
    description: &'a str,
    formula: Option<&'a str>,
    status: Availability,
    user_only: bool,
    why: Option<&'a str>,
}

impl<'a> CatalogEntryJson<'a> {
    fn of(entry: &'a CatalogEntry) -> Self {
        let missing = entry.source.as_ref().err();
        Self {
            name: &entry.name,
            description: &entry.description,
            formula: entry.formula.as_deref(),
            status: missing.map_or(Availability::Ok, Availability::of_missing),
            user_only: entry.source == Ok(Source::PerfUserOnly),
            why: missing.map(|missing| missing.why.as_str()),
        }
    }
}
