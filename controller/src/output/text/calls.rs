//! The sections that look inside functions: callers and callees, and the hottest source lines.

use super::layout::{self, fit};
use crate::analysis::calls::{self, CallersAndCallees, SampledLine};
use crate::analysis::{Amount, Window};
use crate::support::terminal::Style;

/// Renders a function below its callers and above its callees. Past `max_each` callers or callees, one row
/// sums up the rest.
pub fn render_callers_and_callees(
    window: &Window,
    function_calls: &CallersAndCallees,
    max_each: usize,
    style: Style,
) -> Vec<String> {
    let functions = &window.profile.tables.functions;
    let format_share = window.profile.share_formatter();
    let row = |prefix: &str, weight: u64, name: &str, module: &str| {
        vec![format_share(weight), format!("{prefix}{}", fit(name, 50 - prefix.len())), fit(module, 18)]
    };
    let call_rows = |prefix: &str, calls: &[(Option<usize>, Amount)], placeholder: &str| {
        let (shown, rest) = calls.split_at(max_each.min(calls.len()));
        let mut rows = Vec::new();
        for (index, amount) in shown {
            rows.push(match index {
                Some(index) => row(prefix, amount.weight, &functions[*index].name, &functions[*index].module),
                None => row(prefix, amount.weight, placeholder, ""),
            });
        }
        if !rest.is_empty() {
            let weight = rest.iter().map(|(_, amount)| amount.weight).fold(0, u64::saturating_add);
            rows.push(row(prefix, weight, &format!("({} more)", rest.len()), ""));
        }
        rows
    };
    let function = &functions[function_calls.function];
    let mut rows = call_rows("  from ", &function_calls.callers, "(no caller was found)");
    rows.push(row("", function_calls.total.weight, &function.name, &function.module));
    rows.extend(call_rows("    in ", &function_calls.callees, "(its own code)"));

    let mut lines = vec![style.bold("Callers and callees")];
    lines.extend(layout::columns("><<", rows));
    lines
}

/// Renders the hottest source lines of the window, or only those of the function with the index `within`.
pub fn render_lines(window: &Window, within: Option<usize>, max_rows: usize, style: Style) -> Vec<String> {
    let profile = &window.profile;
    let source_lines = calls::by_line(profile, within);
    if source_lines.is_empty() {
        return Vec::new();
    }
    let format_share = profile.share_formatter();
    let mut rows = vec![layout::row(&["self", "line", "function"])];
    for (SampledLine { file, number, function }, amount) in source_lines.iter().take(max_rows) {
        let file_name = file.rsplit('/').next().unwrap_or(file);
        rows.push(vec![
            format_share(amount.weight),
            format!("{}:{number}", fit(file_name, 22)),
            fit(&profile.tables.functions[*function].name, 36),
        ]);
    }
    let title = layout::top_title("Hottest lines", max_rows, source_lines.len(), style);
    let mut lines = layout::titled_table(title, "><<", rows, style);

    let total_weight = profile.weight();
    let with_lines = source_lines.iter().map(|(_, amount)| amount.weight).fold(0, u64::saturating_add);
    let without_lines = total_weight - with_lines;
    if within.is_none() && without_lines > total_weight / 10 {
        let share = format_share(without_lines);
        lines.push(style.dim(&format!("  {share} of the samples are in code with no line information.")));
    }
    lines
}
