//! What each command does to the wanted state.
//!
//! A transition gets the state and the time, and changes the state. Its only other effect is to take
//! and free window numbers in a [`WindowStore`]. The caller holds the board's lock.
//!
//! | the order is | `start` | `stop` |
//! |---|---|---|
//! | absent | orders a window | does nothing |
//! | armed | lets it begin, or replaces it if it measures something else | gives its number back |
//! | to begin at a later instant | does nothing | abandons it, and its number stays used |
//! | open | does nothing | closes it |

use super::coexistence;
use super::medium::{EXIT, START, STOP, WindowStore};
use super::retention::Retention;
use super::schedule::{Schedule, ScheduleKind, Snapshot, Timing};
use super::state::{Abandoned, Begins, CommandedSchedule, WantedState, WindowOrder};
use crate::control::error::{Error, Result};
use crate::control::limits::truncate_message;
use crate::recording::frame::ClockOffset;
use crate::recording::numbering::AgreedNumber;
use crate::recording::{WindowNumber, directory};
use crate::spec::{Spec, SpecChanges};

/// What a start asks for, beyond the session's defaults.
#[derive(Clone, Debug, Default)]
pub struct StartRequest {
    pub label: Option<String>,
    pub changes: SpecChanges,
    pub duration_ns: Option<u64>,
    /// With this, the start becomes a schedule instead of an order.
    pub timing: Option<Timing>,
    /// When the window begins, if not at once. [`Begins::Armed`] only arms it.
    pub begins: Option<Begins>,
    /// Whether the window goes on without an agent that cannot take part.
    pub is_partial: bool,
    /// The window number that the nodes of a job have agreed on.
    pub agreed: Option<AgreedNumber>,
    /// How this node's clock differs from the controller's.
    pub clock: Option<ClockOffset>,
}

impl StartRequest {
    /// Returns whether the window is about to begin, and will then close by itself.
    fn is_timed(&self) -> bool {
        self.duration_ns.is_some() && self.begins != Some(Begins::Armed { until_ns: None })
    }
}

/// What a transition has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
    Nothing,
    /// The state has changed, and the command word stays as it is.
    State,
    /// The state has changed, and the command word is to get this value.
    StateAndWord(u32),
}

/// One change of the wanted state, at one time.
pub(super) struct Transition<'a, S> {
    wanted: &'a mut WantedState,
    store: &'a S,
    now_ns: u64,
    /// The removal that is due after a window which this transition has added to a schedule.
    pub retention: Option<Retention>,
}

impl<'a, S: WindowStore> Transition<'a, S> {
    pub fn new(wanted: &'a mut WantedState, store: &'a S, now_ns: u64) -> Self {
        Self { wanted, store, now_ns, retention: None }
    }

    /// Orders a window, or sets a schedule if the request has a timing.
    pub fn start(&mut self, request: &StartRequest) -> Result<Change> {
        if self.wanted.exit {
            return Err(Error::Exiting);
        }
        // A start with no options of its own measures what was armed, not the defaults.
        let spec = match self.wanted.armed_order() {
            Some(order) if request.changes == SpecChanges::default() => order.spec.clone(),
            _ => self.wanted.session.defaults.with(&request.changes),
        };
        match &request.timing {
            None if self.wanted.begun_order().is_some() => return Ok(Change::Nothing),
            None => {
                coexistence::check_window(self.wanted, &spec, request.is_timed())?;
                self.order_window(request, spec, None)?;
            }
            Some(timing) if self.wanted.schedule(timing.kind()).is_some() => return Ok(Change::Nothing),
            Some(timing) => {
                coexistence::check_schedule(self.wanted, timing, &spec)?;
                self.set_schedule(request, timing, spec);
            }
        }
        Ok(self.change_with_word())
    }

    /// Returns whether the request asks for a flight recorder and for windows at once.
    pub fn would_share_session(&self, request: &StartRequest) -> bool {
        let has_recorder = self.wanted.flight_recorder().is_some();
        match &request.timing {
            None => has_recorder && request.is_timed(),
            Some(timing) if timing.kind() == ScheduleKind::Windows => has_recorder,
            Some(_) => !has_recorder && (self.wanted.has_schedule() || self.wanted.begun_order().is_some()),
        }
    }

    /// Lets an armed order begin.
    pub fn release(&mut self, order_id: u64, begins: Begins) -> Change {
        match &mut self.wanted.order {
            Some(order) if order.id == order_id && order.begins_ns().is_none() => {
                order.begins = begins;
                Change::StateAndWord(START)
            }
            _ => Change::Nothing,
        }
    }

    /// Closes the window and cancels the schedules. With `only`, it affects just that order or schedule.
    pub fn stop(&mut self, only: Option<u64>) -> Change {
        let is_meant = |id: u64| only.is_none_or(|only| only == id);
        let had_schedule = self.cancel_schedules(only);
        match self.wanted.order {
            Some(WindowOrder { id, begins, .. }) if is_meant(id) => match begins {
                Begins::Armed { .. } => self.disarm(),
                // Agents stop reading the board just before the instant, so some may still open the
                // window. They must then remove their files.
                Begins::At(at_ns) if self.now_ns < at_ns => {
                    self.abandon(id, "it was stopped before it could begin", false);
                }
                Begins::At(_) | Begins::Now(_) => self.wanted.order = None,
            },
            _ if had_schedule => {}
            _ => return Change::Nothing,
        }
        self.change_with_word()
    }

    /// Stops everything, and tells the agents to leave.
    pub fn exit(&mut self) -> Change {
        self.stop(None);
        let had_exited = std::mem::replace(&mut self.wanted.exit, true);
        if had_exited { Change::Nothing } else { Change::StateAndWord(EXIT) }
    }

    /// Calls off the order or schedule `id`. `is_unwritten` says that no agent will write for the order.
    pub fn abandon(&mut self, id: u64, why: &str, is_unwritten: bool) -> Change {
        let was_current = self.withdraw_order(id, is_unwritten) || self.cancel_schedules(Some(id));
        if !was_current {
            return Change::Nothing;
        }
        self.wanted.abandoned = Some(Abandoned { id, why: truncate_message(why.into()) });
        self.change_with_word()
    }

    /// Returns whether there is an order, and no other node takes part in it.
    pub fn has_local_order(&self) -> bool {
        self.wanted.order.as_ref().is_some_and(|order| order.clock.is_none())
    }

    /// Orders the schedule's next window or snapshot. Nothing happens while a window is in its way, or if the
    /// schedule has not fired exactly `fired` times, because then another agent has been quicker.
    ///
    /// If the firing fails, the next controller is told, and the schedule goes on.
    pub fn fire(&mut self, schedule_id: u64, fired: u32, cause: Option<String>) -> Change {
        let is_due = |kind: &ScheduleKind| {
            self.wanted
                .schedule(*kind)
                .is_some_and(|schedule| (schedule.id, schedule.fired) == (schedule_id, fired))
                && self.wanted.window_in_way_of(*kind).is_none()
        };
        let due =
            ScheduleKind::ALL.into_iter().find(is_due).and_then(|kind| self.wanted.take_schedule(kind, None));
        let Some(CommandedSchedule { mut schedule, command_id }) = due else { return Change::Nothing };

        let firing = schedule.advance(self.now_ns);
        let agreed = firing.window.map(|window| AgreedNumber { window, command_id: Some(command_id) });
        let (label, cause) = (schedule.label.clone(), cause.map(truncate_message));
        let outcome = if schedule.is_flight_recorder() {
            self.order_snapshot(label, agreed, cause)
        } else {
            let request = StartRequest {
                label,
                duration_ns: schedule.duration_ns,
                begins: (firing.begins_ns > self.now_ns).then_some(Begins::At(firing.begins_ns)),
                // No controller is there to try again without an agent that fails.
                is_partial: true,
                agreed,
                clock: schedule.clock,
                ..StartRequest::default()
            };
            self.order_window(&request, schedule.spec.clone(), cause)
        };
        match outcome {
            Ok(()) => self.add_last_window_to(&mut schedule),
            Err(error) => self.wanted.notice = Some(truncate_message(error.to_string())),
        }
        if schedule.can_fire() || schedule.is_flight_recorder() {
            self.wanted.put_schedule(CommandedSchedule { schedule, command_id });
        }
        self.change_with_word()
    }

    /// Orders a snapshot of the flight recorder, which does not count as a firing.
    pub fn snapshot(&mut self, label: Option<&str>, agreed: Option<AgreedNumber>) -> Result<Change> {
        let Some(recorder) = self.wanted.flight_recorder() else {
            return Err(Error::Declined(
                "no flight recorder is running; start one with `perftap start --last 30s`".into(),
            ));
        };
        if let Some(order) = self.wanted.window_in_way_of(ScheduleKind::FlightRecorder) {
            return Err(Error::Declined(format!(
                "the flight recorder holds nothing yet, since it begins when window {} closes; try again then",
                order.window
            )));
        }
        self.order_snapshot(label.map(Into::into).or(recorder.label.clone()), agreed, None)?;
        if let Some(mut recorder) = self.wanted.take_schedule(ScheduleKind::FlightRecorder, None) {
            self.add_last_window_to(&mut recorder.schedule);
            self.wanted.put_schedule(recorder);
        }
        Ok(Change::State)
    }

    /// Removes the notice, after a controller has shown it.
    pub fn dismiss_notice(&mut self) -> Change {
        if self.wanted.notice.take().is_some() { Change::State } else { Change::Nothing }
    }

    /// Carries out a value that another program has stored in the command word.
    pub fn obey_bare_command(&mut self, value: u32) -> Result<Change> {
        match value {
            START => self.start(&StartRequest::default()),
            STOP => Ok(self.stop(None)),
            EXIT => Ok(self.exit()),
            other => Err(Error::Declined(format!(
                "the command word was set to {other}, which was ignored; \
                 store 4 to start, 5 to stop or 6 to exit"
            ))),
        }
    }

    /// While a window is open or a schedule is pending the word holds a start, so that a bare stop is a
    /// change of its value.
    fn change_with_word(&self) -> Change {
        let is_active = self.wanted.begun_order().is_some() || self.wanted.has_schedule();
        Change::StateAndWord(if is_active { START } else { STOP })
    }

    fn set_schedule(&mut self, request: &StartRequest, timing: &Timing, spec: Spec) {
        self.disarm();
        let schedule = Schedule {
            id: self.now_ns,
            timing: timing.clone(),
            fired: 0,
            label: request.label.clone(),
            spec,
            duration_ns: request.duration_ns,
            clock: request.clock,
            next_window: request.agreed.map(|agreed| agreed.window),
            kept: Vec::new(),
        };
        let command_id = request.agreed.and_then(|agreed| agreed.command_id).unwrap_or(0);
        self.wanted.put_schedule(CommandedSchedule { schedule, command_id });
    }

    /// Cancels the schedule `only`, or all. Returns whether there was one.
    fn cancel_schedules(&mut self, only: Option<u64>) -> bool {
        let mut had_schedule = false;
        for kind in ScheduleKind::ALL {
            had_schedule |= self.wanted.take_schedule(kind, only).is_some();
        }
        had_schedule
    }

    /// An armed order that measures the same keeps its id, so that agents use the events they have opened.
    fn order_window(&mut self, request: &StartRequest, spec: Spec, cause: Option<String>) -> Result<()> {
        let is_reusable = |order: &&WindowOrder| {
            order.spec == spec && request.agreed.is_none_or(|agreed| agreed.window == order.window)
        };
        let (id, window, spec) = match self.wanted.order.as_ref().filter(is_reusable) {
            Some(armed) => (armed.id, armed.window, spec),
            None => {
                self.disarm();
                let previous_window = self.wanted.last_window;
                let window = self.reserve_window(request.agreed)?;
                self.wanted.previous_window = previous_window;
                let turn = self.wanted.counter_set_turn;
                if !spec.later_sets.is_empty() {
                    self.wanted.counter_set_turn = turn.wrapping_add(1);
                }
                (self.now_ns, window, spec.for_window(turn as usize))
            }
        };
        self.wanted.order = Some(WindowOrder {
            id,
            window,
            label: request.label.clone(),
            spec,
            duration_ns: request.duration_ns,
            begins: request.begins.unwrap_or(Begins::Now(self.now_ns)),
            is_partial: request.is_partial,
            clock: request.clock,
            cause,
        });
        Ok(())
    }

    fn order_snapshot(
        &mut self,
        label: Option<String>,
        agreed: Option<AgreedNumber>,
        cause: Option<String>,
    ) -> Result<()> {
        let window = self.reserve_window(agreed)?;
        self.wanted.snapshot = Some(Snapshot { id: self.now_ns, window, label, cause });
        Ok(())
    }

    fn reserve_window(&mut self, agreed: Option<AgreedNumber>) -> Result<WindowNumber> {
        let output = self.wanted.session.output();
        let window = self.store.reserve_window(output, agreed, self.wanted.last_window);
        let window =
            window.map_err(|error| Error::Declined(directory::explain_write_error(output, &error)))?;
        self.wanted.last_window = Some(window);
        Ok(window)
    }

    fn add_last_window_to(&mut self, schedule: &mut Schedule) {
        if let Some(window) = self.wanted.last_window {
            self.retention =
                Retention::add_window(schedule, self.store, self.wanted.session.output(), window);
        }
    }

    fn disarm(&mut self) {
        if let Some(id) = self.wanted.armed_order().map(|order| order.id) {
            self.withdraw_order(id, false);
        }
    }

    /// Takes the order `id` back, and returns whether it was the current one. Its number is free again
    /// only if no agent can write under it: if the order was only armed, or if it `is_unwritten`.
    fn withdraw_order(&mut self, id: u64, is_unwritten: bool) -> bool {
        let Some(order) = self.wanted.order.take_if(|order| order.id == id) else { return false };
        let output = self.wanted.session.output();
        if is_unwritten || order.begins_ns().is_none() {
            self.store.give_back_window(output, order.window);
        } else {
            self.store.cancel_window(output, order.window);
        }
        // A snapshot may have taken a later number meanwhile.
        if self.wanted.last_window == Some(order.window) {
            self.wanted.last_window = self.wanted.previous_window;
        }
        self.wanted.forget_kept_window(order.window);
        true
    }
}
