//! The text of `perftap diff`. The two windows are called A and B.

use unicode_width::UnicodeWidthStr;

use super::gpu::{mean_cells, render_host_changes, share_cells};
use super::layout::{self, fit, or_dash};
use super::moments;
use super::names::{fit_kernel, fit_name, fit_place};
use crate::analysis::diff::gpu::{self, GpuDiff};
use crate::analysis::diff::{Diff, FALSE_ALARM_RATE, ShareChange};
use crate::analysis::{NoSamples, Window};
use crate::support::terminal::Style;
use crate::support::units::{
    Estimate, MAX_SAMPLES_FOR_WHOLE_PERCENTS, count, estimated_per_second, number, per_second, plural, share,
    time,
};

/// The number of functions that are shown although their change could be chance.
const MAX_INSIGNIFICANT: usize = 3;

/// The columns that the name of a function and the name of its module have between them.
const NAME_AND_MODULE_WIDTH: usize = 43;

/// Renders the comparison, with at most `max_functions` significant changes.
pub fn render(diff: &Diff<'_>, max_functions: usize, style: Style) -> String {
    let [a, b] = diff.windows;
    let mut heading = [describe_window("A", a, style), describe_window("B", b, style)].concat();
    if let Some(filter) = &a.filter {
        heading.extend(layout::wrap("  ", &format!("samples in {filter}")));
    }
    heading.extend(a.time_kind().map(|kind| format!("  shares are of {}", kind.describe())));
    let warnings = diff.warnings.iter().flat_map(|warning| layout::wrap("  ! ", warning)).collect();
    layout::join_sections([
        heading,
        diff.gpu.as_ref().map(|gpu| render_gpu(gpu, max_functions, style)).unwrap_or_default(),
        diff.gpu.as_ref().map(|gpu| render_host_changes(gpu, max_functions, style)).unwrap_or_default(),
        render_functions(diff, max_functions, style),
        render_counters(diff, style),
        warnings,
    ])
}

fn describe_window(letter: &str, window: &Window, style: Style) -> Vec<String> {
    let label = window.label.as_ref().map(|label| format!(" \"{}\"", fit(label, 18))).unwrap_or_default();
    let session = fit(&window.session, 14);
    let duration =
        window.duration_ns.map(|duration_ns| format!(", {}", time(duration_ns))).unwrap_or_default();
    let samples = match window.sample_count() {
        Ok(samples) => plural(samples as usize, "sample", "samples"),
        Err(NoSamples::Filtered) => "none chosen".into(),
        Err(_) => "not sampled".into(),
    };
    let windows = moments::name_windows(window);
    let mut lines =
        vec![format!("{} {windows}{label} of {session}{duration}, {samples}", style.bold(letter))];
    lines.extend(moments::describe_when(window).map(|when| format!("  {when}")));
    lines
}

/// Renders the shares of the devices' time, and then the kernels whose shares have changed most.
fn render_gpu(diff: &GpuDiff<'_>, max_kernels: usize, style: Style) -> Vec<String> {
    let mut rows = vec![layout::row(&["points", "A", "B", "a call in A", "in B", ""])];
    for (name, shares) in gpu::PARTS.into_iter().zip(diff.shares).filter(|(_, shares)| *shares != [0.0; 2]) {
        rows.push([share_cells(shares), layout::row(&["", "", name])].concat());
    }
    for kernel in diff.kernels.iter().take(max_kernels) {
        let name = format!("  {}", fit_kernel(kernel.subject, 28));
        rows.push([share_cells(kernel.shares), mean_cells(kernel), vec![name]].concat());
    }
    let title = layout::top_title("GPU time, and its kernels", max_kernels, diff.kernels.len(), style);
    layout::titled_table(title, ">>>>><", rows, style)
}

/// Renders the significant changes, and then, dimmed, the largest changes that could be chance.
fn render_functions(diff: &Diff<'_>, max_functions: usize, style: Style) -> Vec<String> {
    if diff.functions.is_empty() {
        return Vec::new();
    }
    let (mut significant, mut insignificant): (Vec<&ShareChange<'_>>, Vec<_>) =
        diff.functions.iter().partition(|share_change| share_change.is_significant());
    let changed = significant.len();
    if diff.windows.iter().any(|window| window.is_python_job) {
        significant.sort_by_key(|share_change| !share_change.is_script);
    }
    significant.truncate(max_functions);
    insignificant.truncate(MAX_INSIGNIFICANT);
    let shown = [&significant[..], &insignificant[..]].concat();

    let title = match changed {
        0 => "No function's share has changed by more than chance".into(),
        _ => format!("{} changed", plural(changed, "function's share has", "functions' shares have")),
    };
    // Both groups are laid out as one table, so that their columns line up.
    let mut table = layout::table(">>>><<", function_rows(diff, &shown), style);
    let insignificant_lines = table.split_off(1 + significant.len());

    let mut lines = vec![style.bold(&title)];
    lines.extend(table);
    if changed > max_functions {
        lines.push(format!("  and {} more; --top shows them", changed - max_functions));
    }
    if !significant.is_empty() && !insignificant.is_empty() {
        lines.push("  The largest that could be chance:".into());
    }
    lines.extend(insignificant_lines.iter().map(|line| style.dim(line)));
    if shown.iter().any(|share_change| share_change.is_script) {
        lines.push(style.dim("  A script function's share includes the native code that it calls."));
    }
    lines.push(style.dim(&format!(
        "  The margins hold with {:.0}% confidence for all {} functions at once.",
        100.0 * (1.0 - FALSE_ALARM_RATE),
        count(diff.functions.len() as u64)
    )));
    lines
}

/// Returns a heading, and a row for each function.
fn function_rows(diff: &Diff<'_>, share_changes: &[&ShareChange<'_>]) -> Vec<Vec<String>> {
    let names: Vec<String> =
        share_changes.iter().map(|share_change| fit_name(share_change.function, 30)).collect();
    let name_width = names.iter().map(|name| name.width()).fold("function".len(), usize::max);
    let [samples_a, samples_b] = diff.windows.map(|window| window.profile.samples());
    let decimals = usize::from(samples_a.min(samples_b) > MAX_SAMPLES_FOR_WHOLE_PERCENTS);
    let mut rows = vec![layout::row(&["points", "", "A", "B", "function", "module"])];
    for (share_change, name) in share_changes.iter().zip(names) {
        rows.push(vec![
            format!("{:+.decimals$}", 100.0 * share_change.change()),
            format!("±{:.decimals$}", 100.0 * share_change.margin),
            format_fraction(share_change.shares[0], samples_a),
            format_fraction(share_change.shares[1], samples_b),
            name,
            fit_place(share_change.function, NAME_AND_MODULE_WIDTH - name_width),
        ]);
    }
    rows
}

/// Formats a number from 0 to 1 as a percentage, with the digits that this many samples justify.
fn format_fraction(fraction: f64, samples: u64) -> String {
    const SCALE: u64 = 1_000_000_000_000;
    share((fraction * SCALE as f64) as u64, SCALE, samples)
}

/// Renders the metrics, and then the counters as rates, since the windows may differ in length.
fn render_counters(diff: &Diff<'_>, style: Style) -> Vec<String> {
    let mut rows = Vec::new();
    for (name, values) in &diff.metrics {
        rows.extend(comparison_row(name, *values, Estimate::brief).map(|row| (name, row, None)));
    }
    for change in &diff.counters {
        let row = comparison_row(&change.name, change.rates, |rate| estimated_per_second(rate, change.unit));
        rows.extend(row.map(|row| (&change.name, row, Some(change.unit))));
    }
    let mut table = vec![layout::row(&["", "A", "B", "change"])];
    if diff.chances.is_empty() {
        table.extend(rows.into_iter().map(|(_, row, _)| row));
        return layout::table("<>>>", table, style);
    }
    table[0].push("chance".into());
    for (name, mut row, unit) in rows {
        row[0] = fit(name, 20);
        if let Some(chance) = diff.chances.get(name) {
            let margin = unit.map_or_else(|| number(chance.margin), |unit| per_second(chance.margin, unit));
            row.extend([format!("±{margin}"), if chance.is_significant() { "*" } else { "" }.into()]);
        }
        table.push(row);
    }
    let mut lines = layout::table("<>>>><", table, style);
    lines.push(style.dim("  A * marks a change that is more than chance, by the scatter between windows."));
    lines
}

/// Returns `None` for a figure that is zero or missing in both windows.
fn comparison_row(
    name: &str,
    values: [Option<Estimate>; 2],
    format_value: impl Fn(Estimate) -> String,
) -> Option<Vec<String>> {
    if values.iter().flatten().all(|estimate| estimate.value == 0.0) {
        return None;
    }
    let change = match values {
        [Some(a), Some(b)] if a.is_exact() && b.is_exact() => Some(describe_exact_change(a.value, b.value)),
        [Some(a), Some(b)] => Some(describe_estimated_change(a, b)),
        _ => None,
    };
    let [a, b] = values.map(|value| or_dash(value.map(&format_value)));
    Some(vec![fit(name, 30), a, b, or_dash(change)])
}

fn describe_exact_change(a: f64, b: f64) -> String {
    if a == b {
        "same".into()
    } else if a == 0.0 {
        "from 0".into()
    } else if b / a >= 2.0 {
        format!("{}x", number(b / a))
    } else {
        format!("{:+.1}%", 100.0 * (b - a) / a.abs())
    }
}

/// Describes the change between two figures, no more precisely than their margins allow.
fn describe_estimated_change(a: Estimate, b: Estimate) -> String {
    if (b.value - a.value).abs() <= a.margin + b.margin {
        return "unclear".into();
    }
    match b.divided_by(a) {
        Some(ratio) if ratio.value >= 2.0 && ratio.margin < ratio.value / 2.0 => {
            format!("{}x", ratio.brief())
        }
        Some(ratio) if ratio.margin < (ratio.value - 1.0).abs() && a.value > 0.0 => {
            let percent = Estimate { value: ratio.value - 1.0, ..ratio }.multiplied_by(100.0);
            let decimals = usize::from(percent.margin < 1.0);
            format!("~{:+.decimals$}%", percent.rounded().value)
        }
        _ if b.value > a.value => "more".into(),
        _ => "less".into(),
    }
}
