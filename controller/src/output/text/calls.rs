//! The sections that look inside functions: callers and callees, and the hottest source lines.

use super::layout::{self, fit};
use super::names::{fit_name, fit_place, fit_python_line};
use crate::analysis::calls::{self, CallersAndCallees, SampledLine, ScriptLine};
use crate::analysis::{Amount, Profile};
use crate::support::terminal::Style;

/// Renders a function below its callers and above its callees. Past `max_each` callers or callees, one row
/// sums up the rest.
pub fn render_callers_and_callees(
    function_calls: &CallersAndCallees<'_>,
    max_each: usize,
    style: Style,
) -> Vec<String> {
    let functions = &function_calls.profile.tables.functions;
    let format_share = function_calls.profile.share_formatter();
    let is_python = functions[function_calls.function].python().is_some();
    let (name_width, place_width) = if is_python { (40, 28) } else { (50, 18) };
    let function_row = |prefix: &str, weight: u64, index: usize| {
        let name = fit_name(&functions[index], name_width - prefix.len());
        vec![format_share(weight), format!("{prefix}{name}"), fit_place(&functions[index], place_width)]
    };
    let text_row =
        |prefix: &str, weight: u64, text: &str| vec![format_share(weight), format!("{prefix}{text}")];
    let call_rows = |prefix: &str, calls: &[(Option<usize>, Amount)], placeholder: &str| {
        let (shown, rest) = calls.split_at(max_each.min(calls.len()));
        let mut rows = Vec::new();
        for (index, amount) in shown {
            rows.push(match index {
                Some(index) => function_row(prefix, amount.weight, *index),
                None => text_row(prefix, amount.weight, placeholder),
            });
        }
        if !rest.is_empty() {
            let weight = rest.iter().map(|(_, amount)| amount.weight).fold(0, u64::saturating_add);
            rows.push(text_row(prefix, weight, &format!("({} more)", rest.len())));
        }
        rows
    };
    let mut rows = call_rows("  from ", &function_calls.callers, "(no caller was found)");
    rows.push(function_row("", function_calls.total.weight, function_calls.function));
    rows.extend(call_rows("    in ", &function_calls.callees, "(its own code)"));

    let mut lines = vec![style.bold("Callers and callees")];
    lines.extend(layout::columns("><<", rows));
    lines
}

/// Renders the hottest source lines of one function.
pub fn render_lines_of(function_calls: &CallersAndCallees<'_>, max_rows: usize, style: Style) -> Vec<String> {
    let CallersAndCallees { profile, function, .. } = *function_calls;
    match profile.tables.functions[function].python() {
        Some(_) => {
            render_script_line_table(profile, &calls::script_lines_of(profile, function), max_rows, style)
        }
        None => render_lines(profile, Some(function), max_rows, style),
    }
}

/// Renders the hottest lines of Python, each with the native code that it calls.
pub fn render_script_lines(profile: &Profile, max_rows: usize, style: Style) -> Vec<String> {
    let mut lines = calls::by_script_line(profile);
    lines.retain(|line| line.own.samples > 0);
    render_script_line_table(profile, &lines, max_rows, style)
}

fn render_script_line_table(
    profile: &Profile,
    lines: &[ScriptLine<'_>],
    max_rows: usize,
    style: Style,
) -> Vec<String> {
    if lines.is_empty() {
        return Vec::new();
    }
    let format_share = profile.share_formatter();
    let mut rows = vec![layout::row(&["self", "total", "line", "function"])];
    for ScriptLine { line, own, total } in lines.iter().take(max_rows) {
        rows.push(vec![
            format_share(own.weight),
            format_share(total.weight),
            fit_python_line(line.file, Some(line.number), 30),
            fit_name(&profile.tables.functions[line.function], 30),
        ]);
    }
    let title = layout::top_title("Hottest script lines", max_rows, lines.len(), style);
    layout::titled_table(title, ">><<", rows, style)
}

/// Renders the hottest source lines of native code, or only those of the function with the index `within`.
pub fn render_lines(profile: &Profile, within: Option<usize>, max_rows: usize, style: Style) -> Vec<String> {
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
            fit_name(&profile.tables.functions[*function], 36),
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
