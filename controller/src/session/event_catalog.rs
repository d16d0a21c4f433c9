//! `perftap list`: the events and metrics that perftap knows, and whether this user can measure each here.
//!
//! The names that only libpfm4 knows are not listed, though they can be measured.

use perftap_agent::probe;
use perftap_common::event::{self, BuiltinEvent, Event};
use perftap_common::metric::{self, BuiltinMetric};
use perftap_common::recording::frame::{Missing, MissingStatus, Source};
use perftap_common::spec::Spec;

use super::libpfm;
use crate::output::catalog::{Catalog, CatalogEntry};

/// Returns the events and metrics that have `pattern` in their name or description, ignoring case.
pub fn search(pattern: &str) -> Catalog {
    let pattern = pattern.to_lowercase();
    let is_wanted = |name: &str, description: &str| {
        name.to_lowercase().contains(&pattern) || description.to_lowercase().contains(&pattern)
    };
    let mut catalog = Catalog { events: Vec::new(), metrics: Vec::new(), has_libpfm: libpfm::is_installed() };
    for (event, description) in known_events() {
        if is_wanted(&event.name, &description) {
            let name = event.name.clone();
            catalog.events.push(CatalogEntry {
                name,
                description,
                formula: None,
                source: try_events(vec![event]),
            });
        }
    }
    for &BuiltinMetric { name, formula, description } in metric::BUILTIN_METRICS.iter() {
        if is_wanted(name, description) {
            catalog.metrics.push(CatalogEntry {
                name: name.into(),
                description: description.into(),
                formula: Some(formula.into()),
                source: if metric::GPU_COUNTERS.iter().any(|counter| formula.contains(counter)) {
                    gpu_source()
                } else {
                    try_events(metric::events_of_builtin(name).unwrap_or_default())
                },
            });
        }
    }
    catalog
}

/// Returns perf's generic events and those that a PMU names in sysfs, each with its description.
fn known_events() -> Vec<(Event, String)> {
    let mut events = Vec::new();
    for BuiltinEvent { name, code, description } in event::builtin_events() {
        events.push((Event::new(name, code), description));
    }
    let resolver = libpfm::catalog();
    for (pmu, name) in resolver.named_in_sysfs() {
        if let Ok(event) = resolver.parse_event(&format!("{pmu}/{name}/")) {
            let description = match &event.scale {
                Some(scale) if !scale.unit.is_empty() => format!("named by the {pmu} PMU, in {}", scale.unit),
                _ => format!("named by the {pmu} PMU"),
            };
            events.push((event, description));
        }
    }
    events
}

/// Opens the events. Returns why one of them cannot be counted, or else whether any leaves out the kernel.
fn try_events(counters: Vec<Event>) -> Result<Source, Missing> {
    let mut most_limited = Source::Perf;
    for counter in probe::measurable(&Spec { counters, rate: None, ..Spec::default() }).counters {
        if counter.source? == Source::PerfUserOnly {
            most_limited = Source::PerfUserOnly;
        }
    }
    Ok(most_limited)
}

/// Only `perftap doctor` goes as far as to open a GPU.
fn gpu_source() -> Result<Source, Missing> {
    if ["/dev/nvidiactl", "/dev/dxg", "/dev/kfd"].iter().any(|device| std::path::Path::new(device).exists()) {
        return Ok(Source::Gpu);
    }
    Err(Missing { status: MissingStatus::Unsupported, why: "this machine has no GPU".into() })
}
