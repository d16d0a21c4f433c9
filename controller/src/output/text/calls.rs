//! The sections that look inside functions: callers and callees, and the hottest source lines.

use super::layout::{self, fit};
use super::names::{file_name, fit_name, fit_place, fit_python_line};
use super::tables::TableOptions;
use crate::analysis::calls::CallersAndCallees;
use crate::analysis::lines::{self, ChargedLine, SampledLine, SortOrder};
use crate::analysis::{Amount, Profile};
use crate::support::sum::saturating_sum;
use crate::support::terminal::Style;

const INLINED_TITLE: &str = "Hottest lines of inlined code";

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
            let weight = saturating_sum(rest.iter().map(|(_, amount)| amount.weight));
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

/// Renders the sections about the source lines of one function: its own, and those of the code inlined into it.
pub fn render_lines_of(
    function_calls: &CallersAndCallees<'_>,
    tables: &TableOptions,
    style: Style,
) -> Vec<Vec<String>> {
    let CallersAndCallees { profile, function, .. } = *function_calls;
    // What a line of one function calls matters as much as its own code, so these are sorted by total by default.
    let (max_rows, order) = (tables.max_rows(), tables.sort.unwrap_or(SortOrder::Total));
    if profile.tables.functions[function].python().is_some() {
        let lines = lines::of_python_function(profile, function);
        return vec![render_script_line_table(profile, lines, max_rows, order, style)];
    }
    let own_lines = lines::of_function(profile, function, order);
    let callees = lines::main_callees(profile, function);
    let format_share = profile.share_formatter();
    let mut rows = vec![layout::row(&["self", "total", "line", "mostly in"])];
    for ChargedLine { line, amounts } in own_lines.iter().take(max_rows) {
        rows.push(vec![
            format_share(amounts.own.weight),
            format_share(amounts.total.weight),
            fit_line(line),
            callees
                .get(line)
                .map(|callee| fit_name(&profile.tables.functions[*callee], 32))
                .unwrap_or_default(),
        ]);
    }
    let mut sections = Vec::new();
    if !own_lines.is_empty() {
        let title = layout::top_title("Hottest lines", max_rows, own_lines.len(), style);
        let mut section = layout::titled_table(title, ">><<", rows, style);
        section
            .push(style.dim("  A line's self includes inlined code. `perftap annotate` shows the source."));
        sections.push(section);
    }
    let inlined = lines::of_inlined_code(profile, Some(function), tables.order());
    sections.push(render_line_table(INLINED_TITLE, profile, inlined, max_rows, tables.order(), style));
    sections
}

/// Renders the hottest lines of Python, each with the native code that it calls.
pub fn render_script_lines(
    profile: &Profile,
    max_rows: usize,
    order: SortOrder,
    style: Style,
) -> Vec<String> {
    let mut lines = lines::of_python(profile);
    lines.retain(|line| order.lists(line.amounts));
    render_script_line_table(profile, lines, max_rows, order, style)
}

fn render_script_line_table(
    profile: &Profile,
    mut lines: Vec<ChargedLine<'_>>,
    max_rows: usize,
    order: SortOrder,
    style: Style,
) -> Vec<String> {
    if lines.is_empty() {
        return Vec::new();
    }
    lines.sort_by_key(|line| order.key(&line.amounts));
    let format_share = profile.share_formatter();
    let mut rows = vec![layout::row(&["self", "total", "line", "function"])];
    for ChargedLine { line, amounts } in lines.iter().take(max_rows) {
        rows.push(vec![
            format_share(amounts.own.weight),
            format_share(amounts.total.weight),
            fit_python_line(line.file, Some(line.number), 30),
            fit_name(&profile.tables.functions[line.function], 30),
        ]);
    }
    let title = layout::top_title("Hottest script lines", max_rows, lines.len(), style);
    layout::titled_table(title, ">><<", rows, style)
}

/// Renders the sections about the source lines of native code. The first charges inlined code to the line of the
/// function that holds it, as the table of functions does. The second has the lines of that inlined code.
pub fn render_lines(profile: &Profile, max_rows: usize, order: SortOrder, style: Style) -> Vec<Vec<String>> {
    let outermost = lines::of_all_functions(profile, order);
    let inlined = lines::of_inlined_code(profile, None, order);
    let charged = saturating_sum(outermost.iter().map(|line| line.amounts.own.weight));
    let mut sections = vec![
        render_line_table("Hottest lines", profile, outermost, max_rows, order, style),
        render_line_table(INLINED_TITLE, profile, inlined, max_rows, order, style),
    ];
    sections.retain(|section| !section.is_empty());

    let total_weight = profile.weight();
    let with_lines = saturating_sum(lines::innermost(profile).into_iter().map(|(_, amount)| amount.weight));
    // The names that the first release stored do not say from which line inlined code was called.
    for (weight, place) in [
        (total_weight.saturating_sub(with_lines), "code with no line information"),
        (with_lines.saturating_sub(charged), "inlined code whose calling line is unknown"),
    ] {
        if let Some(first) = sections.first_mut().filter(|_| weight > total_weight / 10) {
            let share = profile.share_formatter()(weight);
            first.push(style.dim(&format!("  {share} of the samples are in {place}.")));
        }
    }
    sections
}

/// The table has a column of totals only if it is sorted by them, since the hottest lines rarely call anything.
fn render_line_table(
    title: &str,
    profile: &Profile,
    mut lines: Vec<ChargedLine<'_>>,
    max_rows: usize,
    order: SortOrder,
    style: Style,
) -> Vec<String> {
    lines.retain(|line| order.lists(line.amounts));
    if lines.is_empty() {
        return Vec::new();
    }
    let format_share = profile.share_formatter();
    let has_totals = order == SortOrder::Total;
    let mut rows = vec![layout::row(&["self", "total", "line", "function"])];
    for ChargedLine { line, amounts } in lines.iter().take(max_rows) {
        rows.push(vec![
            format_share(amounts.own.weight),
            format_share(amounts.total.weight),
            fit_line(line),
            fit_name(&profile.tables.functions[line.function], if has_totals { 32 } else { 36 }),
        ]);
    }
    if !has_totals {
        for row in &mut rows {
            row.remove(1);
        }
    }
    let title = layout::top_title(title, max_rows, lines.len(), style);
    layout::titled_table(title, if has_totals { ">><<" } else { "><<" }, rows, style)
}

fn fit_line(line: &SampledLine<'_>) -> String {
    format!("{}:{}", fit(file_name(line.file), 22), line.number)
}
