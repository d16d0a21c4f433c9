//! Chooses windows of a recording, and brings them into the model.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use perftap_common::recording::part::Part;
use perftap_common::recording::{WindowNumber, directory};

use crate::analysis::{self, Window};
use crate::recording::read::{Choice, LABEL_FILE, Recorded, later_label};
use crate::recording::symbols::{self, Names};
use crate::support::{console, files};

/// More than a first frame with the most events there can be.
const BEGINNING_BYTES: u64 = 64 * 1024;

/// Before a label that would otherwise be taken for a window's number.
const LABEL_PREFIX: &str = "label=";

/// Reads windows, and stores the names in them so that they can be read on any machine. Of several
/// windows, those that `--keep` has removed meanwhile are left out.
pub fn load(output: &Path, numbers: &[WindowNumber], choice: &Choice) -> Result<Vec<Window>> {
    let (recorded, names) = read(output, numbers, choice)?;
    let filter = choice.filter.describe();
    if let Some(chosen) = filter.as_ref().filter(|_| !recorded.iter().any(|recorded| recorded.has_chosen)) {
        bail!("there is no {chosen} in the chosen windows; `perftap report` shows what they have");
    }
    let window = |(recorded, names)| Window { filter: filter.clone(), ..analyse(recorded, names) };
    Ok(recorded.into_iter().zip(&names).map(window).collect())
}

/// For a window that may be open, or be removed at any moment.
pub fn load_live(output: &Path, number: WindowNumber, choice: &Choice) -> Option<Window> {
    let (mut recorded, names) = read(output, &[number], choice).ok()?;
    Some(analyse(recorded.pop()?, &names[0]))
}

fn analyse(mut recorded: Recorded, names: &Names) -> Window {
    let of_files = std::mem::take(&mut recorded.warnings);
    let mut window = analysis::window(recorded, names);
    window.warnings.extend(of_files.into_iter().chain(names.warnings.iter().cloned()));
    window
}

/// The agents' files are never changed, so this goes beside them.
pub fn relabel(window: &Path, label: &str) -> Result<()> {
    files::replace(&window.join(LABEL_FILE), label.as_bytes(), files::PRIVATE)
        .with_context(|| format!("cannot write in {}", window.display()))
}

/// Stores the names of what this machine has recorded.
pub fn name_own_share(output: &Path, numbers: &[WindowNumber]) -> Result<()> {
    let mut numbers = numbers.to_vec();
    numbers.retain(|number| directory::window_path(output, *number).exists());
    read(output, &numbers, &Choice { is_own_share: true, ..Choice::default() }).map(drop)
}

fn read(output: &Path, numbers: &[WindowNumber], choice: &Choice) -> Result<(Vec<Recorded>, Vec<Names>)> {
    let files = numbers.iter().flat_map(|number| directory::parts(output, *number).unwrap_or_default());
    let progress = console::progress(|| files.filter_map(|path| Some(path.metadata().ok()?.len())).sum());
    let mut recorded = Vec::new();
    // Only a diff asks for blocks, and it needs each of its windows.
    let needs_all = choice.has_blocks;
    for number in numbers {
        match Recorded::read(output, *number, choice, &progress) {
            Ok(window) => recorded.push(window),
            Err(error) if needs_all || (recorded.is_empty() && Some(number) == numbers.last()) => {
                return Err(error).context(format!("cannot read window {number} of {}", output.display()));
            }
            Err(error) => log::info!("window {number} has been removed: {error}"),
        }
    }
    progress.set_message("naming");
    let names = symbols::name_all(&recorded);
    Ok((recorded, names))
}

/// With nothing `wanted`, all that there are.
pub fn select(output: &Path, wanted: Option<&str>) -> Result<Vec<WindowNumber>> {
    let shown = output.display();
    let mut numbers = match directory::windows(output) {
        Ok(numbers) => numbers,
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            bail!("cannot read {shown}: {error}; a recording is private to the user who made it")
        }
        Err(error) => {
            bail!("there is no recording at {shown}: {error}; name the directory that `perftap status` shows")
        }
    };
    // A number can be taken by a start that no agent lived to carry out.
    numbers.retain(|number| directory::parts(output, *number).map_or(true, |parts| !parts.is_empty()));
    if numbers.is_empty() {
        bail!("{shown} holds no window; take one with `perftap record --for 5s`, or name another directory");
    }
    match wanted {
        Some(wanted) => find(output, &numbers, wanted.trim()),
        None => Ok(numbers),
    }
}

/// The window with that number, or else all with that label.
fn find(output: &Path, numbers: &[WindowNumber], wanted: &str) -> Result<Vec<WindowNumber>> {
    let labels: Vec<Option<String>> = numbers.iter().map(|number| label(output, *number)).collect();
    let windows = numbers.iter().zip(&labels);
    let labelled = |wanted: &str| -> Vec<WindowNumber> {
        windows.clone().filter(|(_, label)| label.as_deref() == Some(wanted)).map(|(n, _)| *n).collect()
    };
    let mut found = labelled(wanted);
    if let Some(number) = wanted.parse().ok().map(WindowNumber).filter(|number| numbers.contains(number)) {
        if let Some(other) = found.iter().rfind(|other| **other != number) {
            console::tell(&format!(
                "taking window {number}, though window {other} is labelled {wanted:?}; \
                 write {LABEL_PREFIX}{wanted} to choose by the label"
            ));
        }
        return Ok(vec![number]);
    }
    // A label may itself begin with the prefix.
    if let Some(label) = wanted.strip_prefix(LABEL_PREFIX).filter(|_| found.is_empty()) {
        found = labelled(label.trim());
    }
    if found.is_empty() {
        let describe = |(number, label): (&WindowNumber, &Option<String>)| {
            label.as_ref().map_or_else(|| number.to_string(), |label| format!("{number} ({label})"))
        };
        let latest: Vec<String> = windows.skip(numbers.len().saturating_sub(10)).map(describe).collect();
        bail!("{} has no window {wanted:?}; its latest are {}", output.display(), latest.join(", "));
    }
    Ok(found)
}

fn label(output: &Path, number: WindowNumber) -> Option<String> {
    if let Ok(Some(label)) = later_label(&directory::window_path(output, number)) {
        return Some(label);
    }
    let begin = |path: &PathBuf| Part::begin(&files::read_beginning(path, BEGINNING_BYTES).ok()?).ok();
    // All files of a window have the same label, and there may be thousands.
    directory::parts(output, number).ok()?.iter().find_map(begin)?.label
}
