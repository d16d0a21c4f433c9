//! A window's tree of regions.

use super::terminal::{self, Style, fit};
use crate::analysis::{self, Counter, Region, Unit, Window};
use crate::support::units::{amount, count, time};

const NAME_WIDTH: usize = 24;
const DEEPEST_INDENT: usize = 12;

/// In the order of the outline.
pub fn longest(window: &Window, most: usize) -> impl Iterator<Item = &Region> {
    // Concurrent tasks can outlast their parent in sum. It ranks with them and comes first, so it is kept if they are.
    let mut rank_ns: Vec<u64> = window.regions.iter().map(|region| region.wall_ns).collect();
    for (index, region) in window.regions.iter().enumerate().rev() {
        if let Some(parent) = region.parent {
            rank_ns[parent] = rank_ns[parent].max(rank_ns[index]);
        }
    }
    let mut shown: Vec<usize> = (0..window.regions.len()).collect();
    shown.sort_by_key(|index| std::cmp::Reverse(rank_ns[*index]));
    shown.truncate(most);
    shown.sort_unstable();
    shown.into_iter().map(|index| &window.regions[index])
}

pub fn render(window: &Window, most: usize, style: Style) -> Vec<String> {
    if window.regions.is_empty() {
        return Vec::new();
    }
    let counters = || window.regions.iter().flat_map(|region| &region.counters);
    let measured = || counters().filter(|counter| counter.outcome.is_ok());
    let of_unit = |unit| measured().find(|counter| counter.unit == unit);
    let columns: Vec<&Counter> = [Unit::Nanoseconds, Unit::Events].into_iter().filter_map(of_unit).collect();
    let heading =
        ["region", "calls", "wall", "self"].into_iter().chain(columns.iter().map(|counter| &*counter.name));
    let row = |region: &Region| {
        let indent = (2 * region.depth).min(DEEPEST_INDENT);
        let name = " ".repeat(indent) + &fit(&region.name, NAME_WIDTH - indent);
        let cell = |column: &&Counter| {
            analysis::value(&region.counters, &column.name).map(|value| amount(value, column.unit))
        };
        let counters = columns.iter().map(|column| cell(column).unwrap_or_else(|| "-".into()));
        [name, count(region.calls), time(region.wall_ns), time(region.self_wall_ns)]
            .into_iter()
            .chain(counters)
            .collect()
    };
    let rows = longest(window, most).map(row);
    let total = window.regions.len();
    let some = if total > most { format!("{most} of {}; ", count(total as u64)) } else { String::new() };
    let mut lines =
        vec![format!("{} ({some}summed over threads, with their children)", style.bold("Regions"))];
    lines.extend(terminal::table(
        "<>>>>>",
        [heading.map(|name| fit(name, 12)).collect()].into_iter().chain(rows).collect(),
        style,
    ));
    lines
}
