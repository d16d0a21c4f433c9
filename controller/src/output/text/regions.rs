//! The table of a window's regions, indented to show how they nest.

use std::cmp::Reverse;

use super::layout::{self, fit, or_dash};
use crate::analysis::{self, CounterTotal, RegionSummary, Unit, Window};
use crate::support::terminal::Style;
use crate::support::units::{amount, count, time};

const NAME_WIDTH: usize = 24;
const MAX_INDENT: usize = 12;

/// Returns the `max_regions` regions with the most wall time, each after its parent.
pub fn longest(window: &Window, max_regions: usize) -> impl Iterator<Item = &RegionSummary> {
    // Concurrent children can have more wall time in sum than their parent. The parent is therefore sorted
    // by the longest of its descendants. The sort is stable, so a child is never kept without its parent.
    let mut sort_keys_ns: Vec<u64> = window.regions.iter().map(|region| region.wall_ns).collect();
    for (index, region) in window.regions.iter().enumerate().rev() {
        if let Some(parent) = region.parent {
            sort_keys_ns[parent] = sort_keys_ns[parent].max(sort_keys_ns[index]);
        }
    }
    let mut indexes: Vec<usize> = (0..window.regions.len()).collect();
    indexes.sort_by_key(|index| Reverse(sort_keys_ns[*index]));
    indexes.truncate(max_regions);
    indexes.sort_unstable();
    indexes.into_iter().map(|index| &window.regions[index])
}

pub fn render(window: &Window, max_regions: usize, style: Style) -> Vec<String> {
    if window.regions.is_empty() {
        return Vec::new();
    }
    let counters = counter_columns(window);
    let mut heading = layout::row(&["region", "calls", "wall", "self"]);
    heading.extend(counters.iter().map(|counter| fit(&counter.name, 12)));
    let mut rows = vec![heading];
    for region in longest(window, max_regions) {
        let indent = (2 * region.depth).min(MAX_INDENT);
        let name = " ".repeat(indent) + &fit(&region.name, NAME_WIDTH - indent);
        let mut row = vec![name, count(region.calls), time(region.wall_ns), time(region.self_wall_ns)];
        for counter in &counters {
            let value = analysis::counter_value(&region.counters, &counter.name);
            row.push(or_dash(value.map(|value| amount(value, counter.unit))));
        }
        rows.push(row);
    }
    let total = window.regions.len();
    let shown = if total > max_regions {
        format!("{max_regions} of {}; ", count(total as u64))
    } else {
        String::new()
    };
    let title = format!("{} ({shown}summed over threads, with their children)", style.bold("Regions"));
    layout::titled_table(title, "<>>>>>", rows, style)
}

/// Chooses the counters for which the screen has room: the first time and the first number of events.
fn counter_columns(window: &Window) -> Vec<&CounterTotal> {
    let first_with_unit = |unit| {
        let mut counters = window.regions.iter().flat_map(|region| &region.counters);
        counters.find(|counter| counter.outcome.is_ok() && counter.unit == unit)
    };
    [Unit::Nanoseconds, Unit::Events].into_iter().filter_map(first_with_unit).collect()
}
