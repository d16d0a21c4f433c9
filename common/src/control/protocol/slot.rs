//! An agent's entry on the board, and what others can tell from it about that agent.

use serde::{Deserialize, Serialize};

use crate::control::limits::{REVISION, truncate_message};
use crate::process::ProcessId;
use crate::rank::Rank;
use crate::recording::WindowNumber;

/// A slot is the cell of the board that belongs to one agent. It says which process the agent measures,
/// and it carries the agent's answers: to *answer* a command is to write the slot with that command's
/// sequence number in [`Slot::acknowledged`].
///
/// An agent *claims* its slot with a file lock, which the kernel releases if the agent dies. While a
/// slot is claimed, only its agent writes it.
///
/// The order of the fields is part of the protocol.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    /// The root of the tree of processes that the agent measures.
    pub process: ProcessId,
    /// Whether the agent runs in a process of its own.
    pub outside: bool,
    pub rank: Option<Rank>,
    pub activity: Activity,
    /// Whether the agent of an ancestor measures this process in the open window.
    pub is_covered: bool,
    /// When the process first got a slot, on the monotonic clock. For an order that was given earlier,
    /// the process belongs to the agent of an ancestor, whose events it may have inherited.
    pub joined_ns: u64,
    /// The sequence number of the last wanted state that the agent has carried out.
    pub acknowledged: u32,
    /// Until this time on the monotonic clock, the slot is live without its claim, as during `exec`.
    pub expected_until_ns: u64,
    /// What went wrong in the last window that the agent took part in.
    pub failure: Option<(WindowNumber, String)>,
    /// Why the last command could not be forwarded to AMD's agent.
    pub forward_error: Option<String>,
    // Older agents write none of the fields from here on, so each must be an `Option`.
    /// A process of the tree that is still running after `process` has ended.
    pub survivor: Option<ProcessId>,
    /// The message of the panic that has ended the agent.
    pub panic: Option<String>,
    /// The threads that the agent's armed or running measurement should sample and cannot.
    pub unsampled: Option<UnsampledThreads>,
    /// The agent's revision of the protocol, or `None` for an agent of the first release.
    pub revision: Option<u8>,
    /// The latest snapshot, if the agent could not save it. `failure` may be about a window that was open then.
    pub failed_snapshot: Option<WindowNumber>,
}

/// How many of an agent's threads go without samples. The order of the fields is part of the protocol.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnsampledThreads {
    pub threads: u32,
    /// The number of all threads that the agent measures.
    pub of: u32,
    /// The cause and the remedy.
    pub why: String,
}

impl Slot {
    pub fn new(process: ProcessId, outside: bool) -> Self {
        Self {
            process,
            outside,
            rank: None,
            activity: Activity::Idle,
            is_covered: false,
            joined_ns: 0,
            acknowledged: 0,
            expected_until_ns: 0,
            failure: None,
            forward_error: None,
            survivor: None,
            panic: None,
            unsampled: None,
            revision: Some(REVISION),
            failed_snapshot: None,
        }
    }

    pub fn set_failure(&mut self, window: WindowNumber, why: String) {
        self.failure = Some((window, truncate_message(why)));
        self.keep_two_messages();
    }

    /// Records how the saving of a snapshot went. With `has_windows`, the failure of an earlier window stays,
    /// because `stop` or `--keep` may not have seen it yet.
    pub fn set_snapshot_outcome(&mut self, snapshot: WindowNumber, error: Option<String>, has_windows: bool) {
        let earlier_snapshot = self.failed_snapshot.take();
        // The number of a window that was refused may have gone to this snapshot.
        self.failure
            .take_if(|(failed, _)| !has_windows || *failed == snapshot || Some(*failed) == earlier_snapshot);
        if let Some(why) = error {
            self.failed_snapshot = Some(snapshot);
            if self.failure.is_none() {
                self.set_failure(snapshot, why);
            }
        }
    }

    /// Returns why the agent has failed in `window`, if that is the last window or snapshot it took part in.
    pub fn failure_in(&self, window: WindowNumber) -> Option<&str> {
        match &self.failure {
            Some((failed, why)) if *failed == window => Some(why),
            _ => (self.failed_snapshot == Some(window))
                .then_some("an agent could not write it; check the disk"),
        }
    }

    pub fn set_forward_error(&mut self, why: Option<String>) {
        self.forward_error = why.map(truncate_message);
        self.keep_two_messages();
    }

    /// Records a panic. A slot has room for only two messages, so this one replaces the forwarding error.
    pub fn set_panic(&mut self, panic: String) {
        self.panic = Some(truncate_message(panic));
        self.forward_error = None;
        self.unsampled = None;
    }

    pub fn set_unsampled(&mut self, unsampled: Option<UnsampledThreads>) {
        self.unsampled = unsampled.map(|all| UnsampledThreads { why: truncate_message(all.why), ..all });
        self.keep_two_messages();
    }

    /// A slot has room for only two messages. The window file names the unsampled threads too.
    fn keep_two_messages(&mut self) {
        if self.failure.is_some() && self.forward_error.is_some() {
            self.unsampled = None;
        }
    }

    /// Returns the process by which a user knows this agent.
    pub fn shown_process(&self) -> ProcessId {
        self.survivor.unwrap_or(self.process)
    }

    /// Returns whether the agent has answered the state `sequence` or a later one. The numbers wrap.
    pub fn has_carried_out(&self, sequence: u32) -> bool {
        self.acknowledged.wrapping_sub(sequence).cast_signed() >= 0
    }
}

/// What an agent says that it is doing. The order of the variants is part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    Idle,
    /// The agent has opened a window's events, and waits for the command to begin.
    Armed,
    /// The agent waits for a time or a trigger.
    Waiting,
    Measuring,
    /// The agent's process is ending, and waits for a daemon to take over. Only older agents say this.
    Leaving,
}

/// Whether a slot has an agent behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// An agent holds the slot's claim.
    Here,
    /// The process is between two agents, as during `exec`.
    Expected,
    /// The process is still running, but has no agent.
    Lost,
    /// The process has ended without freeing the slot.
    Dead,
}

/// A slot in use, as another process has read it.
#[derive(Clone, Debug)]
pub struct Member {
    pub index: usize,
    pub slot: Slot,
    pub presence: Presence,
}

impl Member {
    /// Returns whether this member keeps the session alive.
    pub fn is_live(&self) -> bool {
        matches!(self.presence, Presence::Here | Presence::Expected)
    }

    /// Returns whether this member can be expected to carry out commands.
    pub fn is_serving(&self) -> bool {
        self.is_live() && self.slot.activity != Activity::Leaving
    }
}
