//! The messages between the controller and its helpers, each of which is one line of JSON.
//!
//! Everything that the user has typed travels in these messages and never on a command line, where a
//! remote shell would interpret it. Builds of one version must understand each other, so the serialized
//! names stay as they are when the Rust names change.

use std::ffi::OsString;
use std::time::Duration;

use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::ClockOffset;
use serde::{Deserialize, Serialize};

use crate::analysis::Dump;
use crate::output::status::SessionStatus;
use crate::session::options::{MeasureOptions, ScheduleOptions};
use crate::support::failure::ExitStatus;

/// The messages may change between versions, so both ends must have the same one.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A message from the controller to every helper on a link.
#[derive(Serialize, Deserialize)]
pub struct NodeRequest {
    pub version: String,
    /// The number of the request. A response repeats it, so that a late one can be ignored.
    pub serial: u64,
    #[serde(rename = "ask")]
    pub command: NodeCommand,
    /// Whether the controller can join the [fragments](super::fragments) of a long response.
    #[serde(default)]
    pub accepts_fragments: bool,
}

/// What a helper is to do.
#[derive(Clone, Serialize, Deserialize)]
pub enum NodeCommand {
    /// Reads the node's clock. This also shows that the helper is running.
    #[serde(rename = "Time")]
    ReadClock,
    /// Lists the live sessions.
    List,
    /// Removes what dead jobs have left.
    Clean,
    /// Finds the session that the commands below apply to.
    Open(SessionQuery),
    /// Starts outside agents for a Slurm job. The helper then stays until they have ended.
    Attach(Box<Attachment>),
    /// Reads the status of the session again.
    #[serde(rename = "Look")]
    Refresh,
    /// Arms a window or sets a schedule. This is the first phase of a start, and is undone unless
    /// `BeginAt` or `Commit` follows.
    Prepare(Box<Preparation>),
    /// Begins the prepared window at this time, in nanoseconds since 1970 on the controller's clock.
    #[serde(rename = "Go")]
    BeginAt(u64),
    /// Leaves the prepared schedule or armed window in place.
    #[serde(rename = "Keep")]
    Commit,
    /// Undoes what was prepared.
    Abort,
    /// Stops the session. With `true`, it closes only the window that this helper has prepared.
    Stop(bool),
    Exit,
    /// Saves the flight recorders with this label, as the window of this number.
    Snapshot(Option<String>, WindowNumber),
    /// Stores the symbols for the node's files of these windows, since only it may have the binaries.
    #[serde(rename = "Name")]
    StoreSymbols(Vec<WindowNumber>),
    /// Dumps the processes of the query's Slurm job if it has one, and otherwise those of its session.
    Dump(SessionQuery),
}

/// How a helper finds the session on its node.
#[derive(Clone, Serialize, Deserialize)]
pub struct SessionQuery {
    pub session: Option<String>,
    pub segment: Option<String>,
    /// The id of the Slurm job, which finds a session that is not named after its job.
    pub job: Option<String>,
    /// How long to wait for the agents.
    pub timeout: Duration,
    /// How long to wait for the session to appear.
    #[serde(rename = "grace")]
    pub find_timeout: Duration,
    /// Distinguishes this verb's windows from those of other runs, in a directory that the nodes share.
    #[serde(default)]
    pub command_id: u64,
}

/// The job that a helper is to attach to, and the settings of the new session.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attachment {
    /// The plain number of the Slurm job.
    pub job: String,
    /// Whether to attach to the job's ranks. A job that has none gets an agent for its batch script.
    pub is_for_ranks: bool,
    pub session: String,
    pub segment: Option<String>,
    pub forward_to: Option<String>,
    /// The absolute path of the recording.
    pub output: OsString,
    pub poll: Option<Duration>,
    pub flush: Option<Duration>,
    pub measure: MeasureOptions,
}

/// The first phase of a start.
#[derive(Clone, Serialize, Deserialize)]
pub struct Preparation {
    #[serde(rename = "what")]
    pub measure: MeasureOptions,
    #[serde(rename = "when")]
    pub schedule: ScheduleOptions,
    /// The number that the window has on every node.
    pub window: WindowNumber,
    pub is_partial: bool,
    /// Whether the window stays armed, as for `perftap arm`.
    pub is_arming: bool,
    /// Whether some node has armed a window of that number already.
    #[serde(default)]
    pub is_armed: bool,
    /// The clock offset of each node by its name. A helper that has a link to itself gets only its own.
    pub clocks: Vec<(String, ClockOffset)>,
}

/// A message from one helper to the controller.
#[derive(Serialize, Deserialize)]
pub struct NodeResponse {
    pub node: String,
    pub serial: u64,
    pub notices: Vec<String>,
    pub outcome: Result<NodeReply, NodeError>,
}

/// The result of a command that a helper has carried out. Each command fills in only some fields.
#[derive(Default, Serialize, Deserialize)]
pub struct NodeReply {
    /// The reading of the node's clock.
    pub unix_ns: u64,
    /// The status of the session after the command or, for `List`, of every session.
    #[serde(rename = "views")]
    pub statuses: Vec<SessionStatus>,
    /// The number that the session's next window would have.
    pub next_window: u32,
    /// The window that `Snapshot` has saved. A schedule may have opened a later one since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saved_window: Option<WindowNumber>,
    /// The segments that `Clean` has removed.
    pub removed: Vec<String>,
    /// What has gone wrong with some of the node's agents, while the others carried the command out.
    #[serde(rename = "trouble")]
    pub fault: Option<NodeError>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dump: Option<Dump>,
}

/// An error on one node.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeError {
    /// The status that the verb would have exited with on that node.
    pub status: ExitStatus,
    #[serde(rename = "why")]
    pub message: String,
}

impl From<anyhow::Error> for NodeError {
    fn from(error: anyhow::Error) -> Self {
        Self { status: ExitStatus::of(&error), message: format!("{error:#}") }
    }
}
