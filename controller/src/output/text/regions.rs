//! The table of a window's regions, indented to show how they nest.

use std::cmp::Reverse;

use unicode_width::UnicodeWidthStr;

use super::counters::converted;
use super::layout::{self, SCREEN_WIDTH, fit, mark_scaled, or_dash};
use crate::analysis::{self, CounterTotal, RegionSummary, Unit, Window};
use crate::recording::filter::Filter;
use crate::support::terminal::Style;
use crate::support::units::{amount, brief, count, time};

const NAME_WIDTH: usize = 24;
const SHORT_NAME_WIDTH: usize = 16;
const MAX_HEADING_WIDTH: usize = 16;

/// A way to write a counter's value.
type Format = fn(u64, Unit) -> String;

/// Returns the `max_regions` regions with the most wall time, each after its parent.
pub fn longest(window: &Window, max_regions: usize) -> impl Iterator<Item = &RegionSummary> {
    longest_of(window, (0..window.regions.len()).collect(), max_regions)
}

/// Does the same for the regions with these indexes, which must include their parents'.
fn longest_of(
    window: &Window,
    mut indexes: Vec<usize>,
    max_regions: usize,
) -> impl Iterator<Item = &RegionSummary> {
    // Concurrent children can have more wall time in sum than their parent. The parent is therefore sorted
    // by the longest of its descendants. The sort is stable, so a child is never kept without its parent.
    let mut sort_keys_ns: Vec<u64> = window.regions.iter().map(|region| region.wall_ns).collect();
    for (index, region) in window.regions.iter().enumerate().rev() {
        if let Some(parent) = region.parent {
            sort_keys_ns[parent] = sort_keys_ns[parent].max(sort_keys_ns[index]);
        }
    }
    indexes.sort_by_key(|index| Reverse(sort_keys_ns[*index]));
    indexes.truncate(max_regions);
    indexes.sort_unstable();
    indexes.into_iter().map(|index| &window.regions[index])
}

/// Returns the indexes of the regions that `--region` selects, and of those that they are inside.
fn select(window: &Window, filter: &Filter) -> Vec<usize> {
    let mut is_selected = vec![filter.region.is_none(); window.regions.len()];
    for (index, region) in window.regions.iter().enumerate().rev() {
        is_selected[index] =
            is_selected[index] || filter.selects_path(Some(&window.region_path(region).join("/")));
        if let Some(parent) = region.parent {
            is_selected[parent] |= is_selected[index];
        }
    }
    (0..is_selected.len()).filter(|index| is_selected[*index]).collect()
}

/// Renders one table, with the counters that matter most.
pub fn render(window: &Window, max_regions: usize, filter: &Filter, style: Style) -> Vec<String> {
    render_tables(window, max_regions, filter, false, style)
}

/// Renders that table, and then as many more as the other counters need.
pub fn render_with_all_counters(
    window: &Window,
    max_regions: usize,
    filter: &Filter,
    style: Style,
) -> Vec<String> {
    render_tables(window, max_regions, filter, true, style)
}

fn render_tables(
    window: &Window,
    max_regions: usize,
    filter: &Filter,
    has_all_counters: bool,
    style: Style,
) -> Vec<String> {
    let selected = select(window, filter);
    let total = selected.len();
    if total == 0 {
        return Vec::new();
    }
    let rows = Rows { window, regions: longest_of(window, selected, max_regions).collect() };
    let shown = if total > max_regions {
        format!("{max_regions} of {}; ", count(total as u64))
    } else {
        String::new()
    };
    // The totals of regions are counters, which a filter of threads does not divide.
    let threads =
        if (Filter { region: None, ..filter.clone() }).selects_all() { "threads" } else { "all threads" };
    let mut lines =
        vec![format!("{} ({shown}summed over {threads}, with their children)", style.bold("Regions"))];
    let mut tables = vec![rows.main_table()];
    if has_all_counters {
        tables.extend(rows.further_tables(&tables[0]));
    }
    for (index, columns) in tables.iter().enumerate() {
        lines.extend((index > 0).then(String::new));
        let row = |row: usize| columns.iter().map(|column| column.cells[row].clone()).collect();
        let alignment = format!("<{}", ">".repeat(columns.len()));
        lines.extend(layout::table(&alignment, (0..=rows.regions.len()).map(row).collect(), style));
    }
    if tables.iter().flatten().any(|column| column.has_estimates) {
        lines.push("  A ~ marks an estimate: the event was on the PMU for only part of the time.".into());
    }
    lines
}

#[derive(Clone)]
struct Column<'a> {
    /// The heading, and then a cell for each region.
    cells: Vec<String>,
    /// The name of the counter that the column shows.
    counter: Option<&'a str>,
    has_estimates: bool,
}

fn fits_screen(columns: &[Column<'_>]) -> bool {
    let width = |column: &Column<'_>| 2 + column.cells.iter().map(|cell| cell.width()).max().unwrap_or(0);
    columns.iter().map(width).sum::<usize>() <= SCREEN_WIDTH
}

/// The regions that the tables show.
struct Rows<'a> {
    window: &'a Window,
    regions: Vec<&'a RegionSummary>,
}

impl<'a> Rows<'a> {
    /// Returns the calls and times, with cycles, instructions and IPC if those were counted. Otherwise the
    /// counters are the first time and the first number of events.
    fn main_table(&self) -> Vec<Column<'a>> {
        let times = [
            self.column("calls", |region| count(region.calls)),
            self.column("wall", |region| time(region.wall_ns)),
            self.column("self", |region| time(region.self_wall_ns)),
        ];
        let table =
            |name_width: usize, counters: &[&'a CounterTotal], format: Format, ipc: Option<Column<'a>>| {
                let mut columns = vec![self.names(name_width)];
                columns.extend(times.clone());
                columns.extend(counters.iter().map(|counter| self.counter(counter, format)));
                columns.extend(ipc);
                columns
            };
        let measured = self.measured_counters();
        let first_with_unit = |unit| measured.iter().copied().find(|counter| counter.unit == unit);
        let clock = first_with_unit(Unit::Nanoseconds);
        let with_ipc = self.window.regions.iter().find(|region| matches!(region.ipc(), Some(Ok(_))));
        let Some(pair) = with_ipc.and_then(RegionSummary::ipc_counters) else {
            let counters: Vec<_> = clock.into_iter().chain(first_with_unit(Unit::Events)).collect();
            return table(NAME_WIDTH, &counters, amount, None);
        };
        // If the screen is too narrow, the counts are rounded, then the clock goes, and then names are cut.
        let with_clock: Vec<_> = clock.into_iter().chain(pair).collect();
        let mut columns = Vec::new();
        for (name_width, counters, format) in [
            (NAME_WIDTH, &with_clock[..], amount as Format),
            (NAME_WIDTH, &with_clock[..], brief),
            (NAME_WIDTH, &pair[..], brief),
            (SHORT_NAME_WIDTH, &pair[..], brief),
        ] {
            columns = table(name_width, counters, format, Some(self.ipc()));
            if fits_screen(&columns) {
                break;
            }
        }
        columns
    }

    /// Returns tables of the counters that are not in `main_table`.
    fn further_tables(&self, main_table: &[Column<'_>]) -> Vec<Vec<Column<'a>>> {
        let mut tables: Vec<Vec<Column<'a>>> = Vec::new();
        for counter in self.measured_counters() {
            if main_table.iter().any(|column| column.counter == Some(&counter.name)) {
                continue;
            }
            let column = self.counter(counter, amount);
            match tables.last_mut() {
                Some(table) if fits_screen(&[table, std::slice::from_ref(&column)].concat()) => {
                    table.push(column)
                }
                _ => tables.push(vec![self.names(NAME_WIDTH), column]),
            }
        }
        tables
    }

    /// Returns the counters that have a value in some region. All regions list the same counters.
    fn measured_counters(&self) -> Vec<&'a CounterTotal> {
        let regions = &self.window.regions;
        let is_measured = |index: usize| regions.iter().any(|region| region.counters[index].outcome.is_ok());
        let counters = regions[0].counters.iter().enumerate();
        counters.filter(|(index, _)| is_measured(*index)).map(|(_, counter)| counter).collect()
    }

    fn column(&self, heading: &str, cell: impl Fn(&RegionSummary) -> String) -> Column<'a> {
        let cells = [heading.into()].into_iter().chain(self.regions.iter().map(|region| cell(region)));
        Column { cells: cells.collect(), counter: None, has_estimates: false }
    }

    fn names(&self, width: usize) -> Column<'a> {
        self.column("region", |region| {
            let indent = (2 * region.depth).min(width / 2);
            " ".repeat(indent) + &fit(&region.name, width - indent)
        })
    }

    fn counter(&self, counter: &'a CounterTotal, format: Format) -> Column<'a> {
        let is_scaled = |region: &RegionSummary| {
            region.counters.iter().any(|own| own.name == counter.name && own.is_scaled())
        };
        let column = self.column(&fit(&counter.name, MAX_HEADING_WIDTH), |region| {
            let value = analysis::counter_value(&region.counters, &counter.name);
            let cell = match &counter.scale {
                Some(scale) => value.map(|value| converted(value as f64, scale)),
                None => value.map(|value| format(value, counter.unit)),
            };
            mark_scaled(or_dash(cell), is_scaled(region))
        });
        let has_estimates = self.regions.iter().any(|region| is_scaled(region));
        Column { counter: Some(&counter.name), has_estimates, ..column }
    }

    fn ipc(&self) -> Column<'a> {
        self.column("IPC", |region| {
            let ipc = region.ipc().and_then(Result::ok);
            or_dash(ipc.map(|ipc| mark_scaled(format!("{:.2}", ipc.value), ipc.is_scaled)))
        })
    }
}
