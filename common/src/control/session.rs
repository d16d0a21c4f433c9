//! A session as a controller sees it, and which sessions there are.

use std::path::Path;

use super::{Board, Error, Member, Presence, Result, Shm, Wanted, exited};
use crate::name::{SHM_DIRECTORY, Segment, SessionName};

pub const HOW_TO_BEGIN: &str = "begin one with `perftap run -- CMD` or `perftap attach PID`";

/// A session as it was when we looked.
pub struct Session {
    pub segment: Segment,
    pub board: Board<Shm>,
    pub wanted: Wanted,
    pub members: Vec<Member>,
}

impl Session {
    pub fn read(segment: &Segment) -> Result<Self> {
        let board = Board::new(Shm::open(segment)?);
        Ok(Self { segment: segment.clone(), wanted: board.wanted()?, members: board.members()?, board })
    }

    /// This user's.
    pub fn all_live() -> Vec<Self> {
        segments().iter().filter_map(|segment| Self::read(segment).ok()).filter(Self::is_live).collect()
    }

    pub fn name(&self) -> &SessionName {
        &self.wanted.session.name
    }

    pub fn output(&self) -> &Path {
        self.wanted.session.output()
    }

    pub fn is_live(&self) -> bool {
        self.members.iter().any(Member::is_live)
    }

    /// Says of each process that runs on without its agent what happened and what to do.
    pub fn losses(&self) -> Vec<String> {
        let lost = self.members.iter().filter(|member| member.presence == Presence::Lost);
        lost.map(|member| self.describe_loss(member)).collect()
    }

    /// A process that ends in any other way frees its slot. A rank that has been started anew is not missed.
    pub fn killed_ranks(&self) -> Vec<String> {
        let number = |member: &Member| member.slot.rank.map(|rank| rank.number);
        let is_replaced = |dead: &Member| {
            self.members.iter().any(|member| member.is_live() && number(member) == number(dead))
        };
        let dead = self
            .members
            .iter()
            .filter(|member| member.presence == Presence::Dead && member.slot.rank.is_some());
        dead.filter(|dead| !is_replaced(dead)).map(|dead| format!("{} was killed", dead.slot.who())).collect()
    }

    pub(super) fn describe_loss(&self, member: &Member) -> String {
        let (pid, who, session) = (member.slot.shown_process().pid, member.slot.who(), self.name());
        let cause = match &member.slot.panic {
            Some(panic) => &format!("{panic}; please report that"),
            None if member.slot.outside => "its agent's process was killed",
            None => "it has changed user or namespace, or become a program that loads no preloaded library",
        };
        format!("{who} runs on without an agent: {cause}; `perftap attach -s {session} {pid}` gives it one")
    }

    pub fn names(sessions: &[Self]) -> String {
        sessions.iter().map(|session| session.name().as_str()).collect::<Vec<_>>().join(", ")
    }

    /// Says why a session is not there, as exactly as its remains allow.
    pub fn absence(name: &SessionName, segment: &Segment) -> Error {
        let report = |directory: &Path| format!("`perftap report {}` shows its windows", directory.display());
        let message = if let Some(process) = exited::survivor(segment) {
            let pid = process.pid;
            format!(
                "session {name} has ended with `perftap exit`; `perftap attach -s {name} {pid}` measures its job again"
            )
        } else if let Ok(remains) = Self::read(segment) {
            let windows = remains.wanted.last_window.map(|_| report(remains.output()) + ", and ");
            remains.losses().pop().unwrap_or_else(|| {
                format!(
                    "the job of session {name} has ended; {}`perftap clean` removes its segments",
                    windows.unwrap_or_default()
                )
            })
        } else if name.default_output().is_dir() {
            format!("there is no session {name}, or its job has ended; {}", report(&name.default_output()))
        } else {
            let others = Self::all_live();
            let remedy = if others.is_empty() {
                HOW_TO_BEGIN.into()
            } else {
                format!("the live ones are {}", Self::names(&others))
            };
            format!("there is no session {name}, or its job has ended; {remedy}")
        };
        Error::Absent(message)
    }
}

/// The segments that have a board, whoever's and in whatever state.
pub fn segments() -> Vec<Segment> {
    let entries = std::fs::read_dir(SHM_DIRECTORY).into_iter().flatten().flatten();
    let mut segments: Vec<Segment> =
        entries.filter_map(|e| Segment::from_board_name(e.file_name().to_str()?)).collect();
    segments.sort_unstable();
    segments
}
