//! The text of `perftap doctor`.

use super::layout;
use crate::output::checks::Check;
use crate::support::terminal::Style;

pub fn render(checks: &[Check], style: Style) -> String {
    let name_width = checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
    let mut lines = Vec::new();
    for check in checks {
        let answer = if check.works { "yes" } else { "no" };
        let mut paragraph = layout::wrap(&format!("{answer:3}  {:name_width$}  ", check.name), &check.detail);
        if !check.works {
            // The colour is added after wrapping, which would count its escape codes as columns.
            paragraph[0].replace_range(..answer.len(), &style.warning(answer));
        }
        lines.extend(paragraph);
    }
    layout::join_lines(lines)
}
