//! What a board holds.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::name::SessionName;
use crate::process::ProcessId;
use crate::recording::WindowNumber;
use crate::settings::Settings;
use crate::spec::Spec;

pub const MAX_LABEL_BYTES: usize = 200;

/// What the first process of a session decides for all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub name: SessionName,
    /// Bytes, because a path need not be text.
    output: Vec<u8>,
    pub defaults: Spec,
    /// The segment that the agents send commands on to; only for controllers to know that they do.
    pub forward: Option<String>,
}

impl Session {
    pub fn output(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.output))
    }
}

/// The state that every agent of a session converges to, however many commands it has missed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wanted {
    pub sequence: u32,
    pub session: Session,
    /// The window that should be open.
    pub order: Option<Order>,
    pub last_window: Option<WindowNumber>,
    /// How many windows have taken one of several sets of counters.
    pub(super) turn: u32,
    /// The latest order that was called off, whose files agents remove, and the reason.
    pub abandoned: Option<(u64, String)>,
    pub exit: bool,
    /// What went wrong with no controller there to be told.
    pub notice: Option<String>,
    /// The value of the command word that this state goes with.
    pub(super) word: u32,
    /// Whether we are to store that value, as opposed to having found it there.
    pub(super) store_word: bool,
}

impl Wanted {
    /// The state of a session that has just begun.
    pub fn new(settings: &Settings) -> Self {
        Self {
            sequence: 0,
            session: Session {
                name: settings.session.clone(),
                output: settings.output.as_os_str().as_bytes().into(),
                defaults: settings.defaults.clone(),
                forward: settings.forward.as_ref().map(ToString::to_string),
            },
            order: None,
            last_window: None,
            turn: 0,
            abandoned: None,
            exit: false,
            notice: Some([&settings.faults[..], &settings.notices].concat().join("; "))
                .filter(|all| !all.is_empty())
                .map(shortened),
            word: 0,
            store_word: false,
        }
    }

    pub fn is_open(&self, order_id: u64) -> bool {
        self.order.as_ref().is_some_and(|order| order.id == order_id)
    }

    /// Why the order was called off, if it was.
    pub fn abandonment(&self, order_id: u64) -> Option<&str> {
        self.abandoned.as_ref().filter(|(id, _)| *id == order_id).map(|(_, why)| why.as_str())
    }
}

/// A window that agents are to measure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// When it was given, on the monotonic clock.
    pub id: u64,
    pub window: WindowNumber,
    pub label: Option<String>,
    pub spec: Spec,
    /// After this long the agents close the window themselves.
    pub duration_ns: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    Idle,
    Measuring,
    /// Its process is ending, and waits a moment for a daemon that it forked to take over.
    Leaving,
}

/// One agent's entry. Only that agent writes it while it is claimed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    /// The root of the tree that the agent measures.
    pub process: ProcessId,
    /// Whether the agent runs in a process of its own.
    pub outside: bool,
    pub rank: Option<u32>,
    pub activity: Activity,
    /// When the process first got a slot, on the monotonic clock. For orders given before then it
    /// belongs to any agent above it, whose events it may have inherited.
    pub joined_ns: u64,
    /// The last [`Wanted::sequence`] that it has carried out.
    pub acknowledged: u32,
    /// Until when, on the monotonic clock, it counts as live without its claim, as across `exec`.
    pub expected_until_ns: u64,
    /// What went wrong in the last window that it took part in.
    pub failure: Option<(WindowNumber, String)>,
    /// Why its last command could not be sent on to AMD's agent.
    pub unforwarded: Option<String>,
}

impl Slot {
    pub fn new(process: ProcessId, outside: bool) -> Self {
        Self {
            process,
            outside,
            rank: None,
            activity: Activity::Idle,
            joined_ns: 0,
            acknowledged: 0,
            expected_until_ns: 0,
            failure: None,
            unforwarded: None,
        }
    }

    pub fn fail(&mut self, window: WindowNumber, why: String) {
        self.failure = Some((window, shortened(why)));
    }

    pub fn note_forwarding(&mut self, outcome: Result<(), String>) {
        self.unforwarded = outcome.err().map(shortened);
    }

    pub fn has_carried_out(&self, sequence: u32) -> bool {
        self.acknowledged.wrapping_sub(sequence).cast_signed() >= 0
    }
}

/// Cuts a message so that it fits its place on the board.
pub(super) fn shortened(mut message: String) -> String {
    while message.len() > 460 {
        message.pop();
    }
    message
}
