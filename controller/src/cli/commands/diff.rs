//! The verb `diff`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::analysis::{Window, diff, fail_if};
use crate::cli::arguments::DiffArgs;
use crate::cli::print;
use crate::load;
use crate::output::json::DiffJson;
use crate::output::{html, text};
use crate::recording::read::ReadOptions;
use crate::recording::select::select_windows;
use crate::session::recording_directory;
use crate::support::console;
use crate::support::failure::{ExitStatus, Outcome};

/// One of the two windows to compare.
struct Operand {
    recording: PathBuf,
    /// The number or label of the window.
    window: String,
}

pub fn diff(args: &DiffArgs) -> Outcome {
    let (directory, sides) = args.operands.split_at(args.operands.len() - 2);
    let filter = args.filter.filter();
    let choice = match args.html {
        Some(_) => html::read_options(filter),
        None => ReadOptions { filter, keeps_time_slices: true, ..ReadOptions::default() },
    };
    let load_side = |side: &Path| resolve_operand(side, directory.first(), args)?.load(&choice);
    let windows = [load_side(&sides[0])?, load_side(&sides[1])?];
    let diff = diff::compare_windows([&windows[0], &windows[1]]);
    let conditions =
        args.fail_if.iter().map(|text| fail_if::parse(text, &diff)).collect::<Result<Vec<_>, _>>()?;

    if let Some(path) = &args.html {
        let page = html::Page {
            windows: &windows,
            diff: Some(&diff),
            function: None,
            top: args.top,
            breakdowns: &[],
        };
        console::emit_to(path, |out| html::write(&page, out))?;
    }
    if args.format.json {
        console::emit_json(&DiffJson::of(&diff))?;
    } else if args.html.as_deref() != Some(Path::new("-")) {
        console::emit_text(&text::diff::render(&diff, args.top, print::style()))?;
    }
    let mut status = ExitStatus::SUCCESS;
    for condition in &conditions {
        if let Err(failure) = fail_if::check(condition, &diff) {
            console::tell(&failure.to_string());
            status = ExitStatus::FAILED;
        }
    }
    Ok(status.max(print::damage(&windows)))
}

/// Resolves `side`, which names a window either in its own recording, or in `directory`, or in the session's.
fn resolve_operand(side: &Path, directory: Option<&PathBuf>, args: &DiffArgs) -> Result<Operand> {
    if let Some(operand) = side.to_str().and_then(Operand::parse_with_directory) {
        return Ok(operand);
    }
    let recording = match directory {
        Some(directory) => directory.clone(),
        None => recording_directory::find(&args.session.selector())?,
    };
    Ok(Operand { recording, window: side.to_string_lossy().into() })
}

impl Operand {
    /// Parses `OTHERDIR:WINDOW`. A label may contain colons too, so `OTHERDIR` must be a directory, or at
    /// least look like a path.
    fn parse_with_directory(text: &str) -> Option<Self> {
        let splits = || text.match_indices(':').map(|(colon, _)| (&text[..colon], &text[colon + 1..]));
        let (directory, window) = splits()
            .find(|(directory, _)| Path::new(directory).is_dir())
            .or_else(|| splits().find(|(directory, _)| directory.starts_with(['/', '.'])))?;
        Some(Self { recording: directory.into(), window: window.into() })
    }

    /// Loads the window. Of several that have the label, this takes the latest.
    fn load(&self, choice: &ReadOptions) -> Result<Window> {
        let numbers = select_windows(&self.recording, Some(&self.window))?;
        let latest = numbers[numbers.len() - 1];
        if numbers.len() > 1 {
            let (count, label) = (numbers.len(), &self.window);
            console::tell(&format!("{count} windows are labelled {label:?}; taking the latest, {latest}"));
        }
        load::load_windows(&self.recording, &[latest], choice)?.pop().context("no window was read")
    }
}
