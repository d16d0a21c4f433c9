//! Finds the windows of a recording that the user has named, by number or by label.

use std::io;
use std::path::Path;

use anyhow::{Result, bail};
use perftap_common::recording::{WindowNumber, directory};

use super::label;
use crate::support::console;

/// The user writes this before a label that would otherwise be taken for a window's number.
const LABEL_PREFIX: &str = "label=";

/// The number of windows that an error lists as alternatives.
const MAX_LISTED_WINDOWS: usize = 10;

/// A window's number and its label, by either of which it can be selected.
pub struct LabelledWindow {
    pub number: WindowNumber,
    pub label: Option<String>,
}

/// Returns the windows that `wanted` names, or all windows if it is `None`. The result is never empty.
pub fn select_windows(recording: &Path, wanted: Option<&str>) -> Result<Vec<WindowNumber>> {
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
    numbers
        .retain(|number| directory::window_files(recording, *number).map_or(true, |paths| !paths.is_empty()));
    if numbers.is_empty() {
        bail!("{shown} holds no window; take one with `perftap record --for 5s`, or name another directory");
    }
    let Some(wanted) = wanted.map(str::trim) else { return Ok(numbers) };

    let read_label = |number| LabelledWindow { number, label: label::current_label(recording, number) };
    let windows: Vec<LabelledWindow> = numbers.into_iter().map(read_label).collect();
    let selection = match_windows(&windows, wanted);
    if selection.numbers.is_empty() {
        let latest = &windows[windows.len().saturating_sub(MAX_LISTED_WINDOWS)..];
        let latest: Vec<String> = latest.iter().map(describe).collect();
        bail!("{shown} has no window {wanted:?}; its latest are {}", latest.join(", "));
    }
    if let Some(other) = selection.shadowed {
        console::tell(&format!(
            "taking window {}, though window {other} is labelled {wanted:?}; \
             write {LABEL_PREFIX}{wanted} to choose by the label",
            selection.numbers[0]
        ));
    }
    Ok(selection.numbers)
}

/// The windows that a number or a label matches.
pub struct WindowSelection {
    pub numbers: Vec<WindowNumber>,
    /// A window with the wanted text as its label, which was passed over for the window with that number.
    pub shadowed: Option<WindowNumber>,
}

/// Returns the window whose number is `wanted`, or else all windows with that label.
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
        return WindowSelection { numbers: vec![number], shadowed };
    }
    // A label may itself begin with the prefix, so the prefix is stripped only if nothing has matched.
    if numbers.is_empty()
        && let Some(label) = wanted.strip_prefix(LABEL_PREFIX)
    {
        numbers = with_label(label.trim());
    }
    WindowSelection { numbers, shadowed: None }
}

fn describe(window: &LabelledWindow) -> String {
    match &window.label {
        Some(label) => format!("{} ({label})", window.number),
        None => window.number.to_string(),
    }
}
