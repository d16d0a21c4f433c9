//! The text of `perftap list`: a table of events, a table of metrics, and their footnotes.

use indexmap::IndexSet;

use super::layout;
use crate::analysis::Source;
use crate::output::catalog::{Catalog, CatalogEntry};
use crate::support::terminal::Style;

pub fn render(catalog: &Catalog, style: Style) -> String {
    let mut footnotes = IndexSet::new();
    let mut lines = Vec::new();
    for (title, entries) in [("event", &catalog.events), ("metric", &catalog.metrics)] {
        if entries.is_empty() {
            continue;
        }
        let mut rows = vec![layout::row(&[title, "here", "meaning"])];
        for entry in entries {
            let availability = availability_cell(entry, &mut footnotes);
            rows.push(layout::row(&[&entry.name, &availability, &entry.description]));
            if let Some(formula) = &entry.formula {
                rows.push(layout::row(&["", "", &format!("= {formula}")]));
            }
        }
        lines.extend(layout::table("<<<", rows, style));
        lines.push(String::new());
    }
    for (number, footnote) in (1..).zip(footnotes) {
        lines.extend(layout::wrap(&format!("  ({number}) "), footnote));
    }
    let vendor_events = if catalog.has_libpfm {
        "the CPU maker's names that libpfm4 knows"
    } else {
        "once libpfm4 is installed, the CPU maker's names"
    };
    let other_events = format!(
        "Also: raw codes (r1a8), PMU/TERM=VALUE/, tracepoints (sched:sched_switch), breakpoints \
         (mem:ADDRESS:w) and {vendor_events}."
    );
    lines.extend(layout::wrap("  ", &other_events));
    layout::join_lines(lines)
}

/// Returns `yes` or `no`, with the number of a footnote if there is more to say. Entries that have the same
/// reason share a footnote.
fn availability_cell<'a>(entry: &'a CatalogEntry, footnotes: &mut IndexSet<&'a str>) -> String {
    let (answer, footnote) = match &entry.source {
        Ok(Source::PerfUserOnly) => ("yes", "without the kernel's share, which this user may not see"),
        Ok(_) => return "yes".into(),
        Err(missing) => ("no", missing.why.as_str()),
    };
    let (index, _) = footnotes.insert_full(footnote);
    format!("{answer} ({})", index + 1)
}
