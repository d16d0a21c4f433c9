//! Divides the PMU between a window and its regions.
//!
//! The window's events are inherited, so they cannot give one thread's own count, and a thread with regions
//! needs a second counter for each. Regions must not make the window's counts estimates. So:
//!
//! 1. If the window has the default events and leaves no room for cycles and instructions, it gives up as
//!    few of its expendable counters as will make that room.
//! 2. If the window's events fit, regions get those that fit beside them, in the order of their names.
//! 3. Otherwise the window is multiplexed anyway. Regions are then multiplexed with it, in groups that fit.

use std::collections::BTreeSet;

use nix::sched::{sched_getaffinity, sched_getcpu};
use perftap_common::sort;

use super::occupancy::Occupancy;
use crate::kernel::{Attr, Kernel};
use crate::perf::plan::{EventAttrs, PlannedCounter};
use crate::runtime::isolation;

/// The counters for which a window gives up its expendable ones.
const IPC_COUNTERS: [&str; 2] = ["cycles", "instructions"];

/// The events that a window has on each thread.
pub struct WindowEvents {
    pub counters: Vec<PlannedCounter>,
    pub sampler: Option<EventAttrs>,
}

#[derive(Clone, Copy)]
pub struct GroupMember {
    /// The index in [`WindowEvents::counters`].
    pub counter: usize,
    pub attr: Attr,
}

/// What regions get of the PMU. Counters are given by their indexes in [`WindowEvents::counters`].
#[derive(Default)]
pub struct RegionShare {
    pub groups: Vec<Vec<GroupMember>>,
    /// The counters that regions do not get.
    pub left_out: BTreeSet<usize>,
    /// The counters that the window must give up.
    pub given_up: BTreeSet<usize>,
}

/// Returns the share of regions, in at most `max_groups` groups. The window's `expendable` counters are
/// given up in their order.
pub fn divide(
    kernel: &dyn Kernel,
    window: &WindowEvents,
    expendable: &[usize],
    max_groups: usize,
) -> RegionShare {
    let mut share = RegionShare::default();
    let kinds = core_kinds(kernel, window);
    for kind in &kinds {
        let is_reached = kind.cpus.as_ref().is_none_or(move_to_one_of);
        let pmu = SharedPmu { kernel: is_reached.then_some(kernel), kind };
        let mut of_kind = pmu
            .share_with_ipc(window, expendable)
            .or_else(|| pmu.share_beside_window(&[]))
            .unwrap_or_else(|| pmu.multiplexed_share(max_groups / kinds.len()));
        share.groups.append(&mut of_kind.groups);
        share.left_out.append(&mut of_kind.left_out);
        share.given_up.append(&mut of_kind.given_up);
    }
    // A count that lacks one kind of core would be wrong.
    for group in &mut share.groups {
        group.retain(|member| !share.left_out.contains(&member.counter));
    }
    share.groups.retain(|group| !group.is_empty());
    share
}

/// The window's events on the PMU of one kind of core.
struct CoreKind {
    /// This is `None` unless the CPU is hybrid.
    cpus: Option<BTreeSet<u32>>,
    counters: Vec<GroupMember>,
    sampler: Option<Attr>,
}

/// Returns the kinds of core on which the window counts events.
fn core_kinds(kernel: &dyn Kernel, window: &WindowEvents) -> Vec<CoreKind> {
    let mut events = Vec::new();
    for (counter, planned) in window.counters.iter().enumerate() {
        if planned.counter.source.is_ok() && planned.code.needs_pmu_counter() {
            events.extend(planned.attrs.as_ref().map(|attrs| (counter, attrs)));
        }
    }
    if events.is_empty() {
        return Vec::new();
    }
    let mut cpus_by_kind: Vec<_> =
        kernel.pmus().into_iter().filter(|pmu| pmu.is_core).map(|pmu| pmu.cpus).collect();
    if cpus_by_kind.len() < 2 {
        cpus_by_kind = vec![None];
    }
    let sampler = window.sampler.as_ref().filter(|sampler| sampler.code.needs_pmu_counter());
    let mut kinds = Vec::new();
    for cpus in cpus_by_kind {
        let cpu = cpus.as_ref().and_then(|cpus| cpus.first().copied());
        let mut counters = Vec::new();
        events.retain(|&(counter, attrs)| {
            let attr = attrs.for_cpu(cpu).next();
            counters.extend(attr.map(|attr| GroupMember { counter, attr: *attr }));
            // An event with only one variant must not be counted again for the next kind.
            attr.is_none() || attrs.for_cpu(None).count() > 1
        });
        let sampler = sampler.and_then(|sampler| sampler.for_cpu(cpu).next().copied());
        kinds.push(CoreKind { cpus, counters, sampler });
    }
    kinds.retain(|kind| !kind.counters.is_empty());
    kinds
}

/// Moves the calling thread to one of `cpus`. Returns false if it may not run there.
fn move_to_one_of(cpus: &BTreeSet<u32>) -> bool {
    let is_there = || sched_getcpu().is_ok_and(|cpu| cpus.contains(&(cpu as u32)));
    if !is_there()
        && let Ok(allowed) = sched_getaffinity(nix::unistd::Pid::from_raw(0))
        && let Some(cpu) = cpus.iter().find(|cpu| allowed.is_set(**cpu as usize) == Ok(true))
    {
        isolation::move_to_cpu(*cpu);
    }
    is_there()
}

struct SharedPmu<'a> {
    /// This is `None` if the calling thread cannot run on this kind of core.
    kernel: Option<&'a dyn Kernel>,
    kind: &'a CoreKind,
}

impl SharedPmu<'_> {
    /// Returns a share that has cycles and instructions, if giving up expendable counters can provide one.
    fn share_with_ipc(&self, window: &WindowEvents, expendable: &[usize]) -> Option<RegionShare> {
        let mut present = expendable.to_vec();
        present.retain(|counter| self.kind.counters.iter().any(|member| member.counter == *counter));
        if present.is_empty() {
            return None;
        }
        let is_for_ipc =
            |counter: &usize| IPC_COUNTERS.contains(&window.counters[*counter].counter.name.as_str());
        (0..=present.len())
            .filter_map(|count| self.share_beside_window(&present[..count]))
            .find(|share| !share.left_out.iter().any(is_for_ipc))
    }

    /// Returns what fits beside the window's events other than `given_up`, or `None` if those do not fit.
    fn share_beside_window(&self, given_up: &[usize]) -> Option<RegionShare> {
        let kept = || self.kind.counters.iter().filter(|member| !given_up.contains(&member.counter));
        let mut occupancy = Occupancy::new(self.kernel);
        for attr in kept().map(|member| &member.attr).chain(&self.kind.sampler) {
            if !occupancy.try_add(attr) {
                return None;
            }
        }
        let given_up = sort::set_of(given_up.iter().copied());
        let mut share = RegionShare { groups: vec![Vec::new()], left_out: given_up.clone(), given_up };
        for member in kept() {
            if occupancy.try_add(&member.attr) {
                share.groups[0].push(*member);
            } else {
                share.left_out.insert(member.counter);
            }
        }
        Some(share)
    }

    /// Spreads the events evenly over the groups, since a smaller group gets onto the PMU more often.
    fn multiplexed_share(&self, max_groups: usize) -> RegionShare {
        let mut share = RegionShare::default();
        let mut waiting = self.kind.counters.clone();
        for groups_left in (1..=max_groups).rev() {
            let mut occupancy = Occupancy::new(self.kernel);
            // The window's pinned events never leave the PMU.
            for member in self.kind.counters.iter().filter(|member| member.attr.pinned() != 0) {
                occupancy.try_add(&member.attr);
            }
            let max_members = waiting.len().div_ceil(groups_left);
            let mut group = Vec::new();
            for member in std::mem::take(&mut waiting) {
                if group.len() < max_members && occupancy.try_add(&member.attr) {
                    group.push(member);
                } else {
                    waiting.push(member);
                }
            }
            share.groups.push(group);
        }
        share.left_out.extend(waiting.iter().map(|member| member.counter));
        share
    }
}
