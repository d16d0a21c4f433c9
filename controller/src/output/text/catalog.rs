// SHIM
use crate::output::catalog::Catalog;
pub use crate::output::catalog::CatalogEntry as Entry;
use crate::support::terminal::Style;

fn convert(events: &[Entry], metrics: &[Entry], has_libpfm: bool) -> Catalog {
    let copy = |e: &Entry| Entry {
        name: e.name.clone(),
        description: e.description.clone(),
        formula: e.formula.clone(),
        source: e.source.clone(),
    };
    Catalog {
        events: events.iter().map(copy).collect(),
        metrics: metrics.iter().map(copy).collect(),
        has_libpfm,
    }
}

pub fn json(events: &[Entry], metrics: &[Entry], has_libpfm: bool) -> serde_json::Value {
    serde_json::json!(crate::output::json::CatalogJson::of(&convert(events, metrics, has_libpfm)))
}

pub fn render(events: &[Entry], metrics: &[Entry], has_libpfm: bool, style: Style) -> String {
    super::list::render(&convert(events, metrics, has_libpfm), style)
}
