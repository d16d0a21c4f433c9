//! `list`: events and metrics, and whether this user can have each here.

use perftap_agent::probe;
use perftap_common::event::{self, Event, Level};
use perftap_common::metric::{self, BUILTIN};
use perftap_common::recording::frame::{Missing, Source};
use perftap_common::spec::Spec;

use crate::cli::arguments::List;
use crate::output::text::catalog::{self, Entry};
use crate::session::libpfm;
use crate::support::console;
use crate::support::failure::Outcome;

pub fn list(list: &List) -> Outcome {
    let catalog = libpfm::catalog();
    let basic = event::basic()
        .into_iter()
        .map(|(name, code, what)| (Event { name, code, level: Level::Permitted, group: None }, what));
    let in_sysfs = catalog.named_in_sysfs().into_iter().filter_map(|(pmu, name)| {
        Some((catalog.event(&format!("{pmu}/{name}/")).ok()?, format!("named by the {pmu} PMU")))
    });
    let pattern = list.pattern.as_deref().unwrap_or_default().to_lowercase();
    let is_wanted = |name: &str, what: &str| {
        name.to_lowercase().contains(&pattern) || what.to_lowercase().contains(&pattern)
    };

    let events = basic.chain(in_sysfs).filter(|(event, what)| is_wanted(&event.name, what));
    let events: Vec<Entry> = events
        .map(|(event, description)| Entry {
            name: event.name.clone(),
            description,
            formula: None,
            source: try_out(vec![event]),
        })
        .collect();
    let metrics =
        BUILTIN.iter().filter(|(name, _, what)| is_wanted(name, what)).map(|(name, formula, what)| Entry {
            name: (*name).into(),
            description: (*what).into(),
            formula: Some((*formula).into()),
            source: try_out(metric::events_of_builtin(name).unwrap_or_default()),
        });
    let metrics: Vec<Entry> = metrics.collect();
    if list.format.json {
        console::emit_json(&catalog::json(&events, &metrics, libpfm::is_installed()))?;
    } else {
        console::emit_text(&catalog::render(&events, &metrics, libpfm::is_installed(), console::style()))?;
    }
    Ok(0)
}

/// The least that can be had of any of the events.
fn try_out(counters: Vec<Event>) -> Result<Source, Missing> {
    let tried = probe::abilities(&Spec { counters, rate: None, ..Spec::default() }).counters;
    let sources: Vec<Source> = tried.into_iter().map(|counter| counter.source).collect::<Result<_, _>>()?;
    Ok(if sources.contains(&Source::PerfUserOnly) { Source::PerfUserOnly } else { Source::Perf })
}
