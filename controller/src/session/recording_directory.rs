//! Finds the recording that a verb means when the user names no directory.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use perftap_common::control::Session;
use perftap_common::recording::directory;
use perftap_common::settings;

use super::cluster::{ClusterSession, NodeList, Nodes};
use super::find::{RESTORE_TIMEOUT, SessionSelector};
use super::verbs::{ControlOptions, Verbs};
use crate::support::failure::{ExitStatus, Failure};

/// Returns the directory of the selected session on `nodes`. If the session has ended, this is the
/// directory that it has by default, provided that the working directory holds that.
pub fn find_on_nodes(selector: &SessionSelector, nodes: &Nodes) -> Result<PathBuf> {
    let error = match ClusterSession::connect(nodes, &ControlOptions::for_reading(selector), RESTORE_TIMEOUT)
    {
        Ok(session) => return Ok(session.status().status.output.into()),
        Err(error) => error,
    };
    let job_id = match &nodes.list {
        NodeList::Job(id) => Some(id.as_str()),
        NodeList::Hosts(_) => None,
    };
    match selector.variables_in_job(job_id).session()?.map(|name| name.default_output()) {
        Some(path) if ExitStatus::of(&error) == ExitStatus::NO_SESSION && has_windows(&path) => Ok(path),
        _ => Err(error),
    }
}

/// Returns the directory of the selected session, or the one that it would have had if it has ended.
pub fn find(selector: &SessionSelector) -> Result<PathBuf> {
    let from_environment = selector.variables().get(settings::OUTPUT).map(PathBuf::from);
    if let Some(named) = selector.named()? {
        let from_board = Session::read(&named.segment).ok().map(|session| session.output().to_owned());
        let by_default = Some(named.name.default_output()).filter(|path| path.exists());
        let message =
            format!("there is no session {}, and no recording of it here; name its directory", named.name);
        return Ok(from_board.or(from_environment).or(by_default).ok_or(Failure::NoSession(message))?);
    }
    match selector.find(Duration::ZERO) {
        Ok(session) => Ok(session.output().into()),
        Err(error) if matches!(error.downcast_ref(), Some(Failure::Usage(_))) => Err(error),
        Err(_) => from_environment.map_or_else(find_in_working_directory, Ok),
    }
}

/// Returns the only recording among the working directory and its `perftap-*` entries.
fn find_in_working_directory() -> Result<PathBuf> {
    let mut found: Vec<PathBuf> =
        fs::read_dir(".")?.flatten().map(|entry| entry.file_name().into()).collect();
    found.retain(|path| path.to_string_lossy().starts_with("perftap-"));
    found.push(".".into());
    found.retain(|path| has_windows(path));
    found.sort();
    let failure = match found.as_slice() {
        [only] => return Ok(only.clone()),
        [] => {
            Failure::NoSession("there is no live session, and no recording here; name its directory".into())
        }
        several => {
            let names: Vec<_> = several.iter().map(|path| path.to_string_lossy()).collect();
            Failure::Usage(format!("there are several recordings here ({}); name one", names.join(", ")))
        }
    };
    Err(failure.into())
}

pub fn has_windows(path: &Path) -> bool {
    directory::windows(path).is_ok_and(|windows| !windows.is_empty())
}
