//! The report of a few windows, with a column for each.

use std::collections::HashMap;

use indexmap::IndexSet;

use super::layout::{self, SCREEN_WIDTH, fit, or_dash};
use super::names::{fit_name_and_file, fit_symbol};
use super::tables::TableOptions;
use crate::analysis::{DerivedMetric, MetricKind, Unit, Window, hotness, scripts};
use crate::support::terminal::Style;
use crate::support::units::{Estimate, brief, count, format_instant, is_in_ticks, ticks, time};

const WINDOWS_PER_TABLE: usize = 5;
const MAX_FUNCTIONS: usize = 8;

/// More windows than this are shown by their trends instead.
pub const MAX_WINDOWS: usize = 3 * WINDOWS_PER_TABLE;

const FOOTNOTE: &str = "A dash is for what was not measured, or was left out by a filter. -w WINDOW shows one \
                        in depth, with all that it could not see; `perftap diff` compares two.";

pub fn render(windows: &[Window], tables: &TableOptions, style: Style) -> String {
    let session = windows.last().map(|window| fit(&window.session, 40)).unwrap_or_default();
    let mut title = style.bold(&format!("{} windows of {session}", count(windows.len() as u64)));
    if let Some(filter) = windows.iter().find_map(|window| window.filter.as_ref()) {
        title += &format!(", samples in {}", fit(filter, 24));
    }
    let mut sections = vec![vec![title]];
    sections.extend(
        windows
            .chunks(WINDOWS_PER_TABLE)
            .map(|windows| render_as_columns(windows, tables.rows_or(MAX_FUNCTIONS), style)),
    );

    let incomplete: Vec<String> =
        windows.iter().filter(|window| !window.is_complete).map(|window| window.number.to_string()).collect();
    let mut notes = Vec::new();
    if !incomplete.is_empty() {
        notes.push(style.warning("Incomplete"));
        notes.extend(layout::wrap("  ", &incomplete.join(", ")));
    }
    notes.extend(layout::wrap("", FOOTNOTE));
    sections.push(notes);
    layout::join_sections(sections)
}

fn render_as_columns(windows: &[Window], max_functions: usize, style: Style) -> Vec<String> {
    let mut table = SideBySide::new(windows, max_functions);
    table.add_row("window", windows.iter().map(|window| Some(window.number.to_string())));
    if windows.iter().any(|window| window.label.is_some()) {
        table.add_row("label", windows.iter().map(|window| Some(window.label.clone().unwrap_or_default())));
    }
    for (name, pattern) in [("day", "%b %-d"), ("began", "%T")] {
        table
            .add_row(name, windows.iter().map(|window| Some(format_instant(window.start_unix_ns?, pattern))));
    }
    table.add_row("length", windows.iter().map(|window| window.duration_ns.map(time)));
    table.add_metrics();
    table.add_counters();
    let samples = windows.iter().map(|window| Some(brief(window.sample_count().ok()?, Unit::Events)));
    table.add_row("samples", samples);
    let script_weights = script_weights(windows, table.name_width);
    if windows.iter().any(|window| window.is_python_job) {
        table.add_functions(Some("with native code:"), script_weights);
        table.add_functions(Some("native code alone:"), native_weights(windows));
    } else {
        table.add_functions(None, native_weights(windows));
        table.add_functions(Some("with native code:"), script_weights);
    }
    layout::table("<>>>>>", table.rows, style)
}

/// A table that has a column of names, and then a column for each window.
struct SideBySide<'a> {
    windows: &'a [Window],
    name_width: usize,
    cell_width: usize,
    max_functions: usize,
    rows: Vec<Vec<String>>,
}

impl<'a> SideBySide<'a> {
    fn new(windows: &'a [Window], max_functions: usize) -> Self {
        // Every column has two spaces before it, and a window's cells need at least nine more.
        let name_width = (SCREEN_WIDTH - 2 - 11 * windows.len()).min(44);
        let cell_width = (SCREEN_WIDTH - 2 - name_width) / windows.len() - 2;
        Self { windows, name_width, cell_width, max_functions, rows: Vec::new() }
    }

    fn add_row(&mut self, name: &str, cells: impl Iterator<Item = Option<String>>) {
        let mut row = vec![fit(name, self.name_width)];
        row.extend(cells.map(|cell| fit(&or_dash(cell), self.cell_width)));
        self.rows.push(row);
    }

    /// Adds the user's own metrics, and the built-in metrics that have a value in some window.
    fn add_metrics(&mut self) {
        let is_shown = |metric: &&DerivedMetric| match metric.kind {
            MetricKind::Builtin => metric.value.is_some(),
            MetricKind::UserDefined => true,
            MetricKind::Rate => false,
        };
        let by_window: Vec<Vec<DerivedMetric>> = self.windows.iter().map(Window::metrics).collect();
        let names: IndexSet<&str> =
            by_window.iter().flatten().filter(is_shown).map(|metric| &*metric.name).collect();
        for name in names {
            self.add_row(name, by_window.iter().map(|metrics| metric_cell(metrics, name)));
        }
    }

    /// Adds the counters that were measured in some window.
    fn add_counters(&mut self) {
        let windows = self.windows;
        let counters = windows.iter().flat_map(|window| &window.counters);
        let names: IndexSet<&str> =
            counters.filter(|counter| counter.outcome.is_ok()).map(|counter| &*counter.name).collect();
        for name in names {
            self.add_row(name, windows.iter().map(|window| counter_cell(window, name)));
        }
    }

    /// Adds the functions that reach the largest shares in any of the windows.
    fn add_functions(&mut self, heading: Option<&str>, weights: FunctionWeights) {
        let totals: Vec<u64> = self.windows.iter().map(|window| window.profile.weight()).collect();
        let largest_share = |weights: &[u64]| {
            let shares =
                weights.iter().zip(&totals).map(|(weight, total)| *weight as f64 / (*total).max(1) as f64);
            shares.fold(0.0, f64::max)
        };
        let mut hottest: Vec<_> =
            weights.into_iter().filter(|(_, weights)| largest_share(weights) > 0.0).collect();
        if hottest.is_empty() {
            return;
        }
        hottest.sort_by(|(name_a, weights_a), (name_b, weights_b)| {
            largest_share(weights_b)
                .total_cmp(&largest_share(weights_a))
                .then((name_a, weights_a).cmp(&(name_b, weights_b)))
        });
        self.rows.push(Vec::new());
        if let Some(heading) = heading {
            self.rows.push(layout::row(&[heading]));
        }
        let formatters: Vec<_> = self.windows.iter().map(|window| window.profile.share_formatter()).collect();
        for (name, weights) in hottest.into_iter().take(self.max_functions) {
            let share_cell =
                |window: usize| (totals[window] > 0).then(|| formatters[window](weights[window]));
            self.add_row(&fit_symbol(&name, self.name_width), (0..weights.len()).map(share_cell));
        }
    }
}

/// The own weight of each function in each window, by the name that the table shows for it.
type FunctionWeights = Vec<(String, Vec<u64>)>;

fn native_weights(windows: &[Window]) -> FunctionWeights {
    let mut functions: HashMap<String, Vec<u64>> = HashMap::new();
    for (index, window) in windows.iter().enumerate() {
        for hotness in hotness::by_function(&window.profile) {
            let (name, module) = hotness.function.identity();
            let title = format!("{name} {module}").trim_end().into();
            let weights = functions.entry(title).or_insert_with(|| vec![0; windows.len()]);
            weights[index] = weights[index].saturating_add(hotness.own_code.weight);
        }
    }
    functions.into_iter().collect()
}

/// Script functions are matched by their source, since each window may have another compiled version.
fn script_weights(windows: &[Window], name_width: usize) -> FunctionWeights {
    let mut functions = HashMap::new();
    for (index, window) in windows.iter().enumerate() {
        for script in scripts::functions(&window.profile) {
            let (_title, weights) = functions.entry(script.name).or_insert_with(|| {
                (fit_name_and_file(script.symbol, name_width), vec![0_u64; windows.len()])
            });
            weights[index] = weights[index].saturating_add(script.own.weight);
        }
    }
    functions.into_values().collect()
}

fn metric_cell(metrics: &[DerivedMetric], name: &str) -> Option<String> {
    let metric = metrics.iter().find(|metric| metric.name == name)?;
    Some(layout::mark_scaled(metric.value.map(Estimate::brief)?, metric.is_scaled))
}

fn counter_cell(window: &Window, name: &str) -> Option<String> {
    let counter = window.counters.iter().find(|counter| counter.name == name)?;
    let count = counter.outcome.as_ref().ok()?;
    let value = if is_in_ticks(name) { ticks(count.value) } else { brief(count.value, counter.unit) };
    Some(layout::mark_scaled(value, counter.is_scaled()))
}
