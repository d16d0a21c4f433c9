//! The wanted state, which says what the agents of a session should be doing.
//!
//! The board holds this state instead of a queue of commands, so an agent that joins late or was
//! stopped catches up by reading it once. The order of all fields and variants here is part of the
//! protocol, because postcard writes no names.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::schedule::{Schedule, ScheduleKind, Snapshot};
use crate::control::limits::truncate_message;
use crate::name::SessionName;
use crate::recording::WindowNumber;
use crate::recording::frame::ClockOffset;
use crate::settings::Settings;
use crate::spec::Spec;

/// The settings that the first agent of a session chooses for all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SessionConfig {
    pub name: SessionName,
    /// The recording's directory. It is held as bytes, because a path need not be text.
    output: Vec<u8>,
    /// What a window measures unless its start says otherwise.
    pub defaults: Spec,
    /// The segment that the agents forward commands to. Only controllers read this, so as not to
    /// forward a command a second time.
    pub forward: Option<String>,
}

impl SessionConfig {
    /// Returns the recording's directory.
    pub fn output(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.output))
    }
}

/// The state that every agent of a session converges to, however many commands it has missed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WantedState {
    /// Every change adds one to this number, and agents answer with it.
    pub sequence: u32,
    pub session: SessionConfig,
    /// The window that should be armed or open.
    pub order: Option<WindowOrder>,
    /// The start that waits for a time or a trigger, or else the flight recorder.
    schedule: Option<Schedule>,
    /// The latest snapshot that was asked for.
    pub snapshot: Option<Snapshot>,
    /// The latest number that the session has reserved.
    pub last_window: Option<WindowNumber>,
    /// What `last_window` was before the order took its number.
    pub(super) previous_window: Option<WindowNumber>,
    /// The number of windows that have measured one of several sets of counters. It selects the next set.
    pub(super) counter_set_turn: u32,
    /// The latest order or schedule that was called off. Agents remove the files of such an order.
    pub(super) abandoned: Option<Abandoned>,
    /// Whether the agents are to leave.
    pub exit: bool,
    /// What went wrong while no controller was there to be told.
    pub notice: Option<String>,
    /// The value of the command word that goes with this state.
    pub(super) word: u32,
    /// Whether perftap has to store that value. It is false if a bare command has put it there.
    pub(super) must_store_word: bool,
    /// The id of the schedule's command on all nodes. It is 0 if an older release has written the state.
    schedule_command_id: u64,
    /// The flight recorder, while `schedule` holds a start. Older releases neither read nor keep this field.
    second_schedule: Option<CommandedSchedule>,
}

/// A schedule, and the id that its command has on all nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct CommandedSchedule {
    pub schedule: Schedule,
    pub command_id: u64,
}

/// An order or a schedule that was called off.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Abandoned {
    pub id: u64,
    pub why: String,
}

impl WantedState {
    /// Returns the state of a session that has just begun.
    pub fn new(settings: &Settings) -> Self {
        let notice = [&settings.errors[..], &settings.notices].concat().join("; ");
        Self {
            sequence: 0,
            session: SessionConfig {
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
            counter_set_turn: 0,
            abandoned: None,
            exit: false,
            notice: (!notice.is_empty()).then(|| truncate_message(notice)),
            word: 0,
            must_store_word: false,
            schedule_command_id: 0,
            second_schedule: None,
        }
    }

    pub(super) fn add_notice(&mut self, notice: &str) {
        let all = match self.notice.take() {
            Some(earlier) => format!("{earlier}; {notice}"),
            None => notice.into(),
        };
        self.notice = Some(truncate_message(all));
    }

    /// Returns whether `order_id` is the current order, armed or open.
    pub fn has_order(&self, order_id: u64) -> bool {
        self.order.as_ref().is_some_and(|order| order.id == order_id)
    }

    /// Returns the order if its window is open, or is to open at a known instant.
    pub fn begun_order(&self) -> Option<&WindowOrder> {
        self.order.as_ref().filter(|order| order.begins_ns().is_some())
    }

    /// Returns the order if it is only armed, and waits for the command to begin.
    pub fn armed_order(&self) -> Option<&WindowOrder> {
        self.order.as_ref().filter(|order| order.begins_ns().is_none())
    }

    /// Returns the last window that was more than armed.
    pub fn last_begun_window(&self) -> Option<WindowNumber> {
        let is_armed = self.armed_order().is_some_and(|order| Some(order.window) == self.last_window);
        if is_armed { self.previous_window } else { self.last_window }
    }

    /// Returns the session's schedule of that kind. It has at most one of each.
    pub fn schedule(&self, kind: ScheduleKind) -> Option<&Schedule> {
        match &self.schedule {
            Some(schedule) if schedule.kind() == kind => Some(schedule),
            _ => self
                .second_schedule
                .as_ref()
                .map(|second| &second.schedule)
                .filter(|second| second.kind() == kind),
        }
    }

    pub fn flight_recorder(&self) -> Option<&Schedule> {
        self.schedule(ScheduleKind::FlightRecorder)
    }

    /// Returns whether there is a schedule of either kind.
    pub fn has_schedule(&self) -> bool {
        self.schedule.is_some()
    }

    /// Returns the flight recorder that retains what the order measures. One that was started during the window
    /// does not, because it has missed the window's stack tables.
    pub fn recorder_of(&self, order: &WindowOrder) -> Option<&Schedule> {
        self.flight_recorder().filter(|recorder| recorder.id < order.id)
    }

    /// Returns the open window that keeps the schedule of that kind from firing.
    pub fn window_in_way_of(&self, kind: ScheduleKind) -> Option<&WindowOrder> {
        self.begun_order().filter(|order| kind == ScheduleKind::Windows || self.recorder_of(order).is_none())
    }

    /// Removes the schedule of that kind, if `id` is its id or is `None`.
    pub(super) fn take_schedule(&mut self, kind: ScheduleKind, id: Option<u64>) -> Option<CommandedSchedule> {
        self.schedule(kind).filter(|schedule| id.is_none_or(|id| id == schedule.id))?;
        let second = self.second_schedule.take();
        let Some(schedule) = self.schedule.take_if(|first| first.kind() == kind) else { return second };
        let command_id = self.schedule_command_id;
        if let Some(second) = second {
            self.put_schedule(second);
        }
        Some(CommandedSchedule { schedule, command_id })
    }

    /// Adds a schedule of a kind that the session does not have. A schedule that is alone has the bytes that
    /// every release reads.
    pub(super) fn put_schedule(&mut self, new: CommandedSchedule) {
        if self.has_schedule() && new.schedule.is_flight_recorder() {
            self.second_schedule = Some(new);
            return;
        }
        let command_id = std::mem::replace(&mut self.schedule_command_id, new.command_id);
        let recorder = self.schedule.replace(new.schedule);
        self.second_schedule = recorder.map(|schedule| CommandedSchedule { schedule, command_id });
    }

    /// Removes a window that has been withdrawn from the list of those that `--keep` counts.
    pub(super) fn forget_kept_window(&mut self, window: WindowNumber) {
        if let Some(schedule) = &mut self.schedule {
            schedule.kept.retain(|kept| *kept != window);
        }
    }

    /// Returns why the order or schedule `id` was called off, if it is the latest that was.
    pub fn why_abandoned(&self, id: u64) -> Option<&str> {
        let abandoned = self.abandoned.as_ref()?;
        (abandoned.id == id).then_some(&abandoned.why)
    }
}

/// An order tells the agents to measure one window.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowOrder {
    /// The time at which the order was given, on the monotonic clock. It also identifies the order.
    pub id: u64,
    pub window: WindowNumber,
    pub label: Option<String>,
    pub spec: Spec,
    /// After this long the agents close the window themselves.
    pub duration_ns: Option<u64>,
    pub begins: Begins,
    /// Whether the window goes on without an agent that cannot take part.
    pub is_partial: bool,
    /// How this node's clock differs from the controller's, in a job on several nodes.
    pub clock: Option<ClockOffset>,
    /// The trigger that has fired, and the process in which it did.
    pub cause: Option<String>,
}

impl WindowOrder {
    /// Returns when the window begins, or `None` while it is only armed.
    pub fn begins_ns(&self) -> Option<u64> {
        match self.begins {
            Begins::Armed { .. } => None,
            Begins::Now(time_ns) | Begins::At(time_ns) => Some(time_ns),
        }
    }
}

/// When an order's window begins. The times are on the monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Begins {
    /// The agents open their events and wait. If `until_ns` comes first, they call the order off.
    Armed { until_ns: Option<u64> },
    /// Each agent begins as soon as it can. The time is that of the command.
    Now(u64),
    /// All agents begin at this instant.
    At(u64),
}
