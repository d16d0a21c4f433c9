//! The report of many windows on one screen: the trend of each figure, and the windows at which they changed.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use super::layout::{self, fit, or_dash};
use super::moments;
use super::names::fit_name_and_file;
use super::tables::TableOptions;
use crate::analysis::trends::{self, Step, Subject, Trend};
use crate::analysis::{Part, Window, spell_numbers};
use crate::support::terminal::Style;
use crate::support::units::{clock_time, count, number, per_second, time};

const NAME_WIDTH: usize = 22;
const SPARKLINE_WIDTH: usize = 20;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

const MAX_FUNCTIONS: usize = 8;
const MAX_CHANGED_WINDOWS: usize = 3;
const MAX_TRENDS_PER_CHANGE: usize = 5;
const MAX_LABELS: usize = 4;

/// A change can take a while to show in every figure. So steps are taken for one change if they are no further apart than
/// this part of all windows, and at most this many windows.
const SAME_CHANGE_PARTS: usize = 25;
const MAX_SAME_CHANGE_WINDOWS: usize = 10;

const FOOTNOTE: &str = "-w 7 shows a window in depth, -w 3-9 a few side by side, and --merge their sum.";

/// `merged` has the windows as its parts.
pub fn render(merged: &Window, tables: &TableOptions, style: Style) -> String {
    let mut trends = trends::find(merged, tables.rows_or(MAX_FUNCTIONS));
    trends.retain(|trend| trend.values.iter().flatten().any(|value| *value != 0.0));
    let mut notes = Vec::new();
    let incomplete =
        spell_numbers(merged.parts.iter().filter(|part| !part.is_complete).map(|part| part.number));
    if !incomplete.is_empty() {
        notes.push(format!("{}: {}", style.warning("Incomplete"), fit(&incomplete, 68)));
    }
    notes.extend(layout::wrap("", FOOTNOTE));
    layout::join_sections([
        render_heading(merged, style),
        render_changes(&merged.parts, &trends, style),
        render_table(&merged.parts, &trends, style),
        notes,
    ])
}

fn render_heading(merged: &Window, style: Style) -> Vec<String> {
    let parts = &merged.parts;
    let mut lines =
        vec![style.bold(&format!("{} windows of {}", count(parts.len() as u64), fit(&merged.session, 40)))];
    let mut facts = Vec::from_iter(moments::describe_start(merged));
    facts.extend(merged.duration_ns.map(|duration_ns| format!("{} in all", time(duration_ns))));
    facts.extend(merged.filter.as_ref().map(|filter| format!("samples in {filter}")));
    facts.extend(merged.time_kind().map(|kind| format!("shares are of {}", kind.describe())));
    lines.extend(layout::wrap("  ", &facts.join(", ")));

    let mut by_label: IndexMap<&str, Vec<&Part>> = IndexMap::new();
    for part in parts {
        if let Some(label) = &part.label {
            by_label.entry(label).or_default().push(part);
        }
    }
    let mut labels = Vec::new();
    for (label, parts) in by_label.iter().take(MAX_LABELS) {
        let numbers = spell_numbers(parts.iter().map(|part| part.number));
        labels.push(format!("\"{}\" {}", fit(label, 20), fit(&numbers, 15)));
    }
    labels.extend((by_label.len() > MAX_LABELS).then(|| format!("and {} more", by_label.len() - MAX_LABELS)));
    if !labels.is_empty() {
        lines.extend(layout::wrap("  ", &format!("labelled {}", labels.join("; "))));
    }
    lines
}

/// The steps of several trends at one window.
type Change<'a> = Vec<(&'a Trend<'a>, Step)>;

fn render_changes(parts: &[Part], trends: &[Trend<'_>], style: Style) -> Vec<String> {
    // A function says more than a counter does, and a gain more than the losses that follow from it.
    let mut steps: Change<'_> = trends.iter().filter_map(|trend| Some((trend, trend.step?))).collect();
    let importance = |(trend, Step { levels: [before, after], .. }): &(&Trend<'_>, Step)| match trend.subject
    {
        Subject::Function { .. } if after > before => 2.0 + after - before,
        Subject::Function { .. } => before - after,
        _ => (after - before).abs() / before.abs().max(after.abs()),
    };
    steps.sort_by(|one, other| importance(other).total_cmp(&importance(one)));
    let mut changes: BTreeMap<usize, Change<'_>> = BTreeMap::new();
    let distance = (parts.len() / SAME_CHANGE_PARTS).clamp(1, MAX_SAME_CHANGE_WINDOWS);
    let mut left_out = 0;
    for (trend, step) in steps {
        let near = changes.keys().copied().find(|index| index.abs_diff(step.index) <= distance);
        match near {
            None if changes.len() == MAX_CHANGED_WINDOWS => left_out += 1,
            _ => changes.entry(near.unwrap_or(step.index)).or_default().push((trend, step)),
        }
    }
    if changes.is_empty() {
        return vec![format!("{}: no figure has moved to another level", style.bold("Changes"))];
    }
    let mut lines = vec![style.bold("Changes")];
    for change in changes.values() {
        lines.extend(layout::wrap("  - ", &describe_change(parts, change)));
    }
    if left_out > 0 {
        lines.push(format!("  and {left_out} more at other windows, which --html marks"));
    }
    lines
}

fn describe_change(parts: &[Part], change: &Change<'_>) -> String {
    let Step { index, back_at, .. } = change[0].1;
    let (first, last) = (parts[index].number, parts[back_at.unwrap_or(parts.len()) - 1].number);
    let mut text = if back_at.is_some() {
        format!("in windows {first}-{last}")
    } else {
        format!("from window {first} on")
    };
    if let Some(start_unix_ns) = parts[index].start_unix_ns {
        text += &format!(" ({})", clock_time(start_unix_ns));
    }
    let mut figures = Vec::new();
    for (trend, step) in change.iter().take(MAX_TRENDS_PER_CHANGE) {
        let [before, after] = step.levels.map(|level| format_value(trend, level));
        figures.push(format!("{} {before} → {after}", name_of(trend, 32)));
    }
    figures.extend(
        (change.len() > MAX_TRENDS_PER_CHANGE)
            .then(|| format!("and {} more", change.len() - MAX_TRENDS_PER_CHANGE)),
    );
    let baseline = format!("{}-{}", parts[0].number, parts[index - 1].number);
    format!("{text}: {}; see `perftap diff {baseline} {first}-{last}`", figures.join(", "))
}

fn render_table(parts: &[Part], trends: &[Trend<'_>], style: Style) -> Vec<String> {
    let [first, last] = [&parts[0], &parts[parts.len() - 1]].map(|part| part.number.to_string());
    let width = SPARKLINE_WIDTH.min(parts.len()).saturating_sub(first.len() + 1);
    let mut rows =
        vec![layout::row(&["window", &format!("{first} {last:>width$}"), "mean", "highest", "in"])];
    let mut previous_kind = None;
    for trend in trends {
        if let Subject::Function { is_script, .. } = trend.subject
            && previous_kind.replace(is_script) != Some(is_script)
        {
            rows.push(layout::row(&[if is_script { "with native code:" } else { "self:" }]));
        }
        let highest = trend.highest(parts);
        rows.push(vec![
            name_of(trend, NAME_WIDTH),
            sparkline(&trend.values),
            or_dash(trend.mean().map(|mean| format_value(trend, mean))),
            or_dash(highest.map(|(_, value)| format_value(trend, value))),
            or_dash(highest.map(|(index, _)| parts[index].number.to_string())),
        ]);
    }
    layout::table("<<>>>", rows, style)
}

fn name_of(trend: &Trend<'_>, width: usize) -> String {
    match &trend.subject {
        Subject::Counter { name, .. } => fit(name, width),
        Subject::Metric { name } => fit(name, width),
        Subject::Function { function, .. } => fit_name_and_file(function, width),
    }
}

fn format_value(trend: &Trend<'_>, value: f64) -> String {
    match trend.subject {
        Subject::Counter { unit, .. } => per_second(value, unit),
        Subject::Metric { .. } => number(value),
        Subject::Function { .. } => format!("{:.0}%", 100.0 * value),
    }
}

/// Draws the means of equal groups of values. The bars start at 0, so that noise looks flat. A group that has no value
/// is blank.
fn sparkline(values: &[Option<f64>]) -> String {
    let width = SPARKLINE_WIDTH.min(values.len());
    let mut means = Vec::new();
    for column in 0..width {
        let group =
            values[column * values.len() / width..(column + 1) * values.len() / width].iter().flatten();
        let count = group.clone().count();
        means.push((count > 0).then(|| group.sum::<f64>() / count as f64));
    }
    let (low, high) = means
        .iter()
        .flatten()
        .fold((0.0_f64, 0.0_f64), |(low, high), mean| (low.min(*mean), high.max(*mean)));
    let bar = |mean: f64| BARS[((mean - low) / (high - low) * (BARS.len() - 1) as f64).round() as usize];
    means.into_iter().map(|mean| mean.map_or(' ', bar)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparkline_starts_at_zero_and_leaves_out_what_was_not_measured() {
        assert_eq!(sparkline(&[Some(0.0), Some(7.0), None, Some(6.9), Some(3.0)]), "▁█ █▄");
        assert_eq!(sparkline(&[Some(0.0); 1000]), "▁".repeat(SPARKLINE_WIDTH));
    }
}
