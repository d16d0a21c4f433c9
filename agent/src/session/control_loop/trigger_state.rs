//! Follows the board's schedule: fires it at its time or on its trigger, and runs its flight recorder.

use perftap_common::clock;
use perftap_common::condition::Condition;
use perftap_common::control::{Result, Schedule, Snapshot, Trigger};
use perftap_common::recording::directory;
use perftap_common::recording::frame::Counter;

use super::Watch;
use super::orders::Part;
use crate::record::flight_recorder::FlightRecorder;
use crate::record::measurement::{ArmedMeasurement, Measurement};
use crate::runtime::diagnostics::note;

/// A window is ordered this long before its time, so that it can be armed and begin on the dot.
const LEAD_NS: u64 = 100_000_000;

/// What this agent keeps of a schedule.
#[derive(Default)]
pub struct Vigil {
    id: u64,
    /// `Some` once it has been tried.
    probe: Option<Option<FlightRecorder>>,
    /// Since when the condition has held.
    holding_since_ns: Option<u64>,
    /// How often the schedule had fired when the condition last did not hold. One stall fires once.
    cleared_at: u32,
    /// How often it had fired when the tripwire was laid.
    wired_at: Option<u32>,
    /// Whether an agent above records this rank, so that the probe serves the condition alone.
    is_covered: bool,
}

impl Vigil {
    pub fn measurement(&self) -> Option<&Measurement> {
        Some(self.probe.as_ref()?.as_ref()?.measurement())
    }
}

fn condition(schedule: &Schedule) -> Option<&Condition> {
    if let Some(Trigger::When(condition)) = &schedule.timing.trigger { Some(condition) } else { None }
}

impl Watch<'_> {
    /// Saves a snapshot that is due, and lets go of what is no longer wanted or would be in a window's way.
    pub(super) fn wind_down_vigil(&mut self) {
        let wanted = &self.seat.wanted;
        let (id, is_open) =
            (wanted.schedule.as_ref().map_or(0, |schedule| schedule.id), wanted.order.is_some());
        if let Some(snapshot) = wanted.snapshot.clone().filter(|snapshot| snapshot.id > self.last_snapshot_id)
        {
            self.last_snapshot_id = snapshot.id;
            self.save(&snapshot);
        }
        if id != self.vigil.id {
            self.vigil = Vigil { id, ..Vigil::default() };
            self.regions.lock().lay_tripwire(None);
        } else if is_open {
            (self.vigil.probe, self.vigil.holding_since_ns) = (None, None);
        }
    }

    pub(super) fn take_up_vigil(&mut self) -> Result<()> {
        let Some(schedule) = self.seat.wanted.schedule.clone().filter(|_| self.seat.wanted.order.is_none())
        else {
            return Ok(());
        };
        let last_ns = schedule.timing.last_ns;
        let is_settled = self.vigil.probe.is_some() && !self.vigil.is_covered;
        if is_settled || (last_ns.is_none() && condition(&schedule).is_none()) {
            return Ok(());
        }
        let (tree, last_ns) = match self.part(schedule.id, &schedule.spec)? {
            Part::Ours(tree) => (tree, last_ns),
            Part::Under(member) => {
                self.under = Some(member);
                // A rank tests the condition itself, because the launcher above it does not.
                let tests_condition = self.seat.slot.rank.is_some() && condition(&schedule).is_some();
                if !tests_condition || self.vigil.probe.is_some() {
                    return Ok(());
                }
                (self.tree.clone(), None)
            }
            Part::Anothers => {
                self.vigil.probe = Some(None);
                return Ok(());
            }
        };
        (self.vigil.probe, self.vigil.is_covered) = (None, self.under.is_some());
        let spec = schedule.spec.for_watching(condition(&schedule), last_ns.is_some());
        let armed = ArmedMeasurement::arm(&self.owner(), tree, &spec, false, last_ns.map(|_| &self.regions));
        let probe = armed.map_err(|error| error.to_string()).and_then(|armed| {
            let measurement = armed.start(None);
            measurement.finish_start();
            condition(&schedule)
                .map_or(Ok(()), |condition| check_measured(condition, measurement.counters()))?;
            Ok(FlightRecorder::new(measurement, last_ns.unwrap_or(0)))
        });
        self.next_flush_ns = clock::monotonic_ns() + clock::nanos(self.settings.flush);
        let why = probe.as_ref().err().cloned();
        self.vigil.probe = Some(probe.ok());
        why.map_or(Ok(()), |why| self.seat.board.abandon(schedule.id, &why).map(drop))
    }

    /// When the clock next wants something of us.
    pub(super) fn vigil_due_ns(&self) -> Option<u64> {
        let schedule = self.seat.wanted.schedule.as_ref().filter(|_| self.seat.wanted.begun().is_none())?;
        match &schedule.timing.trigger {
            None => Some(
                schedule
                    .timing
                    .due_ns
                    .filter(|_| schedule.can_fire())?
                    .saturating_sub(if self.seat.wanted.is_recording() { 0 } else { LEAD_NS }),
            ),
            Some(Trigger::Region { .. })
                if self.vigil.wired_at != Some(schedule.fired) && schedule.can_fire() =>
            {
                Some(schedule.timing.due_ns.unwrap_or(0))
            }
            Some(_) => None,
        }
    }

    /// Lays a tripwire whose time has come. It must be there before the job is told to go on.
    pub(super) fn lay_tripwire(&mut self) {
        let is_due = self.vigil_due_ns().is_some_and(|due_ns| clock::monotonic_ns() >= due_ns);
        let Some(schedule) = self.seat.wanted.schedule.as_ref().filter(|_| is_due) else { return };
        if let Some(Trigger::Region { name, entries }) = &schedule.timing.trigger {
            self.vigil.wired_at = Some(schedule.fired);
            self.regions.lock().lay_tripwire(Some((name, *entries)));
        }
    }

    /// `is_flush_time` is when counters are to be read.
    pub(super) fn keep_vigil(&mut self, now_ns: u64, is_flush_time: bool, is_tripped: bool) -> Result<()> {
        if self.seat.wanted.schedule.is_none() {
            return Ok(());
        }
        let mut has_held = is_flush_time && self.read_probe(now_ns);
        if has_held && self.leaves_conditions_to_ranks()? {
            (has_held, self.vigil.holding_since_ns) = (false, None);
        }
        self.lay_tripwire();
        let Some(schedule) = self.seat.wanted.schedule.as_ref().filter(|schedule| schedule.can_fire()) else {
            return Ok(());
        };
        let who = || self.seat.slot.who();
        let cause = match &schedule.timing.trigger {
            None if self.vigil_due_ns().is_some_and(|due_ns| now_ns >= due_ns) => None,
            Some(Trigger::When(condition)) if has_held => Some(format!("{condition}, in {}", who())),
            Some(Trigger::Region { name, entries })
                if is_tripped && self.vigil.wired_at == Some(schedule.fired) =>
            {
                Some(format!("entry {entries} of region {name}, in {}", who()))
            }
            _ => return Ok(()),
        };
        // If a window is in the way, the entries are counted anew.
        self.vigil.wired_at = None;
        if let Some(retention) = self.seat.board.fire(schedule.id, schedule.fired, cause)?.retention {
            self.await_window(retention);
        }
        Ok(())
    }

    /// Returns whether the condition has now held for long enough.
    fn read_probe(&mut self, now_ns: u64) -> bool {
        let vigil = &mut self.vigil;
        let Some((probe, schedule)) =
            vigil.probe.iter_mut().flatten().next().zip(self.seat.wanted.schedule.as_ref())
        else {
            return false;
        };
        probe.checkpoint();
        let Some(condition) =
            condition(schedule).filter(|_| schedule.timing.due_ns.is_none_or(|due_ns| now_ns >= due_ns))
        else {
            return false;
        };
        if !condition.evaluate(&|name| probe.latest(name)).is_some_and(|(holds, _)| holds) {
            (vigil.holding_since_ns, vigil.cleared_at) = (None, schedule.fired);
            return false;
        }
        let since_ns =
            *vigil.holding_since_ns.get_or_insert(now_ns.saturating_sub(probe.latest_interval_ns()));
        vigil.cleared_at == schedule.fired && now_ns - since_ns >= condition.lasting_ns
    }

    fn save(&mut self, snapshot: &Snapshot) {
        let (Some(Some(probe)), false) = (&mut self.vigil.probe, self.vigil.is_covered) else { return };
        let clock = self.seat.wanted.schedule.as_ref().and_then(|schedule| schedule.clock);
        self.seat.slot.failure = None;
        let saved =
            probe.save(snapshot, clock, &self.seat.output, &mut self.copier).map(|()| self.copier.step());
        if let Err(error) = saved {
            let why = directory::explain(&self.seat.output, &error);
            note!(Error, "{why}");
            self.seat.slot.set_failure(snapshot.window, why);
        }
    }
}

/// A condition on what cannot be measured would never fire, and nobody would know.
fn check_measured(condition: &Condition, counters: &[Counter]) -> std::result::Result<(), String> {
    for name in condition.names().iter().filter(|name| *name != perftap_common::metric::SECONDS) {
        let why = match counters.iter().find(|counter| counter.name == *name).map(|counter| &counter.source) {
            Some(Ok(_)) => continue,
            Some(Err(missing)) => &missing.why,
            None => "a window of this kind does not have it; use another counter",
        };
        return Err(format!("the condition needs {name}, but {why}"));
    }
    Ok(())
}
