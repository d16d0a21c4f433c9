//! `report` and `export`, and reading a recording for any verb.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use perftap_common::recording::part::Part;
use perftap_common::recording::{WindowNumber, directory};
use perftap_common::{metric, settings};

use crate::analysis::{self, Window};
use crate::cli::{Export, ExportFormat, Format, Report, Selection};
use crate::failure::{Failure, Outcome};
use crate::reading::Recorded;
use crate::render::{folded, json, summary};
use crate::sessions::{self, Session};
use crate::{console, symbols};

/// More than a first frame with the most events there can be.
const BEGINNING_BYTES: u64 = 64 * 1024;

pub fn report(report: &Report) -> Outcome {
    let mut windows = load_selection(&report.selection)?;
    let counters: Vec<&str> =
        windows.iter().flat_map(|window| &window.counters).map(|counter| &*counter.name).collect();
    let metrics = metric::parse(&report.metrics.join(";"), &counters).map_err(Failure::Usage)?;
    windows.iter_mut().for_each(|window| window.own_metrics.extend(metrics.iter().cloned()));
    print(windows.last().map_or("", |window| &window.session), &windows, report.format)?;
    Ok(status(&windows))
}

pub fn export(export: &Export) -> Outcome {
    let windows = load_selection(&export.selection)?;
    if windows.iter().all(|window| window.profile.stacks.is_empty()) {
        console::tell("there are no samples to export; a window has none with -F 0, or while its job sleeps");
    }
    for window in windows.iter().filter(|window| !window.is_complete) {
        console::tell(&format!("window {} is incomplete; `perftap report` says why", window.number));
    }
    let write = |out: &mut dyn Write| match export.format {
        ExportFormat::Folded => folded::write(&windows, out),
    };
    if export.output == Path::new("-") {
        console::emit(write)?;
    } else {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&export.output);
        let written = file.map(BufWriter::new).and_then(|mut out| write(&mut out).and_then(|()| out.flush()));
        written.with_context(|| format!("cannot write {}", export.output.display()))?;
    }
    Ok(status(&windows))
}

/// What is sound in a damaged recording is shown, but a script must be able to tell.
fn status(windows: &[Window]) -> u8 {
    let damage: Vec<&String> = windows.iter().flat_map(|window| &window.damage).collect();
    damage.iter().for_each(|damage| console::tell(damage));
    u8::from(!damage.is_empty())
}

pub fn print(session: &str, windows: &[Window], format: Format) -> Result<()> {
    if format.json {
        return console::emit_json(&json::report(session, windows));
    }
    let summaries: Vec<String> =
        windows.iter().map(|window| summary::render(window, console::style())).collect();
    console::emit_text(&summaries.join("\n"))
}

/// Reads windows, and stores the names in them so that they can be read on any machine.
pub fn load(output: &Path, numbers: &[WindowNumber]) -> Result<Vec<Window>> {
    let read = |number: &WindowNumber| {
        Recorded::read(output, *number)
            .with_context(|| format!("cannot read window {number} of {}", output.display()))
    };
    let recorded: Vec<Recorded> = numbers.iter().map(read).collect::<Result<_>>()?;
    let names = symbols::name_all(&recorded);
    Ok(recorded.iter().zip(&names).map(|(recorded, names)| analysis::window(recorded, names)).collect())
}

fn load_selection(selection: &Selection) -> Result<Vec<Window>> {
    let output = selection.directory.clone().map_or_else(|| default_directory(selection), Ok)?;
    let shown = output.display();
    let mut numbers = match directory::windows(&output) {
        Ok(numbers) => numbers,
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            bail!("cannot read {shown}: {error}; a recording is private to the user who made it")
        }
        Err(error) => {
            bail!("there is no recording at {shown}: {error}; name the directory that `perftap status` shows")
        }
    };
    // A number can be taken by a start that no agent lived to carry out.
    numbers.retain(|number| directory::parts(&output, *number).map_or(true, |parts| !parts.is_empty()));
    if numbers.is_empty() {
        bail!("{shown} holds no window; take one with `perftap record --for 5s`, or name another directory");
    }
    match &selection.window {
        Some(wanted) => load(&output, &select(&output, &numbers, wanted.trim())?),
        None => load(&output, &numbers),
    }
}

/// The window with that number, or else all with that label.
fn select(output: &Path, numbers: &[WindowNumber], wanted: &str) -> Result<Vec<WindowNumber>> {
    if let Some(number) = wanted.parse().ok().map(WindowNumber).filter(|number| numbers.contains(number)) {
        return Ok(vec![number]);
    }
    let labels: Vec<Option<String>> = numbers.iter().map(|number| label(output, *number)).collect();
    let windows = numbers.iter().zip(&labels);
    let found: Vec<_> =
        windows.clone().filter(|(_, label)| label.as_deref() == Some(wanted)).map(|(n, _)| *n).collect();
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
    directory::parts(output, number).ok()?.iter().find_map(|path| {
        let mut beginning = Vec::new();
        File::open(path).ok()?.take(BEGINNING_BYTES).read_to_end(&mut beginning).ok()?;
        Part::begin(&beginning).ok()?.label
    })
}

/// The session's directory, or once the session is gone, where it would have been by default.
fn default_directory(selection: &Selection) -> Result<PathBuf> {
    let inherited = sessions::variables(&selection.which).get(settings::OUTPUT).map(PathBuf::from);
    if let Some(named) = sessions::named(&selection.which)? {
        let of_session =
            Session::read(&named.segment).ok().map(|session| session.wanted.session.output().to_owned());
        let by_default = Some(named.name.default_output()).filter(|path| path.exists());
        let message =
            format!("there is no session {}, and no recording of it here; name its directory", named.name);
        return Ok(of_session.or(inherited).or(by_default).ok_or(Failure::NoSession(message))?);
    }
    match sessions::find(&selection.which, Duration::ZERO) {
        Ok(session) => Ok(session.wanted.session.output().into()),
        Err(error) if matches!(error.downcast_ref(), Some(Failure::Usage(_))) => Err(error),
        Err(_) => inherited.map_or_else(only_recording_here, Ok),
    }
}

fn only_recording_here() -> Result<PathBuf> {
    let is_recording = |path: &PathBuf| directory::windows(path).is_ok_and(|windows| !windows.is_empty());
    let mut found: Vec<PathBuf> =
        fs::read_dir(".")?.flatten().map(|entry| entry.file_name().into()).collect();
    found.retain(|path| path.to_string_lossy().starts_with("perftap-") && is_recording(path));
    found.extend(Some(PathBuf::from(".")).filter(is_recording));
    found.sort();
    match found.as_slice() {
        [only] => Ok(only.clone()),
        [] => Err(Failure::NoSession(
            "there is no live session, and no recording here; name its directory".into(),
        )
        .into()),
        several => {
            let names: Vec<_> = several.iter().map(|path| path.to_string_lossy()).collect();
            Err(Failure::Usage(format!("there are several recordings here ({}); name one", names.join(", ")))
                .into())
        }
    }
}
