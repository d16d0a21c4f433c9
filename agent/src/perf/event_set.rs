//! The events that each thread or CPU of a window gets, in a form that any of the agent's threads can open.
//!
//! Each measured thread or CPU is a *row*. A row has the plan's counters, and one *ring writer* (a
//! sampler or a tracker) for each ring that it can reach. A thread reaches the rings of all CPUs, and a CPU
//! only its own. A `Row` of a recording is something else: the reading of one counter in one such row.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use perftap_common::process::Tid;

use super::pinned;
use super::plan::{self, Plan, PlannedCounter};
use super::rings::{RingKind, RingSet};
use crate::kernel::{Attr, EVERY_THREAD, Kernel, attr};
use crate::proc::pending_exec;

/// Identifies one counter of one thread or CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CounterKey {
    /// The index of the thread among those that existed when the events were opened, or of the CPU among the
    /// window's CPUs.
    pub row: usize,
    /// The index of the counter in the plan, or [`pinned::REFERENCE`].
    pub counter: usize,
}

/// What an open event is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EventRole {
    Counter(CounterKey),
    RingWriter(RingKind),
}

/// What a row's events are opened on.
#[derive(Clone, Copy)]
pub enum EventTarget {
    Thread(Tid),
    Cpu(u32),
}

/// Events that must be opened in the same descriptor table: all of a row's counters, since they may
/// form groups, or one of its ring writers.
#[derive(Clone, Copy)]
pub struct OpenRequest {
    pub row: usize,
    target: EventTarget,
    /// The index of the ring writer, or `None` for the counters.
    ring_writer: Option<usize>,
    /// The CPU from which the events are quickest to open, if moving there pays.
    pub from_cpu: Option<u32>,
}

/// The outcome of opening one event.
pub struct OpenedEvent {
    pub role: EventRole,
    pub event: nix::Result<OwnedFd>,
}

struct RingWriter {
    kind: RingKind,
    cpu: u32,
    attr: Attr,
    ring: RawFd,
}

/// Identifies one kernel group among a row's counters. On a hybrid CPU a user's group becomes one for
/// each kind of core, because no kernel group can span two.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct GroupKey {
    group: u8,
    /// A counter has one *variant* for each kind of core that can count it.
    variant_count: usize,
    variant: usize,
}

pub struct EventSet {
    pub kernel: &'static dyn Kernel,
    counters: Vec<PlannedCounter>,
    ring_writers: Vec<RingWriter>,
    begins_at_exec: bool,
}

impl EventSet {
    pub fn new(kernel: &'static dyn Kernel, plan: &Plan, rings: &RingSet, tracker: &Attr) -> Self {
        let mut ring_writers = Vec::new();
        for ring in rings.cpu_rings() {
            let attr = match plan.samplers().find(|(kind, _)| *kind == ring.kind) {
                Some((_, sampler)) => sampler.for_cpu(Some(ring.cpu)).next(),
                None => Some(tracker),
            };
            let Some(mut attr) = attr.copied() else { continue };
            if plan.begins_at_exec {
                pending_exec::enable_on_exec(&mut attr);
            }
            ring_writers.push(RingWriter { kind: ring.kind, cpu: ring.cpu, attr, ring: ring.fd.as_raw_fd() });
        }
        Self { kernel, counters: plan.counters.clone(), ring_writers, begins_at_exec: plan.begins_at_exec }
    }

    /// Returns the most descriptors that one row's counters can take.
    pub fn counter_events_per_row(&self) -> usize {
        let events =
            self.counters.iter().flat_map(|planned| &planned.attrs).flat_map(|attrs| attrs.for_cpu(None));
        // A reference takes a second descriptor while it is being opened.
        events.count() + if self.pinned_hardware().is_some() { 2 } else { 0 }
    }

    /// Returns the most descriptors that a request can take.
    pub fn descriptors_for(&self, request: &OpenRequest) -> usize {
        if request.ring_writer.is_some() { 1 } else { self.counter_events_per_row() }
    }

    /// Returns the requests of one row: its counters, and then its ring writers if it is to have those.
    pub fn requests_for(
        &self,
        row: usize,
        target: EventTarget,
        has_ring_writers: bool,
        from_cpu: Option<u32>,
    ) -> impl Iterator<Item = OpenRequest> {
        let ring_writers = (0..self.ring_writers.len()).filter(move |index| match target {
            EventTarget::Thread(_) => has_ring_writers,
            EventTarget::Cpu(cpu) => has_ring_writers && cpu == self.ring_writers[*index].cpu,
        });
        let request = move |ring_writer| OpenRequest { row, target, ring_writer, from_cpu };
        std::iter::once(None).chain(ring_writers.map(Some)).map(request)
    }

    /// Opens the events of a request.
    ///
    /// # Safety
    /// The calling thread's descriptor table must have the rings, under the numbers that they had
    /// when this set was made.
    pub unsafe fn open(&self, request: &OpenRequest) -> Vec<OpenedEvent> {
        let (tid, cpu) = match request.target {
            EventTarget::Thread(tid) => (tid, None),
            EventTarget::Cpu(cpu) => (EVERY_THREAD, Some(cpu)),
        };
        let Some(index) = request.ring_writer else { return self.open_counters(request.row, tid, cpu) };
        let writer = &self.ring_writers[index];
        // SAFETY: the caller guarantees that the number refers to the ring.
        let ring = unsafe { BorrowedFd::borrow_raw(writer.ring) };
        let event = self.kernel.open_event(&writer.attr, tid, Some(writer.cpu));
        let event = event.and_then(|event| self.kernel.redirect(event.as_fd(), ring).map(|()| event));
        vec![OpenedEvent { role: EventRole::RingWriter(writer.kind), event }]
    }

    /// Opens every counter on one thread or CPU. A group only schedules its members together, and each
    /// is still read alone.
    fn open_counters(&self, row: usize, tid: Tid, cpu: Option<u32>) -> Vec<OpenedEvent> {
        let mut opened: Vec<OpenedEvent> = Vec::new();
        // Each group's leader, as an index into `opened`.
        let mut leaders: HashMap<GroupKey, usize> = HashMap::new();
        for counter in plan::opening_order(&self.counters) {
            let planned = &self.counters[counter];
            let variants: Vec<&Attr> = planned.attrs.iter().flat_map(|attrs| attrs.for_cpu(cpu)).collect();
            for (variant, &&(mut attr)) in variants.iter().enumerate() {
                let group =
                    planned.group.map(|group| GroupKey { group, variant_count: variants.len(), variant });
                let leader = group.and_then(|group| opened[*leaders.get(&group)?].event.as_ref().ok());
                let new_group = group.filter(|_| leader.is_none());
                // A leader starts disabled, because a member that joins a running group may not
                // start until its thread next switches.
                attr.set_disabled(new_group.is_some().into());
                if leader.is_some() {
                    attr::as_group_member(&mut attr);
                } else if self.begins_at_exec {
                    pending_exec::enable_on_exec(&mut attr);
                }
                let event = self.kernel.open_in_group(&attr, tid, cpu, leader.map(AsFd::as_fd));
                if let Some(group) = new_group {
                    leaders.insert(group, opened.len());
                }
                opened.push(OpenedEvent { role: EventRole::Counter(CounterKey { row, counter }), event });
            }
        }
        if !self.begins_at_exec {
            for index in leaders.into_values() {
                if let Ok(leader) = &opened[index].event
                    && let Err(errno) = self.kernel.enable(leader.as_fd())
                {
                    opened[index].event = Err(errno);
                }
            }
        }
        if let (None, Some(hardware)) = (cpu, self.pinned_hardware()) {
            self.add_reference(&mut opened, row, tid, hardware);
        }
        opened
    }

    /// Returns the attributes of some pinned counter of the cores' PMU.
    fn pinned_hardware(&self) -> Option<&Attr> {
        let planned = self.counters.iter().find(|planned| planned.is_pinned() && planned.is_of_core)?;
        Some(planned.attrs.as_ref()?.attr())
    }

    /// Puts a thread's reference first, since events are read in this order. Without one its pinned counters
    /// could be too low unnoticed, so they fail with it.
    fn add_reference(&self, opened: &mut Vec<OpenedEvent>, row: usize, tid: Tid, hardware: &Attr) {
        match pinned::open_reference(self.kernel, tid, hardware, self.begins_at_exec) {
            Ok(reference) => {
                let role = EventRole::Counter(CounterKey { row, counter: pinned::REFERENCE });
                opened.insert(0, OpenedEvent { role, event: Ok(reference) });
            }
            Err(errno) => {
                for OpenedEvent { role, event } in opened {
                    if matches!(role, EventRole::Counter(key) if self.counters[key.counter].is_pinned()) {
                        *event = Err(errno);
                    }
                }
            }
        }
    }
}
