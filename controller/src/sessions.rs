//! Finds out which session a command means, and which sessions there are.

use std::time::{Duration, Instant};

use anyhow::Result;
use perftap_common::control::{self, Board, Member, Presence, Shm, Wanted, exited};
use perftap_common::name::{SHM_DIRECTORY, Segment, SessionName};
use perftap_common::settings::{self, Variables};

use crate::cli::Which;
use crate::failure::Failure;

/// A session as it was when we looked.
pub struct Session {
    pub segment: Segment,
    pub board: Board<Shm>,
    pub wanted: Wanted,
    pub members: Vec<Member>,
}

impl Session {
    pub fn read(segment: &Segment) -> control::Result<Self> {
        let board = Board::new(Shm::open(segment)?);
        Ok(Self { segment: segment.clone(), wanted: board.wanted()?, members: board.members()?, board })
    }

    pub fn name(&self) -> &SessionName {
        &self.wanted.session.name
    }

    pub fn is_live(&self) -> bool {
        self.members.iter().any(Member::is_live)
    }

    /// Says of each process that runs on without its agent what happened and what to do.
    pub fn losses(&self) -> Vec<String> {
        let lost = self.members.iter().filter(|member| member.presence == Presence::Lost);
        lost.map(|member| lost_agent(member, self.name())).collect()
    }
}

pub fn lost_agent(member: &Member, session: &SessionName) -> String {
    let pid = member.slot.process.pid;
    let cause = if member.slot.outside {
        "its agent's process was killed"
    } else {
        "it has changed user or namespace, or become a program that loads no preloaded library"
    };
    format!("pid {pid} runs on without an agent: {cause}; `perftap attach -s {session} {pid}` gives it one")
}

/// The segments that have a board, whoever's and in whatever state.
pub fn segments() -> Vec<Segment> {
    let entries = std::fs::read_dir(SHM_DIRECTORY).into_iter().flatten().flatten();
    let mut segments: Vec<Segment> =
        entries.filter_map(|e| Segment::from_board_name(e.file_name().to_str()?)).collect();
    segments.sort();
    segments
}

/// This user's live sessions.
pub fn live() -> Vec<Session> {
    segments().iter().filter_map(|segment| Session::read(segment).ok()).filter(Session::is_live).collect()
}

/// The session that flags or the environment name.
#[derive(Clone)]
pub struct Named {
    pub name: SessionName,
    pub segment: Segment,
}

/// The environment's settings, with the flags that choose a session put over them.
pub fn variables(which: &Which) -> Variables {
    let mut variables = Variables::of_this_process();
    if let Some(name) = &which.session {
        variables.set_session(name.as_str());
    } else if let (None, Ok(job)) = (variables.get(settings::SESSION), std::env::var("SLURM_JOB_ID")) {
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
        && let Some(session) = live().into_iter().find(|session| *session.name() == named.name)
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
                Ok(_) | Err(control::Error::Gone) if is_last_try => return Err(absence(named).into()),
                Err(error @ control::Error::Damaged) if is_last_try => return Err(error.into()),
                Ok(_) | Err(control::Error::Gone | control::Error::Damaged) => {}
                Err(error) => return Err(error.into()),
            },
            None => match <[Session; 1]>::try_from(live()) {
                Ok([only]) => return Ok(only),
                Err(several) if !several.is_empty() => {
                    let message =
                        format!("there are several sessions ({}); choose one with -s NAME", names(&several));
                    return Err(Failure::Usage(message).into());
                }
                Err(_) if is_last_try => {
                    return Err(Failure::NoSession(format!("there is no live session; {BEGIN}")).into());
                }
                Err(_) => {}
            },
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

const BEGIN: &str = "begin one with `perftap run -- CMD` or `perftap attach PID`";

fn names(sessions: &[Session]) -> String {
    sessions.iter().map(|session| session.name().as_str()).collect::<Vec<_>>().join(", ")
}

/// Says why a session is not there, as exactly as its remains allow.
pub fn absence(Named { name, segment }: &Named) -> Failure {
    let report =
        |directory: &std::path::Path| format!("`perftap report {}` shows its windows", directory.display());
    let message = if let Some(process) = exited::survivor(segment) {
        let pid = process.pid;
        format!(
            "session {name} has ended with `perftap exit`; `perftap attach -s {name} {pid}` measures its job again"
        )
    } else if let Ok(remains) = Session::read(segment) {
        let windows = remains.wanted.last_window.map(|_| report(remains.wanted.session.output()) + ", and ");
        remains.losses().pop().unwrap_or_else(|| {
            format!(
                "the job of session {name} has ended; {}`perftap clean` removes its segments",
                windows.unwrap_or_default()
            )
        })
    } else if name.default_output().is_dir() {
        format!("there is no session {name}, or its job has ended; {}", report(&name.default_output()))
    } else {
        let others = live();
        let remedy =
            if others.is_empty() { BEGIN.into() } else { format!("the live ones are {}", names(&others)) };
        format!("there is no session {name}, or its job has ended; {remedy}")
    };
    Failure::NoSession(message)
}
