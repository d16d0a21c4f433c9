//! `list`.

use serde_json::{Value, json};

use super::terminal::{self, Style};
use crate::analysis::{Missing, Source};
use crate::output::json::{SCHEMA, status};

pub struct Entry {
    pub name: String,
    pub description: String,
    pub formula: Option<String>,
    pub source: Result<Source, Missing>,
}

pub fn json(events: &[Entry], metrics: &[Entry], has_libpfm: bool) -> Value {
    let entry = |entry: &Entry| {
        json!({
            "name": entry.name,
            "description": entry.description,
            "formula": entry.formula,
            "status": entry.source.as_ref().map_or_else(status, |_| "ok"),
            "user_only": entry.source == Ok(Source::PerfUserOnly),
            "why": entry.source.as_ref().err().map(|missing| &missing.why),
        })
    };
    let all = |entries: &[Entry]| entries.iter().map(entry).collect::<Vec<_>>();
    json!({"schema": SCHEMA, "events": all(events), "metrics": all(metrics), "libpfm": has_libpfm})
}

pub fn render(events: &[Entry], metrics: &[Entry], has_libpfm: bool, style: Style) -> String {
    let mut notes: Vec<String> = Vec::new();
    let mut lines = Vec::new();
    for (title, entries) in
        [("event", events), ("metric", metrics)].into_iter().filter(|(_, entries)| !entries.is_empty())
    {
        let mut rows = vec![[title, "here", "meaning"].map(String::from).to_vec()];
        for entry in entries {
            let (answer, note) = match &entry.source {
                Ok(Source::PerfUserOnly) => {
                    ("yes", Some("without the kernel's share, which this user may not see"))
                }
                Ok(_) => ("yes", None),
                Err(missing) => ("no", Some(missing.why.as_str())),
            };
            let number = note.map(|note| {
                notes.extend((!notes.iter().any(|known| known == note)).then(|| note.into()));
                format!(" ({})", notes.iter().take_while(|known| *known != note).count() + 1)
            });
            rows.push(vec![
                entry.name.clone(),
                format!("{answer}{}", number.unwrap_or_default()),
                entry.description.clone(),
            ]);
            rows.extend(
                entry
                    .formula
                    .iter()
                    .map(|formula| vec![String::new(), String::new(), format!("= {formula}")]),
            );
        }
        lines.extend(terminal::table("<<<", rows, style));
        lines.push(String::new());
    }
    lines.extend(
        (1..).zip(&notes).flat_map(|(number, note)| terminal::wrapped(&format!("  ({number}) "), note)),
    );
    let vendor = if has_libpfm {
        "the CPU maker's names that libpfm4 knows"
    } else {
        "once libpfm4 is installed, the CPU maker's names"
    };
    let others = format!(
        "Also: raw codes (r1a8), PMU/TERM=VALUE/, tracepoints (sched:sched_switch), breakpoints (mem:ADDRESS:w) and {vendor}."
    );
    lines.extend(terminal::wrapped("  ", &others));
    terminal::joined(lines)
}
