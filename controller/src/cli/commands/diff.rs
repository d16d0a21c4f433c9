//! The verb `diff`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use perftap_common::recording::WindowNumber;

use crate::analysis::{Window, diff, fail_if};
use crate::cli::arguments::DiffArgs;
use crate::cli::{print, times};
use crate::load;
use crate::output::json::DiffJson;
use crate::output::{html, text};
use crate::recording::read::ReadOptions;
use crate::recording::select::select_in_period;
use crate::recording::stretch::Stretch;
use crate::support::console;
use crate::support::failure::{ExitStatus, Failure, Outcome};

/// One of the two sides to compare.
struct Side {
    recording: PathBuf,
    /// Several windows are merged.
    numbers: Vec<WindowNumber>,
    /// The stretch in the operand, which takes the place of `--from` and `--to`.
    stretch: Option<Stretch>,
}

pub fn diff(args: &DiffArgs) -> Outcome {
    let (directory, operands) = args.operands.split_at(args.operands.len() - 2);
    let mut directory = directory.first().cloned();
    if directory.is_some() && args.nodes.is_remote() {
        bail!(Failure::usage("--job and --hosts only find the recording; give one of them or DIR, not both"));
    }
    let mut choose = |operand: &Path| Side::choose(operand, &mut directory, args);
    let [mut a, b] = [choose(&operands[0])?, choose(&operands[1])?];
    a.leave_out(&b);
    let filter = args.filter.filter();
    let options = match args.html {
        Some(_) => html::read_options(filter),
        None => ReadOptions { filter, keeps_time_slices: true, ..ReadOptions::default() },
    };
    let has_scatter = a.numbers.len() + b.numbers.len() >= diff::MIN_WINDOWS_FOR_SCATTER;
    let windows = [a.load(&options, has_scatter)?, b.load(&options, has_scatter)?];
    let diff = diff::compare_windows([&windows[0], &windows[1]]);
    let conditions =
        args.fail_if.iter().map(|text| fail_if::parse(text, &diff)).collect::<Result<Vec<_>, _>>()?;

    if let Some(path) = &args.html {
        let page = html::Page {
            windows: &windows,
            diff: Some(&diff),
            overview: None,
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

impl Side {
    /// `operand` names windows either in its own recording, or in `directory`, or in the session's. That is
    /// kept in `directory`, since finding it may take a step on every node.
    fn choose(operand: &Path, directory: &mut Option<PathBuf>, args: &DiffArgs) -> Result<Self> {
        let text = operand.to_string_lossy();
        let (recording, wanted) = match (split_directory(&text), &directory) {
            (Some((directory, wanted)), _) => (directory.into(), wanted),
            (None, Some(directory)) => (directory.clone(), &*text),
            (None, None) => (directory.insert(args.nodes.find_recording(&args.session)?).clone(), &*text),
        };
        let select = |wanted: &str| select_in_period(&recording, Some(wanted), args.many.period());
        // A label may have an @ too, so a stretch is split off only if no window has the whole text as its label.
        let (selection, wanted, stretch) = match (select(wanted), wanted.rsplit_once('@')) {
            (Err(_), Some((wanted, times))) => {
                let stretch = times::parse_stretch(times).ok_or_else(|| {
                    anyhow!("{times:?} is not a stretch; write it like {wanted}@2s..5s or {wanted}@2s..")
                })?;
                (select(wanted)?, wanted, Some(stretch))
            }
            (selection, _) => (selection?, wanted, None),
        };
        let mut numbers = selection.numbers;
        if let [.., _, latest] = numbers[..]
            && selection.is_by_label
            && !args.many.merge
        {
            let count = numbers.len();
            console::tell(&format!(
                "{count} windows are labelled {wanted:?}; taking the latest, {latest}; --merge takes them all"
            ));
            numbers = vec![latest];
        }
        Ok(Self { recording, numbers, stretch })
    }

    /// Removes the other side's windows from a baseline, whose margins they would widen.
    fn leave_out(&mut self, other: &Self) {
        let is_own = |number: &WindowNumber| other.numbers.binary_search(number).is_err();
        if self.recording == other.recording
            && self.stretch == other.stretch
            && self.numbers.iter().any(is_own)
        {
            self.numbers.retain(is_own);
        }
    }

    /// Merged windows need their time slices only if they are too few for their scatter to give the margins.
    fn load(&self, options: &ReadOptions, has_scatter: bool) -> Result<Window> {
        let mut options = options.clone();
        options.filter.stretch = self.stretch.or(options.filter.stretch);
        options.keeps_time_slices = self.numbers.len() == 1 || !has_scatter;
        load::load_merged(&self.recording, &self.numbers, &options)
    }
}

/// Splits `OTHERDIR:WINDOW`. A label may contain colons too, so `OTHERDIR` must be a directory, or at
/// least look like a path.
fn split_directory(text: &str) -> Option<(&str, &str)> {
    let splits = || text.match_indices(':').map(|(colon, _)| (&text[..colon], &text[colon + 1..]));
    splits()
        .find(|(directory, _)| Path::new(directory).is_dir())
        .or_else(|| splits().find(|(directory, _)| directory.starts_with(['/', '.'])))
}
