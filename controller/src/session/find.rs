//! Finds the session on this node that the options and the environment select.

use std::time::{Duration, Instant};

use anyhow::Result;
use perftap_common::control::{self, HOW_TO_BEGIN, Session, exited};
use perftap_common::name::{BadName, Segment, SessionName};
use perftap_common::settings::{self, Variables};

use super::elsewhere;
use crate::support::console;
use crate::support::failure::Failure;

/// How long to wait for a session whose job may just have been launched. `perftap run ... & perftap start`
/// must work in whichever order the two are scheduled.
pub const LAUNCH_TIMEOUT: Duration = Duration::from_secs(1);

/// How long to wait for a session whose segments may have been removed. At the default poll interval, that
/// is enough for an agent to notice and restore them.
pub const RESTORE_TIMEOUT: Duration = Duration::from_millis(250);

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Selects a session. What it leaves open is taken from the environment: perftap's variables, and then the
/// Slurm job. If those name nothing either, it selects the only live session.
#[derive(Clone, Default)]
pub struct SessionSelector {
    pub name: Option<SessionName>,
    /// The shared memory segment that holds the session's command word.
    pub segment: Option<Segment>,
}

/// A session that a selector or the environment names, whether or not it exists.
pub struct NamedSession {
    pub name: SessionName,
    pub segment: Segment,
}

/// Returns the id of the Slurm job that this process runs in.
pub fn enclosing_slurm_job() -> Option<String> {
    std::env::var("SLURM_JOB_ID").ok()
}

impl SessionSelector {
    pub fn parse(name: Option<&str>, segment: Option<&str>) -> Result<Self, BadName> {
        Ok(Self { name: name.map(str::parse).transpose()?, segment: segment.map(str::parse).transpose()? })
    }

    /// Returns perftap's variables of this process, overridden by the selector.
    pub fn variables(&self) -> Variables {
        self.variables_in_job(enclosing_slurm_job().as_deref())
    }

    /// Returns the same as [`Self::variables`] would inside the Slurm job `job_id`.
    pub fn variables_in_job(&self, job_id: Option<&str>) -> Variables {
        let mut variables = Variables::of_this_process();
        if let Some(name) = &self.name {
            variables.set_session(name.as_str());
        } else if let (None, Some(job_id)) = (variables.get(settings::SESSION), job_id) {
            variables.set_session(&format!("slurm-{job_id}"));
        }
        if let Some(segment) = &self.segment {
            variables.set(settings::SHM, segment.to_string());
        }
        variables
    }

    /// Returns the session that is named, or `None` if neither the selector nor the environment names one.
    pub fn named(&self) -> Result<Option<NamedSession>, Failure> {
        let variables = self.variables();
        let Some(name) = variables.session().map_err(Failure::usage)? else { return Ok(None) };
        let mut segment = variables.segment(&name).map_err(Failure::usage)?;
        // A session that was given a segment of another name can still be selected by its own name.
        if self.segment.is_none()
            && !control::has_board(&segment)
            && let Some(session) = Session::all_live().into_iter().find(|session| *session.name() == name)
        {
            segment = session.segment;
        }
        Ok(Some(NamedSession { name, segment }))
    }

    /// Returns the selected session once it is live, and fails if it is not after `timeout`.
    pub fn find(&self, timeout: Duration) -> Result<Session> {
        let began = Instant::now();
        loop {
            let is_last_try = began.elapsed() >= timeout;
            let found = match self.named()? {
                Some(named) => try_named(&named, is_last_try)?,
                None => try_only_live(is_last_try)?,
            };
            if let Some(session) = found {
                return Ok(session);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Returns the name of the selected session if `perftap exit` has ended it, and its job still runs.
    pub fn name_if_exited(&self) -> Option<SessionName> {
        let named = self.named().ok()??;
        exited::find_survivor(&named.segment).map(|_| named.name)
    }
}

/// Returns `None` if the session is not live, but another try may find it.
fn try_named(named: &NamedSession, is_last_try: bool) -> control::Result<Option<Session>> {
    match Session::read(&named.segment) {
        Ok(session) if session.is_live() => Ok(Some(session)),
        Ok(_) | Err(control::Error::Gone | control::Error::Damaged) if !is_last_try => Ok(None),
        Ok(_) | Err(control::Error::Gone) => {
            let absence = Session::explain_absence(&named.name, &named.segment);
            let advice = elsewhere::in_private_shared_memory(&named.segment)
                .or_else(|| elsewhere::in_another_account(Some(&named.name)));
            Err(match advice {
                Some(advice) => control::Error::Absent(format!("{absence}. However, {advice}")),
                None => absence,
            })
        }
        Err(error) => Err(error),
    }
}

/// Returns `None` if no session is live, but another try may find one.
fn try_only_live(is_last_try: bool) -> Result<Option<Session>, Failure> {
    let mut sessions = Session::all_live();
    if sessions.len() > 1 {
        let names = Session::join_names(&sessions);
        return Err(Failure::Usage(format!("there are several sessions ({names}); choose one with -s NAME")));
    }
    if sessions.is_empty() && is_last_try {
        tell_of_other_versions();
        let mut message = format!("there is no live session; {HOW_TO_BEGIN}");
        if let Some(advice) = elsewhere::in_another_account(None) {
            message += &format!(". However, {advice}");
        }
        return Err(Failure::NoSession(message));
    }
    Ok(sessions.pop())
}

/// Tells of each session that speaks another version of the protocol, and so would seem not to exist.
pub fn tell_of_other_versions() {
    for segment in control::list_segments() {
        if let Err(error @ control::Error::Version(_)) = Session::read(&segment) {
            console::tell(&format!("{segment}: {error}"));
        }
    }
}

/// Removes what dead jobs have left on this node, and returns the segments of the removed sessions.
pub fn remove_dead_sessions() -> Vec<String> {
    exited::remove_stale_marks();
    perftap_agent::probe::sweep_cpu_claims();
    let mut removed = Vec::new();
    for segment in control::list_segments() {
        // A board that cannot be opened is another user's, and one that cannot be locked is in use.
        let removal = control::Shm::open(&segment).and_then(|shm| control::Board::new(shm).remove_if_dead());
        if removal.unwrap_or(false) {
            removed.push(segment.to_string());
        }
    }
    removed
}
