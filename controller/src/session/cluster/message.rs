//! What the controller and its helper on each node say to each other: a line of JSON each way.
//! All that a user has typed travels here, and none of it on a command line.

use std::time::Duration;

use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::ClockOffset;
use serde::{Deserialize, Serialize};

use crate::session::measure_options::What;
use crate::session::schedule_options::When;
use crate::session::status::View;
use crate::support::failure;

/// The messages may change from one version to the next, so both ends must be the same.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub struct Question {
    pub version: String,
    pub serial: u64,
    pub ask: Ask,
}

#[derive(Serialize, Deserialize)]
pub enum Ask {
    Time,
    List,
    Clean,
    /// Finds the session that the rest is about.
    Open(Target),
    Look,
    /// Arms a window or sets a schedule, which is undone unless `Go` or `Keep` follows.
    Prepare(Box<Preparation>),
    /// At this time on the controller's clock.
    Go(u64),
    Keep,
    Abort,
    /// With true, only what this helper has prepared.
    Stop(bool),
    Exit,
    Snapshot(Option<String>, WindowNumber),
    /// Stores the names of this node's share of some windows, since only it may have the binaries.
    Name(Vec<WindowNumber>),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Target {
    pub session: Option<String>,
    pub segment: Option<String>,
    /// For a job whose session is not named after it.
    pub job: Option<String>,
    pub timeout: Duration,
    pub grace: Duration,
    /// Tells this command's windows from others' in a directory that the nodes share.
    #[serde(default)]
    pub command_id: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Preparation {
    pub what: What,
    pub when: When,
    pub window: WindowNumber,
    pub is_partial: bool,
    pub is_arming: bool,
    /// Whether some node has armed a window of that number already.
    #[serde(default)]
    pub is_armed: bool,
    /// By the nodes' names. A helper that has a link to itself gets just its own.
    pub clocks: Vec<(String, ClockOffset)>,
}

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub node: String,
    pub serial: u64,
    pub notices: Vec<String>,
    pub outcome: Result<Reply, Refusal>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    pub unix_ns: u64,
    /// The session as it is afterwards, or for `List` all that there are.
    pub views: Vec<View>,
    /// The number that the session's next window would have.
    pub next_window: u32,
    pub removed: Vec<String>,
    /// What went wrong though the rest was done.
    pub trouble: Option<Refusal>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Refusal {
    /// The exit status that it would have had on the node.
    pub status: u8,
    pub why: String,
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self { status: failure::status(&error), why: format!("{error:#}") }
    }
}
