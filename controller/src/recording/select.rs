//! Finds the windows of a recording that the user has chosen, by number, by label or by the time of their start.

use std::io;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Result, bail};
use perftap_common::recording::{WindowNumber, directory};
use rayon::prelude::*;

use super::period::Period;
use super::{heading, label};
use crate::support::console;
use crate::support::units::clock_time;

/// The user writes this before a label that would otherwise be taken for a window's number.
const LABEL_PREFIX: &str = "label=";

/// This stands for the number of the latest window.
const LAST: &str = "last";

/// The number of windows that an error lists as alternatives.
const MAX_LISTED_WINDOWS: usize = 10;

/// Fewer windows than this are not worth the handover to another thread.
const MIN_WINDOWS_PER_THREAD: usize = 64;

/// A window's number and its label, by either of which it can be selected.
pub struct LabelledWindow {
    pub number: WindowNumber,
    pub label: Option<String>,
}

/// Returns the windows that `wanted` names, or all windows if it is `None`. The result is never empty.
pub fn select_windows(recording: &Path, wanted: Option<&str>) -> Result<Vec<WindowNumber>> {
    Ok(select_in_period(recording, wanted, Period::default())?.numbers)
}

/// Does the same among the windows that began in the `period`.
pub fn select_in_period(recording: &Path, wanted: Option<&str>, period: Period) -> Result<WindowSelection> {
    let shown = recording.display();
    let mut numbers = match directory::windows(recording) {
        Ok(numbers) => numbers,
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            bail!("cannot read {shown}: {error}; a recording is private to the user who made it")
        }
        Err(error) => {
            bail!("there is no recording at {shown}: {error}; name the directory that `perftap status` shows")
        }
    };
    // A start reserves its directory first, which stays empty if no agent lived to carry the start out.
    let has_files = |number: &WindowNumber| {
        directory::window_files(recording, *number).map_or(true, |paths| !paths.is_empty())
    };
    numbers = numbers.into_par_iter().with_min_len(MIN_WINDOWS_PER_THREAD).filter(has_files).collect();
    if numbers.is_empty() {
        bail!("{shown} holds no window; take one with `perftap record --for 5s`, or name another directory");
    }
    if !period.is_unbounded() {
        numbers = select_by_start(recording, &numbers, period)?;
    }
    let Some(wanted) = wanted.map(str::trim) else { return Ok(WindowSelection::of(numbers)) };

    let read_label =
        |&number: &WindowNumber| LabelledWindow { number, label: label::current_label(recording, number) };
    let windows: Vec<LabelledWindow> =
        numbers.par_iter().with_min_len(MIN_WINDOWS_PER_THREAD).map(read_label).collect();
    let selection = match_windows(&windows, wanted);
    if selection.numbers.is_empty() {
        let latest = &windows[windows.len().saturating_sub(MAX_LISTED_WINDOWS)..];
        let latest: Vec<String> = latest.iter().map(describe).collect();
        let when = if period.is_unbounded() { "" } else { " in that time" };
        bail!("{shown} has no window {wanted:?}{when}; its latest are {}", latest.join(", "));
    }
    if let Some(other) = selection.shadowed {
        console::tell(&format!(
            "taking window {}, though window {other} is labelled {wanted:?}; \
             write {LABEL_PREFIX}{wanted} to choose by the label",
            selection.numbers[0]
        ));
    }
    Ok(selection)
}

fn select_by_start(recording: &Path, numbers: &[WindowNumber], period: Period) -> Result<Vec<WindowNumber>> {
    let read_start = |&number: &WindowNumber| {
        Some((
            heading::corrected_start_unix_ns(&heading::read_any(recording, number, heading::read)?),
            number,
        ))
    };
    let starts: Vec<(u64, WindowNumber)> = numbers.par_iter().filter_map(read_start).collect();
    let (Some((first_ns, _)), Some((last_ns, _))) = (starts.iter().min(), starts.iter().max()) else {
        bail!("no window of {} says when it began; choose with -w", recording.display());
    };
    let wanted_ns = period.resolve(*last_ns);
    let chosen = starts.iter().filter(|(start_ns, _)| wanted_ns.contains(start_ns));
    let chosen: Vec<WindowNumber> = chosen.map(|(_, number)| *number).collect();
    if chosen.is_empty() {
        bail!(
            "no window of {} began in that time; they began from {} to {}",
            recording.display(),
            clock_time(*first_ns),
            clock_time(*last_ns)
        );
    }
    Ok(chosen)
}

/// The windows that the user has chosen.
pub struct WindowSelection {
    pub numbers: Vec<WindowNumber>,
    /// Whether a label has chosen them.
    pub is_by_label: bool,
    /// A window with the wanted text as its label, which was passed over for the window with that number.
    pub shadowed: Option<WindowNumber>,
}

impl WindowSelection {
    fn of(numbers: Vec<WindowNumber>) -> Self {
        Self { numbers, is_by_label: false, shadowed: None }
    }
}

/// Returns the window whose number is `wanted`, or else all windows with that label, or else those in a list such as
/// `1,5-9,20-last`.
pub fn match_windows(windows: &[LabelledWindow], wanted: &str) -> WindowSelection {
    let with_label = |label: &str| -> Vec<WindowNumber> {
        let matching = windows.iter().filter(|window| window.label.as_deref() == Some(label));
        matching.map(|window| window.number).collect()
    };
    let mut numbers = with_label(wanted);
    if let Ok(number) = wanted.parse().map(WindowNumber)
        && windows.iter().any(|window| window.number == number)
    {
        let shadowed = numbers.into_iter().rfind(|other| *other != number);
        return WindowSelection { shadowed, ..WindowSelection::of(vec![number]) };
    }
    // A label may itself begin with the prefix, so the prefix is stripped only if nothing has matched.
    if numbers.is_empty()
        && let Some(label) = wanted.strip_prefix(LABEL_PREFIX)
    {
        numbers = with_label(label.trim());
    }
    if !numbers.is_empty() {
        return WindowSelection { is_by_label: true, ..WindowSelection::of(numbers) };
    }
    let ranges = windows.last().and_then(|last| parse_list(wanted, last.number)).unwrap_or_default();
    let all = windows.iter().map(|window| window.number);
    WindowSelection::of(all.filter(|number| ranges.iter().any(|range| range.contains(number))).collect())
}

fn parse_list(text: &str, last: WindowNumber) -> Option<Vec<RangeInclusive<WindowNumber>>> {
    let parse_number = |text: &str| match text.trim() {
        word if word.eq_ignore_ascii_case(LAST) => Some(last),
        digits => digits.parse().ok().map(WindowNumber),
    };
    let mut ranges = Vec::new();
    for item in text.trim_end_matches(',').split(',') {
        let (first, end) = item.split_once("..").or(item.split_once(['-', '–'])).unwrap_or((item, item));
        ranges.push(parse_number(first)?..=if end.trim().is_empty() { last } else { parse_number(end)? });
    }
    Some(ranges)
}

fn describe(window: &LabelledWindow) -> String {
    match &window.label {
        Some(label) => format!("{} ({label})", window.number),
        None => window.number.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_as_people_type_it_unless_it_is_a_label() {
        let label_of = |number| (number == 3).then(|| "7-8".to_owned());
        let windows = [2, 3, 5, 7, 8, 9]
            .map(|number| LabelledWindow { number: WindowNumber(number), label: label_of(number) });
        for (wanted, expected) in [
            ("3-7", &[3, 5, 7][..]),
            ("1..3", &[2, 3]),
            ("2, 8 - 9,", &[2, 8, 9]),
            ("8-", &[8, 9]),
            ("7-Last", &[7, 8, 9]),
            ("last", &[9]),
            ("7-8", &[3]),
            ("9-2", &[]),
            ("", &[]),
            ("2-x", &[]),
        ] {
            let numbers =
                Vec::from_iter(match_windows(&windows, wanted).numbers.iter().map(|number| number.0));
            assert_eq!(numbers, expected, "{wanted}");
        }
    }
}
