//! What a live session is doing, as plain data.
//!
//! `status --json` and `ls --json` print these types, and nodes send them to the controller, so the names
//! of their fields are only ever added to.

use std::collections::BTreeSet;

use perftap_common::control::ScheduleKind;
use perftap_common::recording::WindowNumber;
use serde::{Deserialize, Serialize};

use super::records::{self, Pending};
use crate::analysis::{JobSize, ThreadShare, Unsampled, UnsampledProcess};
use crate::support::units::{plural, time};

/// The state of a session, on one node or on several.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SessionStatus {
    pub schema: u32,
    pub session: String,
    pub segment: String,
    /// The directory that the session records in.
    pub output: String,
    pub window: Option<OpenWindow>,
    pub armed: bool,
    /// The schedule that opens windows, or else the flight recorder.
    pub pending: Option<Pending>,
    #[serde(default)]
    pub flight_recorder: Option<Pending>,
    /// The latest window that has begun, which may still be open.
    pub last_window: Option<WindowNumber>,
    /// The number of ranks that the job has, if its launcher says.
    pub ranks_expected: Option<u32>,
    /// The agents, in the order of their ranks.
    pub agents: Vec<AgentStatus>,
    pub warnings: Vec<String>,
}

/// The window that a session is measuring.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenWindow {
    pub index: WindowNumber,
    pub label: Option<String>,
    pub elapsed_ns: u64,
    /// The length after which the agents close the window themselves.
    pub duration_ns: Option<u64>,
}

/// One agent of a session.
#[derive(Clone, Serialize, Deserialize)]
pub struct AgentStatus {
    pub host: String,
    /// The process that the agent measures.
    pub pid: u32,
    pub rank: Option<u32>,
    pub state: String,
    /// The name of the process, or `None` if it has ended.
    pub command: Option<String>,
    /// Whether the agent runs in a process of its own.
    pub outside: bool,
    /// The directory of the cgroup that the agent measures. `pid` is then the agent's own.
    #[serde(default)]
    pub cgroup: Option<String>,
    /// The threads that its armed or running measurement cannot sample.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsampled: Option<UnsampledStatus>,
}

/// How many of an agent's threads are not sampled.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnsampledStatus {
    pub threads: u32,
    pub of_threads: u32,
    pub why: String,
}

impl SessionStatus {
    /// Combines the statuses of one session on several nodes. Returns `None` if there are none.
    pub fn merge(statuses: Vec<Self>) -> Option<Self> {
        let mut statuses = statuses.into_iter();
        let mut merged = statuses.next()?;
        for status in statuses {
            let schedule = merged.schedule().or(status.schedule()).cloned();
            merged.agents.extend(status.agents);
            merged.warnings.extend(status.warnings);
            merged.window = merged.window.or(status.window);
            merged.armed |= status.armed;
            merged.flight_recorder = merged.flight_recorder.or(status.flight_recorder);
            merged.pending = schedule.or_else(|| merged.flight_recorder.clone());
            merged.last_window = merged.last_window.max(status.last_window);
            merged.ranks_expected = merged.ranks_expected.max(status.ranks_expected);
        }
        merged.agents.sort_by_key(|agent| agent.rank);
        Some(merged)
    }

    /// Returns the schedule that opens windows.
    pub fn schedule(&self) -> Option<&Pending> {
        self.pending.as_ref().filter(|pending| pending.last_ns.is_none())
    }

    pub fn pending_of(&self, kind: ScheduleKind) -> Option<&Pending> {
        match kind {
            ScheduleKind::Windows => self.schedule(),
            ScheduleKind::FlightRecorder => self.flight_recorder.as_ref(),
        }
    }

    /// Returns the schedule and the flight recorder, as far as the session has them.
    pub fn all_pending(&self) -> impl Iterator<Item = &Pending> {
        self.schedule().into_iter().chain(&self.flight_recorder)
    }

    /// Returns the number of ranks that have an agent.
    pub fn ranks(&self) -> usize {
        self.agents.iter().filter_map(|agent| agent.rank).collect::<BTreeSet<_>>().len()
    }

    /// Returns the number of hosts that have an agent.
    pub fn hosts(&self) -> usize {
        self.agents.iter().map(|agent| &agent.host).collect::<BTreeSet<_>>().len()
    }

    /// Returns the cgroup that the session measures, if it measures one.
    pub fn cgroup(&self) -> Option<&str> {
        self.agents.iter().find_map(|agent| agent.cgroup.as_deref())
    }

    /// Returns one warning for each reason why agents cannot sample, with the ranks that it applies to.
    pub fn describe_unsampled(&self) -> Vec<String> {
        let mut parts = Vec::new();
        for AgentStatus { host, pid, rank, unsampled, .. } in &self.agents {
            let Some(UnsampledStatus { threads, of_threads, why }) = unsampled else { continue };
            parts.push(Unsampled {
                processes: vec![UnsampledProcess { host: host.clone(), pid: *pid, rank: *rank }],
                threads: ThreadShare::of_some(*threads, *of_threads),
                why: why.clone(),
            });
        }
        let job = JobSize { ranks: self.ranks(), processes: self.agents.len() };
        Unsampled::join(parts).iter().map(|unsampled| unsampled.describe(job)).collect()
    }

    /// Adds the warnings that are about all nodes together, so it comes after [`Self::merge`].
    pub fn with_unsampled_warnings(mut self) -> Self {
        self.warnings.extend(self.describe_unsampled());
        self
    }

    /// Describes the size of the session, as in `8 ranks on 2 nodes`.
    pub fn describe_size(&self) -> String {
        let members = match (self.ranks(), self.ranks_expected) {
            (0, _) => plural(self.agents.len(), "agent", "agents"),
            (ranks, Some(expected)) if ranks < expected as usize => format!("{ranks} of {expected} ranks"),
            (ranks, _) => plural(ranks, "rank", "ranks"),
        };
        format!("{members} on {}", plural(self.hosts(), "node", "nodes"))
    }

    /// Describes the state of the session, as in `idle after window 3`.
    pub fn describe_state(&self) -> String {
        let Some(window) = &self.window else {
            let state = if self.armed {
                "armed"
            } else if self.pending.is_some() {
                "waiting"
            } else {
                "idle"
            };
            return self.last_window.map_or(state.into(), |last| format!("{state} after window {last}"));
        };
        let label = window.label.as_ref().map(|label| format!(" \"{label}\"")).unwrap_or_default();
        let limit = window.duration_ns.map(|limit| format!(" of {}", time(limit))).unwrap_or_default();
        format!("measuring window {}{label}, {}{limit}", window.index, time(window.elapsed_ns))
    }
}

impl From<SessionStatus> for records::Status {
    fn from(status: SessionStatus) -> Self {
        let agent = |AgentStatus { host, pid, rank, state, .. }| records::Agent { host, pid, rank, state };
        Self {
            session: status.session,
            last_window: status.last_window.map(|window| window.0),
            agents: status.agents.into_iter().map(agent).collect(),
            warnings: status.warnings,
            pending: status.pending,
            flight_recorder: status.flight_recorder,
        }
    }
}
