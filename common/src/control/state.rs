//! What a board holds.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Schedule, Snapshot};
use crate::name::SessionName;
use crate::process::ProcessId;
use crate::rank::Rank;
use crate::recording::WindowNumber;
use crate::recording::frame::ClockOffset;
use crate::settings::Settings;
use crate::spec::Spec;

const MAX_LABEL_BYTES: usize = 200;

pub fn parse_label(text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Err("a label cannot be empty; give one, or leave it out".into()),
        label if label.len() > MAX_LABEL_BYTES => {
            Err(format!("a label has at most {MAX_LABEL_BYTES} bytes; shorten it"))
        }
        label => Ok(label.into()),
    }
}

/// What the first process of a session decides for all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Charter {
    pub name: SessionName,
    /// Bytes, because a path need not be text.
    output: Vec<u8>,
    pub defaults: Spec,
    /// The segment that the agents send commands on to; only for controllers to know that they do.
    pub forward: Option<String>,
}

impl Charter {
    pub fn output(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.output))
    }
}

/// The state that every agent of a session converges to, however many commands it has missed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wanted {
    pub sequence: u32,
    pub session: Charter,
    /// The window that should be open.
    pub order: Option<Order>,
    /// What is pending.
    pub schedule: Option<Schedule>,
    /// The latest that was asked for.
    pub snapshot: Option<Snapshot>,
    pub last_window: Option<WindowNumber>,
    /// What `last_window` was before the order took its number.
    pub(super) previous_window: Option<WindowNumber>,
    /// How many windows have taken one of several sets of counters.
    pub(super) turn: u32,
    /// The latest order or schedule that was called off, whose files agents remove, and the reason.
    pub abandoned: Option<(u64, String)>,
    pub exit: bool,
    /// What went wrong with no controller there to be told.
    pub notice: Option<String>,
    /// The value of the command word that this state goes with.
    pub(super) word: u32,
    /// Whether we are to store that value, as opposed to having found it there.
    pub(super) store_word: bool,
    /// What the schedule's command is known by on all nodes. It is 0 where an older version has written the state.
    pub(super) schedule_command_id: u64,
}

impl Wanted {
    /// The state of a session that has just begun.
    pub fn new(settings: &Settings) -> Self {
        Self {
            sequence: 0,
            session: Charter {
                name: settings.session.clone(),
                output: settings.output.as_os_str().as_bytes().into(),
                defaults: settings.defaults.clone(),
                forward: settings.forward.as_ref().map(ToString::to_string),
            },
            order: None,
            schedule: None,
            snapshot: None,
            last_window: None,
            previous_window: None,
            turn: 0,
            abandoned: None,
            exit: false,
            notice: Some([&settings.faults[..], &settings.notices].concat().join("; "))
                .filter(|all| !all.is_empty())
                .map(shortened),
            word: 0,
            store_word: false,
            schedule_command_id: 0,
        }
    }

    pub(super) fn add_notice(&mut self, notice: &str) {
        let all = self.notice.take().map_or_else(|| notice.into(), |earlier| format!("{earlier}; {notice}"));
        self.notice = Some(shortened(all));
    }

    pub fn is_open(&self, order_id: u64) -> bool {
        self.order.as_ref().is_some_and(|order| order.id == order_id)
    }

    /// The window that is open, or about to be; not one that is only armed.
    pub fn begun(&self) -> Option<&Order> {
        self.order.as_ref().filter(|order| order.begins_ns().is_some())
    }

    /// The order that is held, and waits to be told to begin.
    pub fn armed(&self) -> Option<&Order> {
        self.order.as_ref().filter(|order| order.begins_ns().is_none())
    }

    /// The last one that was not only armed.
    pub fn last_begun(&self) -> Option<WindowNumber> {
        if self.armed().is_some() { self.previous_window } else { self.last_window }
    }

    pub fn is_recording(&self) -> bool {
        self.schedule.as_ref().is_some_and(|schedule| schedule.timing.last_ns.is_some())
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
    pub begins: Begins,
    /// Whether it goes on without an agent that cannot take part.
    pub is_partial: bool,
    pub clock: Option<ClockOffset>,
    /// What has fired, and where.
    pub cause: Option<String>,
}

/// Times are on the monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Begins {
    /// The agents open everything and wait. With a time, they call it off then.
    Held { until_ns: Option<u64> },
    /// As soon as each can, which it was told at this time.
    Now(u64),
    /// All at one instant.
    At(u64),
}

impl Order {
    /// `None` while it is held.
    pub fn begins_ns(&self) -> Option<u64> {
        match self.begins {
            Begins::Held { .. } => None,
            Begins::Now(time_ns) | Begins::At(time_ns) => Some(time_ns),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    Idle,
    Armed,
    /// For a time or a trigger.
    Waiting,
    Measuring,
    /// Its process is ending, and waits a moment for a daemon to take over. Only older agents say this.
    Leaving,
}

/// One agent's entry. Only that agent writes it while it is claimed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    /// The root of the tree that the agent measures.
    pub process: ProcessId,
    /// Whether the agent runs in a process of its own.
    pub outside: bool,
    pub rank: Option<Rank>,
    pub activity: Activity,
    /// Whether an agent above it measures its process in the open window.
    pub is_sitting_out: bool,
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
    // Older agents write none of the fields from here on, so each must be an `Option`.
    /// A process of the tree that runs on, once `process` has ended.
    pub survivor: Option<ProcessId>,
    /// The panic that has ended the agent.
    pub panic: Option<String>,
}

impl Slot {
    pub fn new(process: ProcessId, outside: bool) -> Self {
        Self {
            process,
            outside,
            rank: None,
            activity: Activity::Idle,
            is_sitting_out: false,
            joined_ns: 0,
            acknowledged: 0,
            expected_until_ns: 0,
            failure: None,
            unforwarded: None,
            survivor: None,
            panic: None,
        }
    }

    pub fn fail(&mut self, window: WindowNumber, why: String) {
        self.failure = Some((window, shortened(why)));
    }

    pub fn note_forwarding(&mut self, outcome: Result<(), String>) {
        self.unforwarded = outcome.err().map(shortened);
    }

    /// A slot has room for only two messages.
    pub fn note_panic(&mut self, panic: String) {
        (self.panic, self.unforwarded) = (Some(shortened(panic)), None);
    }

    /// Returns the process by which a user knows this agent.
    pub fn shown_process(&self) -> ProcessId {
        self.survivor.unwrap_or(self.process)
    }

    pub fn who(&self) -> String {
        crate::rank::who(self.rank.map(|rank| rank.number), &crate::process::host(), self.shown_process().pid)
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
