//! A session as a controller reads it, and the messages that explain what has become of one.

use std::path::Path;

use super::error::{Error, Result};
use super::protocol::board::Board;
use super::protocol::slot::{Member, Presence, Slot};
use super::protocol::state::WantedState;
use super::shm::medium::Shm;
use super::shm::{exited, files};
use crate::name::{Segment, SessionName};
use crate::{process, rank};

/// The remedy in a message that says that there is no session.
pub const HOW_TO_BEGIN: &str = "begin one with `perftap run -- CMD` or `perftap attach PID`";

/// Returns the name by which messages call an agent: its rank, host and process.
pub fn describe_agent(slot: &Slot) -> String {
    rank::describe_process(slot.rank.map(|rank| rank.number), &process::host(), slot.shown_process().pid)
}

/// A session's board, and what it held when it was last read.
pub struct Session {
    pub segment: Segment,
    pub board: Board<Shm>,
    pub wanted: WantedState,
    pub members: Vec<Member>,
}

impl Session {
    pub fn read(segment: &Segment) -> Result<Self> {
        let board = Board::new(Shm::open(segment)?);
        Ok(Self { segment: segment.clone(), wanted: board.wanted()?, members: board.members()?, board })
    }

    /// Returns this user's sessions that have a live agent.
    pub fn all_live() -> Vec<Self> {
        let segments = files::list_segments();
        segments.iter().filter_map(|segment| Self::read(segment).ok()).filter(Self::is_live).collect()
    }

    pub fn name(&self) -> &SessionName {
        &self.wanted.session.name
    }

    /// Returns the recording's directory.
    pub fn output(&self) -> &Path {
        self.wanted.session.output()
    }

    pub fn is_live(&self) -> bool {
        self.members.iter().any(Member::is_live)
    }

    /// Returns a message for each process that is still running without its agent.
    pub fn describe_lost_agents(&self) -> Vec<String> {
        let lost = self.members.iter().filter(|member| member.presence == Presence::Lost);
        lost.map(|member| self.describe_lost_agent(member)).collect()
    }

    /// Returns a message for each rank that was killed and has not been started again. A dead slot
    /// means a kill, because a process that ends in any other way frees its slot.
    pub fn describe_killed_ranks(&self) -> Vec<String> {
        let rank_of = |member: &Member| member.slot.rank.map(|rank| rank.number);
        let is_running =
            |rank| self.members.iter().any(|member| member.is_live() && rank_of(member) == Some(rank));
        let mut messages = Vec::new();
        for member in &self.members {
            if member.presence == Presence::Dead && rank_of(member).is_some_and(|rank| !is_running(rank)) {
                messages.push(format!("{} was killed", describe_agent(&member.slot)));
            }
        }
        messages
    }

    pub(super) fn describe_lost_agent(&self, member: &Member) -> String {
        let (pid, who, session) =
            (member.slot.shown_process().pid, describe_agent(&member.slot), self.name());
        let cause = match &member.slot.panic {
            Some(panic) => &format!("{panic}; please report that"),
            None if member.slot.outside => "its agent's process was killed",
            None => "it has changed user or namespace, or become a program that loads no preloaded library",
        };
        format!("{who} runs on without an agent: {cause}; `perftap attach -s {session} {pid}` gives it one")
    }

    /// Returns the sessions' names, separated by commas.
    pub fn join_names(sessions: &[Self]) -> String {
        sessions.iter().map(|session| session.name().as_str()).collect::<Vec<_>>().join(", ")
    }

    /// Returns an [`Error::Absent`] that says why a session is not there, as far as its files still tell.
    pub fn explain_absence(name: &SessionName, segment: &Segment) -> Error {
        let suggest_report =
            |directory: &Path| format!("`perftap report {}` shows its windows", directory.display());
        let message = if let Some(process) = exited::find_survivor(segment) {
            let pid = process.pid;
            format!(
                "session {name} has ended with `perftap exit`; `perftap attach -s {name} {pid}` measures its job again"
            )
        } else if let Ok(dead) = Self::read(segment) {
            let report = match dead.wanted.last_window {
                Some(_) => suggest_report(dead.output()) + ", and ",
                None => String::new(),
            };
            dead.describe_lost_agents().pop().unwrap_or_else(|| {
                format!("the job of session {name} has ended; {report}`perftap clean` removes its segments")
            })
        } else {
            let remedy = if name.default_output().is_dir() {
                suggest_report(&name.default_output())
            } else {
                match &Self::all_live()[..] {
                    [] => HOW_TO_BEGIN.into(),
                    others => format!("the live ones are {}", Self::join_names(others)),
                }
            };
            format!("there is no session {name}, or its job has ended; {remedy}")
        };
        Error::Absent(message)
    }
}
