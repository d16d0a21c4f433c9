//! Finds the recording that a verb means.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use perftap_common::control::Session;
use perftap_common::recording::directory;
use perftap_common::settings;

use crate::analysis::Window;
use crate::cli::arguments::{Selection, Which};
use crate::load;
use crate::recording::read::Choice;
use crate::session::find;
use crate::support::failure::Failure;

pub fn directory_of(selection: &Selection) -> Result<PathBuf> {
    selection.directory.clone().map_or_else(|| default_directory(&selection.which), Ok)
}

pub fn load_selection(selection: &Selection, choice: Choice) -> Result<Vec<Window>> {
    let output = directory_of(selection)?;
    let numbers = load::select(&output, selection.window.as_deref())?;
    load::load(&output, &numbers, &Choice { filter: selection.filter.clone(), ..choice })
}

/// The session's directory, or once the session is gone, where it would have been by default.
pub fn default_directory(which: &Which) -> Result<PathBuf> {
    let inherited = find::variables(which).get(settings::OUTPUT).map(PathBuf::from);
    if let Some(named) = find::named(which)? {
        let of_session = Session::read(&named.segment).ok().map(|session| session.output().to_owned());
        let by_default = Some(named.name.default_output()).filter(|path| path.exists());
        let message =
            format!("there is no session {}, and no recording of it here; name its directory", named.name);
        return Ok(of_session.or(inherited).or(by_default).ok_or(Failure::NoSession(message))?);
    }
    match find::find(which, Duration::ZERO) {
        Ok(session) => Ok(session.output().into()),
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
