//! Says when a window was taken, which stretch of it is shown, and at which moments its job has changed.

use super::layout::fit;
use super::names::fit_name;
use crate::analysis::{Change, ShareShift, Window};
use crate::support::units::{clock_time, clock_time_after, count, time};

const MAX_NAME_WIDTH: usize = 40;

/// Returns a text such as `window 3` or `windows 1-20`.
pub fn name_windows(window: &Window) -> String {
    match window.parts.len() {
        0 => format!("window {}", window.number),
        _ => format!("windows {}", fit(&window.numbers(), 17)),
    }
}

/// Returns the clock time of the start, or those of the first and the last of merged windows.
pub fn describe_start(window: &Window) -> Option<String> {
    let first_ns = window.start_unix_ns?;
    Some(match window.parts.iter().filter_map(|part| part.start_unix_ns).max() {
        Some(last_ns) => describe_period(first_ns, last_ns),
        None => clock_time(first_ns),
    })
}

fn describe_period(first_unix_ns: u64, last_unix_ns: u64) -> String {
    format!("{} to {}", clock_time(first_unix_ns), clock_time_after(first_unix_ns, last_unix_ns))
}

/// Returns the stretch or the number of merged windows, if there is either, and the clock time.
pub fn describe_when(window: &Window) -> Option<String> {
    let start = describe_start(window)?;
    Some(match describe_extent(window) {
        Some(extent) => format!("{extent}, {start}"),
        None => start,
    })
}

fn describe_extent(window: &Window) -> Option<String> {
    let describe_end = |time_ns| if time_ns == 0 { "0 s".into() } else { time(time_ns) };
    match (&window.stretch, window.parts.len()) {
        (Some(stretch), _) => Some(format!("from {} to {}", describe_end(stretch.start), time(stretch.end))),
        (None, 0) => None,
        (None, parts) => Some(format!("{} merged", count(parts as u64))),
    }
}

/// Returns a sentence for each change.
pub fn headlines(window: &Window) -> Vec<String> {
    window
        .changes
        .iter()
        .map(|change| format!("at about {} s, {}", seconds(change.at_ns, window), describe(change)))
        .collect()
}

/// Returns the command that compares the two sides of the first change of code. A job that has only become busier or
/// idler has few samples on one side.
pub fn suggest_diff(window: &Window) -> Option<String> {
    let change = window.changes.iter().find(|change| change.gained.is_some() || change.lost.is_some())?;
    let [from, at, to] =
        [change.around_ns.start, change.at_ns, change.around_ns.end].map(|ns| seconds(ns, window));
    let number = window.number;
    Some(format!("`perftap diff {number}@{from}..{at} {number}@{at}..{to}` shows what changed at {at} s"))
}

/// Formats seconds down to about a hundredth of the window, which is how closely a change is placed.
fn seconds(time_ns: u64, window: &Window) -> String {
    let decimals = match window.duration_ns.unwrap_or(0) / 1_000_000_000 {
        _ if time_ns == 0 => 0,
        0..3 => 2,
        3..30 => 1,
        _ => 0,
    };
    format!("{:.decimals$}", time_ns as f64 / 1e9)
}

fn describe(change: &Change) -> String {
    let shift = |ShareShift { function, shares: [before, after] }: &ShareShift| {
        format!("{} ({:.0}% → {:.0}%)", fit_name(function, MAX_NAME_WIDTH), 100.0 * before, 100.0 * after)
    };
    let of_code = match (change.gained.as_ref().map(shift), change.lost.as_ref().map(shift)) {
        (Some(gained), Some(lost)) => Some(format!("{gained} took over from {lost}")),
        (Some(gained), None) => Some(format!("{gained} took over")),
        (None, lost) => lost.map(|lost| format!("{lost} gave way")),
    };
    let of_cpus = change.cpus.map(|[before, after]| {
        let (verb, preposition) = if after > before { ("rose", "in") } else { ("fell", "after") };
        let busy_in = change.busy_in.as_ref().filter(|_| of_code.is_none());
        let place = busy_in.map(|function| format!(", {preposition} {}", fit_name(function, MAX_NAME_WIDTH)));
        format!("the busy CPUs {verb} from {before:.2} to {after:.2}{}", place.unwrap_or_default())
    });
    let parts: Vec<String> = [of_code, of_cpus].into_iter().flatten().collect();
    if parts.is_empty() { "other code took over".into() } else { parts.join(", and ") }
}
