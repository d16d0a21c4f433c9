//! Finds out which session a command means.

use std::time::{Duration, Instant};

use anyhow::Result;
use perftap_common::control::{self, Board, HOW_TO_BEGIN, Session, Shm, exited};
use perftap_common::name::{Segment, SessionName};
use perftap_common::settings::{self, Variables};

use crate::cli::arguments::Which;
use crate::support::console;
use crate::support::failure::Failure;

/// `perftap run ... & perftap start` must work, however the two are scheduled.
pub const LAUNCH_GRACE: Duration = Duration::from_secs(1);

/// Enough for an agent to notice that its segments are gone, at the default poll interval.
pub const GRACE: Duration = Duration::from_millis(250);

/// The session that flags or the environment name.
#[derive(Clone)]
pub struct Named {
    pub name: SessionName,
    pub segment: Segment,
}

/// The environment's settings, with the flags that choose a session put over them.
pub fn variables(which: &Which) -> Variables {
    variables_in_job(which, own_job())
}

pub fn own_job() -> Option<String> {
    std::env::var("SLURM_JOB_ID").ok()
}

pub fn variables_in_job(which: &Which, job: Option<String>) -> Variables {
    let mut variables = Variables::of_this_process();
    if let Some(name) = &which.session {
        variables.set_session(name.as_str());
    } else if let (None, Some(job)) = (variables.get(settings::SESSION), job) {
        variables.set_session(&format!("slurm-{job}"));
    }
    if let Some(segment) = which.segment() {
        variables.set(settings::SHM, segment.to_string());
    }
    variables
}

pub fn named(which: &Which) -> Result<Option<Named>, Failure> {
    let variables = variables(which);
    let named = variables
        .session()
        .and_then(|name| name.map(|name| Ok(Named { segment: variables.segment(&name)?, name })).transpose());
    let mut named = named.map_err(|error| Failure::Usage(error.to_string()))?;
    // A session that watches a segment of another name is still known by its own.
    if let Some(named) =
        named.as_mut().filter(|named| which.segment().is_none() && !named.segment.board_path().exists())
        && let Some(session) = Session::all_live().into_iter().find(|session| *session.name() == named.name)
    {
        named.segment = session.segment;
    }
    Ok(named)
}

/// Finds the live session that `which` means. It is waited for during `grace`, since its job may
/// have been launched a moment ago, or be putting its segments back.
pub fn find(which: &Which, grace: Duration) -> Result<Session> {
    let began = Instant::now();
    loop {
        let is_last_try = began.elapsed() >= grace;
        match &named(which)? {
            Some(named) => match Session::read(&named.segment) {
                Ok(session) if session.is_live() => return Ok(session),
                Ok(_) | Err(control::Error::Gone) if is_last_try => {
                    return Err(Session::absence(&named.name, &named.segment).into());
                }
                Err(error @ control::Error::Damaged) if is_last_try => return Err(error.into()),
                Ok(_) | Err(control::Error::Gone | control::Error::Damaged) => {}
                Err(error) => return Err(error.into()),
            },
            None => match <[Session; 1]>::try_from(Session::all_live()) {
                Ok([only]) => return Ok(only),
                Err(several) if !several.is_empty() => {
                    let message = format!(
                        "there are several sessions ({}); choose one with -s NAME",
                        Session::names(&several)
                    );
                    return Err(Failure::Usage(message).into());
                }
                Err(_) if is_last_try => {
                    tell_of_other_versions();
                    return Err(
                        Failure::NoSession(format!("there is no live session; {HOW_TO_BEGIN}")).into()
                    );
                }
                Err(_) => {}
            },
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A job that another version of perftap has launched would else seem not to be there.
pub fn tell_of_other_versions() {
    for segment in control::segments() {
        if let Err(error @ control::Error::Version(_)) = Session::read(&segment) {
            console::tell(&format!("{segment}: {error}"));
        }
    }
}

/// Removes what dead jobs have left, and returns the sessions' segments.
pub fn clean() -> Vec<String> {
    exited::sweep();
    perftap_agent::probe::sweep_cpu_claims();
    // Boards that cannot be opened are other users', and those that cannot be locked are in use.
    let is_removed =
        |segment: &_| Shm::open(segment).and_then(|shm| Board::new(shm).remove_if_dead()).unwrap_or(false);
    control::segments().into_iter().filter(is_removed).map(|segment| segment.to_string()).collect()
}
