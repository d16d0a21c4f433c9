//! Finds the pinned counters that have lost their place on the PMU.
//!
//! The kernel turns a pinned event off for good the first time that it finds no counter. A read of that event
//! then returns nothing. But if this happens to a copy that a new thread has inherited, or to the leader of
//! a group, the read succeeds and the count is just too low. The only trace is that the time enabled has
//! stopped. So each thread also gets a *reference*: a dummy event, whose time enabled never stops.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use perftap_common::event::EventCode;
use perftap_common::process::Tid;

use super::plan::PlannedCounter;
use crate::kernel::attr::{self, Privileges};
use crate::kernel::{Attr, Count, Kernel};
use crate::proc::pending_exec;

/// The reference takes this place of a counter's index in the plan.
pub const REFERENCE: usize = usize::MAX;

/// Opens a thread's reference. It must be opened after the thread's counters and read before them, so that
/// its time is never the longer one while they all run. `hardware` is any event of the cores' PMU.
pub fn open_reference(
    kernel: &dyn Kernel,
    tid: Tid,
    hardware: &Attr,
    begins_at_exec: bool,
) -> nix::Result<OwnedFd> {
    // Before Linux 6.2 a thread's software events have a clock of their own. One that is opened in a hardware
    // event's group has the hardware events' clock, and keeps that when the leader is closed.
    let mut leader = *hardware;
    attr::as_group_member(&mut leader);
    leader.set_disabled(1);
    let leader = kernel.open_event(&leader, tid, None)?;

    let mut dummy = attr::counter(EventCode::DUMMY, Privileges::USER);
    dummy.set_disabled(1);
    if begins_at_exec {
        pending_exec::enable_on_exec(&mut dummy);
    }
    let reference = kernel.open_in_group(&dummy, tid, None, Some(leader.as_fd()))?;
    drop(leader);
    if !begins_at_exec {
        kernel.enable(reference.as_fd())?;
    }
    Ok(reference)
}

/// Returns the indexes of the counters that are incomplete, given the readings of one thread or CPU. Each
/// reading has the index of its counter, or [`REFERENCE`].
pub fn find_lost(
    counters: &[PlannedCounter],
    readings: impl Iterator<Item = (usize, nix::Result<Count>)> + Clone,
) -> BTreeSet<usize> {
    let reference = readings.clone().find(|(index, _)| *index == REFERENCE).and_then(|(_, count)| count.ok());
    let mut lost = BTreeSet::new();
    for (index, count) in readings {
        let Some(planned) = counters.get(index).filter(|planned| planned.is_pinned()) else { continue };
        let has_stopped = match (count, reference) {
            (Ok(count), Some(reference)) => planned.is_of_core && count.enabled_ns < reference.enabled_ns,
            (count, _) => count == Err(Errno::ENODATA),
        };
        if has_stopped {
            lost.insert(index);
            let is_in_same_group =
                |other: &usize| planned.group.is_some() && counters[*other].group == planned.group;
            lost.extend((0..counters.len()).filter(is_in_same_group));
        }
    }
    // What is derived from switch records does not depend on the PMU.
    lost.retain(|index| counters[*index].attrs.is_some());
    lost
}
