//! What a start asks for, and the order, schedule or snapshot that comes of it. All under the board's lock.

use super::commands::{withdraw, word_of};
use super::{Begins, Board, Error, Medium, Order, Result, Retention, Schedule, Snapshot, Timing, Wanted};
use crate::recording::frame::ClockOffset;
use crate::recording::numbering::{self, Agreed};
use crate::recording::{WindowNumber, directory};
use crate::spec::{Changes, Spec};

/// What a start asks for, beyond the session's defaults.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub label: Option<String>,
    pub changes: Changes,
    pub duration_ns: Option<u64>,
    /// Unless it is to open now.
    pub timing: Option<Timing>,
    /// [`Begins::Held`] to arm only.
    pub begins: Option<Begins>,
    pub is_partial: bool,
    /// The number that the nodes of a job have agreed on, and what is known of this one's clock.
    pub agreed: Option<Agreed>,
    pub clock: Option<ClockOffset>,
}

impl<M: Medium> Board<M> {
    /// Returns `None` if it changed nothing, else the value for the word.
    pub(super) fn take(&self, wanted: &mut Wanted, request: &Request) -> Result<Option<u32>> {
        if wanted.exit {
            return Err(Error::Exiting);
        }
        let now_ns = self.medium.now_ns();
        // What was armed stands in for the defaults.
        let spec = match wanted.armed() {
            Some(order) if request.changes == Changes::default() => order.spec.clone(),
            _ => wanted.session.defaults.with(&request.changes),
        };
        let refusal = match (&request.timing, &wanted.schedule, wanted.begun()) {
            (None, _, Some(_)) => return Ok(None),
            (None, _, None) if wanted.is_recording() => {
                "a flight recorder is running; save it with `perftap snapshot`, or end it with `perftap stop`"
            }
            (None, _, None) => {
                return self.order(wanted, request, spec, now_ns).map(|()| Some(word_of(wanted)));
            }
            (Some(_), Some(_), _) => return Ok(None),
            (Some(timing), None, Some(_)) if timing.last_ns.is_some() => {
                "a window is open; close it with `perftap stop` first"
            }
            (Some(timing), None, _) => {
                disarm(wanted);
                wanted.schedule = Some(Schedule {
                    id: now_ns,
                    timing: timing.clone(),
                    fired: 0,
                    label: request.label.clone(),
                    spec,
                    duration_ns: request.duration_ns,
                    clock: request.clock,
                    next_window: request.agreed.map(|agreed| agreed.window),
                    kept: Vec::new(),
                });
                wanted.schedule_command_id = request.agreed.and_then(|agreed| agreed.command_id).unwrap_or(0);
                return Ok(Some(word_of(wanted)));
            }
        };
        Err(Error::Declined(refusal.into()))
    }

    /// Keeps the id of an armed order that measures the same, so that agents use what they have opened.
    fn order(&self, wanted: &mut Wanted, request: &Request, spec: Spec, now_ns: u64) -> Result<()> {
        let is_same = |order: &&Order| {
            order.spec == spec && request.agreed.is_none_or(|agreed| agreed.window == order.window)
        };
        let (id, window, spec) = match wanted.order.as_ref().filter(is_same) {
            Some(armed) => (armed.id, armed.window, spec),
            None => {
                disarm(wanted);
                let window = self.number(wanted, request.agreed)?;
                let turn = wanted.turn;
                wanted.turn = turn.wrapping_add((!spec.later_sets.is_empty()).into());
                (now_ns, window, spec.for_window(turn as usize))
            }
        };
        wanted.order = Some(Order {
            id,
            window,
            label: request.label.clone(),
            spec,
            duration_ns: request.duration_ns,
            begins: request.begins.unwrap_or(Begins::Now(now_ns)),
            is_partial: request.is_partial,
            clock: request.clock,
            cause: None,
        });
        Ok(())
    }

    fn number(&self, wanted: &mut Wanted, agreed: Option<Agreed>) -> Result<WindowNumber> {
        let output = wanted.session.output();
        let window = match agreed {
            Some(agreed) => numbering::reserve_agreed(output, agreed, wanted.last_window),
            None => self.medium.reserve_window(output, wanted.last_window),
        };
        let window = window.map_err(|error| Error::Declined(directory::explain(output, &error)))?;
        wanted.previous_window = wanted.last_window.replace(window);
        Ok(window)
    }

    pub(super) fn save(
        &self,
        wanted: &mut Wanted,
        label: Option<String>,
        agreed: Option<Agreed>,
        cause: Option<String>,
    ) -> Result<WindowNumber> {
        let window = self.number(wanted, agreed)?;
        wanted.snapshot = Some(Snapshot { id: self.medium.now_ns(), window, label, cause });
        Ok(window)
    }

    /// A firing that fails is told to the next controller, and the schedule goes on.
    pub(super) fn fire_schedule(
        &self,
        wanted: &mut Wanted,
        mut schedule: Schedule,
        cause: Option<String>,
    ) -> Option<Retention> {
        let now_ns = self.medium.now_ns();
        let (begins_ns, window) = schedule.advance(now_ns);
        let agreed = window.map(|window| Agreed { window, command_id: Some(wanted.schedule_command_id) });
        let label = schedule.label.clone();
        let outcome = if schedule.timing.last_ns.is_some() {
            self.save(wanted, label, agreed, cause).map(drop)
        } else {
            let request = Request {
                label,
                duration_ns: schedule.duration_ns,
                begins: (begins_ns > now_ns).then_some(Begins::At(begins_ns)),
                // Nobody is here to try again without the agent that fails.
                is_partial: true,
                agreed,
                clock: schedule.clock,
                ..Request::default()
            };
            let outcome = self.order(wanted, &request, schedule.spec.clone(), now_ns);
            wanted.order.iter_mut().for_each(|order| order.cause.clone_from(&cause));
            outcome
        };
        let opened = wanted.last_window.filter(|_| outcome.is_ok());
        let retention = opened.and_then(|window| schedule.add_window(wanted.session.output(), window));
        wanted.notice =
            outcome.err().map(|error| super::state::shortened(error.to_string())).or(wanted.notice.take());
        wanted.schedule =
            Some(schedule).filter(|schedule| schedule.can_fire() || schedule.timing.last_ns.is_some());
        retention
    }
}

fn disarm(wanted: &mut Wanted) {
    if let Some(id) = wanted.armed().map(|order| order.id) {
        withdraw(wanted, id, false);
    }
}
