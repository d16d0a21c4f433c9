//! Decides whether windows and a flight recorder can share a session.
//!
//! An agent runs one measurement at a time. While a window is open, the flight recorder retains what that window
//! measures, so a snapshot can have parts of both. Those parts must add up.

use super::schedule::{ScheduleKind, Timing};
use super::state::WantedState;
use super::trigger::Trigger;
use crate::control::error::{Error, Result};
use crate::control::limits::MAX_KEPT;
use crate::spec::{Rate, Spec};

/// Checks a start that sets no schedule. `is_timed` says whether its window closes by itself.
pub(super) fn check_window(wanted: &WantedState, spec: &Spec, is_timed: bool) -> Result<()> {
    match wanted.flight_recorder() {
        None => Ok(()),
        Some(recorder) if is_timed => check_specs(&recorder.spec, spec),
        // Only `stop` could close the window, and that would end the flight recorder too.
        Some(_) => decline(
            "a flight recorder is running; save it with `perftap snapshot`, give the window a length with \
             --for, or end the recorder with `perftap stop`",
        ),
    }
}

/// Checks a schedule of a kind that the session does not have yet.
pub(super) fn check_schedule(wanted: &WantedState, timing: &Timing, spec: &Spec) -> Result<()> {
    if timing.kind() == ScheduleKind::FlightRecorder
        && wanted.begun_order().is_some_and(|order| order.duration_ns.is_none())
    {
        return decline("a window is open; close it with `perftap stop` first");
    }
    let Some(other) = wanted.schedule(timing.kind().other()) else { return Ok(()) };
    let waits_for_region = |timing: &Timing| matches!(timing.trigger, Some(Trigger::Region { .. }));
    if waits_for_region(timing) && waits_for_region(&other.timing) {
        return decline(
            "a session can wait for only one region; leave out --at-region, or `perftap stop` first",
        );
    }
    if timing.keep.unwrap_or(0).saturating_add(other.timing.keep.unwrap_or(0)) > MAX_KEPT {
        return decline(&format!(
            "the schedule and the flight recorder can keep {MAX_KEPT} windows between them; lower --keep"
        ));
    }
    check_specs(&other.spec, spec)
}

/// Samples that were taken at different frequencies can be weighed, and a counter that only some parts have is
/// reported as missing. No other difference can be made up for.
fn check_specs(one: &Spec, other: &Spec) -> Result<()> {
    let is_same_event = one.sample_event.name == other.sample_event.name;
    let differing = match (one.rate, other.rate) {
        _ if one.cpus != other.cpus => "-a or -C",
        (None, None) => return Ok(()),
        (None, _) | (_, None) => "-F 0, or give it to neither",
        _ if !is_same_event => "--sample-event",
        (Some(Rate::Hertz(_)), Some(Rate::Hertz(_))) => return Ok(()),
        (rate, other_rate) if rate == other_rate => return Ok(()),
        _ => "-F or -c",
    };
    decline(&format!(
        "the flight recorder keeps what windows measure meanwhile, so both must sample alike; \
         give both the same {differing}"
    ))
}

fn decline(why: &str) -> Result<()> {
    Err(Error::Declined(why.into()))
}
