//! `diff`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::report::status;
use super::selection::default_directory;
use crate::analysis::fail_if;
use crate::analysis::{Window, diff};
use crate::cli::arguments::Diff;
use crate::load;
use crate::output::{html, text};
use crate::recording::read::Choice;
use crate::support::console;
use crate::support::failure::Outcome;

pub fn diff(arguments: &Diff) -> Outcome {
    let (directory, sides) = arguments.operands.split_at(arguments.operands.len() - 2);
    let choice = Choice { filter: arguments.filter.clone(), has_blocks: true, ..Choice::default() };
    let load = |side: &PathBuf| -> Result<Window> {
        let (output, wanted) = match elsewhere(side) {
            Some(found) => found,
            None => (
                directory.first().cloned().map_or_else(|| default_directory(&arguments.which), Ok)?,
                side.to_string_lossy().into(),
            ),
        };
        let numbers = load::select(&output, Some(&wanted))?;
        let latest = &numbers[numbers.len() - 1..];
        if numbers.len() > 1 {
            console::tell(&format!(
                "{} windows are labelled {wanted:?}; taking the latest, {}",
                numbers.len(),
                latest[0]
            ));
        }
        load::load(&output, latest, &choice)?.pop().context("no window was read")
    };
    let windows = [load(&sides[0])?, load(&sides[1])?];
    let diff = diff::of([&windows[0], &windows[1]]);
    let gates =
        arguments.fail_if.iter().map(|text| fail_if::parse(text, &diff)).collect::<Result<Vec<_>, _>>()?;
    if let Some(path) = &arguments.html {
        console::emit_to(path, |out| html::write(&windows, Some(&diff), out))?;
    }
    if arguments.format.json {
        console::emit_json(&text::diff::json(&diff))?;
    } else if arguments.html.as_deref() != Some(Path::new("-")) {
        console::emit_text(&text::diff::render(&diff, arguments.top, console::style()))?;
    }
    let failures: Vec<_> =
        gates.iter().filter_map(|condition| fail_if::check(condition, &diff).err()).collect();
    failures.iter().for_each(|failure| console::tell(&failure.to_string()));
    Ok(status(&windows).max((!failures.is_empty()).into()))
}

/// Reads `OTHERDIR:WINDOW`. A label may have colons too, so what comes before must look like a directory.
fn elsewhere(side: &Path) -> Option<(PathBuf, String)> {
    let text = side.to_str()?;
    let splits = || text.match_indices(':').map(|(at, _)| (&text[..at], &text[at + 1..]));
    let found = splits()
        .find(|(directory, _)| Path::new(directory).is_dir())
        .or_else(|| splits().find(|(directory, _)| directory.starts_with(['/', '.'])));
    found.map(|(directory, window)| (directory.into(), window.into()))
}
