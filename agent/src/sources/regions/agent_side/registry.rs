//! All that an agent knows of regions: the buffers that it has handed out, the aggregator of the open
//! window, and the entry trigger, which fires when a named region has been entered a number of times.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use perftap_common::process::{Pid, ProcessId};
use perftap_common::recording::frame::{Frame, Missing, Regions};

use super::aggregator::RegionAggregator;
use super::counter_layout::CounterLayout;
use super::registered_buffer::RegisteredBuffer;
use crate::proc::coverage;
use crate::sources::context::stacks::RecordedSample;
use crate::sources::regions::shared::buffer::{IDLE, RegionBuffer, TRIGGER_ONLY};
use crate::sources::regions::shared::name;
use crate::sources::regions::shared::protocol::{BufferId, MAX_BUFFERS, Reply};

/// Outside a window, abandoned buffers are looked for once in this many new ones.
const BUFFERS_PER_SWEEP: u64 = 64;

/// The control thread, the drain thread and the region server all use the registry.
pub type SharedRegistry = Arc<Mutex<BufferRegistry>>;

struct EntryTrigger {
    name_hash: u64,
    entries_left: u64,
}

#[derive(Default)]
pub struct BufferRegistry {
    buffers: BTreeMap<BufferId, RegisteredBuffer>,
    /// This is present while a window is open.
    aggregator: Option<RegionAggregator>,
    /// The last number that was used as a buffer's id or as a generation.
    last_number: u64,
    has_refused_buffer: bool,
    trigger: Option<EntryTrigger>,
    /// The trigger's last entry sets this, and the thread that made it waits until it is cleared.
    has_trigger_fired: bool,
}

/// Windows.
impl BufferRegistry {
    /// Starts to aggregate regions with the counters of `layout`, and tells every thread to join.
    pub fn begin_window(&mut self, layout: CounterLayout, start_ns: u64) {
        self.remove_abandoned();
        self.last_number += 1;
        let aggregator = self.aggregator.insert(RegionAggregator::new(self.last_number, layout, start_ns));
        for registered in self.buffers.values() {
            aggregator.add_buffer(registered);
        }
        if self.has_refused_buffer && self.buffers.len() == MAX_BUFFERS {
            aggregator.note_missed_thread();
        }
    }

    pub fn end_window(&mut self) {
        self.aggregator = None;
        self.update_modes();
    }

    /// Returns whether any thread has regions.
    pub fn has_buffers(&self) -> bool {
        !self.buffers.is_empty()
    }

    /// Reads the threads' transition logs, and finds the regions of `samples`. No sample from before
    /// `horizon_ns` may be passed to a later call.
    pub fn attribute_samples(&mut self, samples: &[RecordedSample], horizon_ns: u64) {
        if let Some(aggregator) = &mut self.aggregator {
            for registered in self.buffers.values() {
                aggregator.read_transitions(registered);
            }
            aggregator.attribute_samples(samples, horizon_ns);
        }
    }

    /// Returns the totals that have changed since the last call, or `None` if no window is open.
    pub fn read_totals(&mut self) -> Option<Regions> {
        self.remove_abandoned();
        Some(self.aggregator.as_mut()?.read_totals(self.buffers.values()))
    }

    /// Turns the result of [`Self::read_totals`] into recording frames. The samples that go with those
    /// totals must have been attributed in between.
    pub fn take_frames(&mut self, totals: Regions) -> Vec<Frame> {
        self.aggregator.as_mut().map(|aggregator| aggregator.take_frames(totals)).unwrap_or_default()
    }

    /// Returns the window's counters that have made room for regions since the last call, by their indexes.
    pub fn take_given_up_counters(&mut self) -> Vec<(usize, Missing)> {
        self.aggregator.as_mut().map(RegionAggregator::take_given_up_counters).unwrap_or_default()
    }

    /// Describes what the open window's regions lack.
    pub fn caveats(&self) -> Vec<String> {
        self.aggregator.as_ref().map(RegionAggregator::caveats).unwrap_or_default()
    }
}

/// The entry trigger.
impl BufferRegistry {
    /// Makes the trigger fire when the region `name` has been entered `entries` more times.
    pub fn set_entry_trigger(&mut self, name: &str, entries: u64) {
        self.trigger = Some(EntryTrigger { name_hash: name::hash(name.as_bytes()), entries_left: entries });
        self.update_modes();
    }

    pub fn clear_entry_trigger(&mut self) {
        self.trigger = None;
        self.update_modes();
    }

    /// Returns whether the trigger has fired, and its thread has not been released yet.
    pub fn has_entry_trigger_fired(&self) -> bool {
        self.has_trigger_fired
    }

    /// Lets the thread that fired the trigger go on into its region.
    pub fn release_triggering_thread(&mut self) {
        self.has_trigger_fired = false;
    }

    /// Counts an entry that process `pid` has reported for one of its buffers.
    pub(super) fn count_entry(&mut self, pid: Pid, id: BufferId, name_hash: u64) {
        if self.buffers.get(&id).is_some_and(|registered| registered.process.pid == pid)
            && let Some(trigger) = &mut self.trigger
            && trigger.name_hash == name_hash
        {
            trigger.entries_left = trigger.entries_left.saturating_sub(1);
            if trigger.entries_left == 0 {
                self.has_trigger_fired = true;
                self.clear_entry_trigger();
            }
        }
    }

    fn update_modes(&self) {
        for registered in self.buffers.values() {
            self.update_mode(&registered.buffer);
        }
    }

    /// Tells a thread what is wanted of it. During a window the aggregator sets the mode.
    fn update_mode(&self, buffer: &RegionBuffer) {
        buffer.trigger_hash.store(self.trigger.as_ref().map_or(0, |trigger| trigger.name_hash), SeqCst);
        if self.aggregator.is_none() {
            buffer.mode.store(if self.trigger.is_some() { TRIGGER_ONLY } else { IDLE }, SeqCst);
        }
    }
}

/// Buffers.
impl BufferRegistry {
    /// Creates a buffer for a thread of `process`, and returns its id and its file.
    pub(super) fn create_buffer(&mut self, process: ProcessId) -> Option<(BufferId, OwnedFd)> {
        self.last_number += 1;
        let id = BufferId(self.last_number);
        if id.0.is_multiple_of(BUFFERS_PER_SWEEP) || self.buffers.len() == MAX_BUFFERS {
            self.remove_abandoned();
        }
        let has_room = self.buffers.len() < MAX_BUFFERS;
        let created = if has_room { RegisteredBuffer::create(id, process).ok() } else { None };
        let Some((registered, file)) = created else {
            self.has_refused_buffer = true;
            if let Some(aggregator) = &mut self.aggregator {
                aggregator.note_missed_thread();
            }
            return None;
        };
        self.update_mode(&registered.buffer);
        if let Some(aggregator) = &mut self.aggregator {
            aggregator.add_buffer(&registered);
        }
        self.buffers.insert(id, registered);
        Some((id, file))
    }

    /// Lets a buffer of process `pid` join the open window, and returns the reply with its counters.
    pub(super) fn join_window(&mut self, pid: Pid, id: BufferId) -> Option<Reply> {
        let registered = self.buffers.get(&id).filter(|registered| registered.process.pid == pid)?;
        self.aggregator.as_mut()?.join(registered)
    }

    /// Returns the reply with the events that a buffer's thread can read in user space.
    pub(super) fn lend_members(&self, pid: Pid, id: BufferId) -> Option<Reply> {
        self.buffers.get(&id).filter(|registered| registered.process.pid == pid)?;
        self.aggregator.as_ref()?.lend_members(id)
    }

    pub fn release_to_nearer_agents(&mut self, root: ProcessId, others: &[ProcessId]) {
        self.remove_if(|registered| coverage::has_nearer_agent(registered.process, root, others));
    }

    fn remove_abandoned(&mut self) {
        self.remove_if(RegisteredBuffer::is_abandoned);
    }

    fn remove_if(&mut self, should_remove: impl Fn(&RegisteredBuffer) -> bool) {
        self.buffers.retain(|_, registered| {
            let is_removed = should_remove(registered);
            if is_removed && let Some(aggregator) = &mut self.aggregator {
                aggregator.remove_buffer(registered);
            }
            !is_removed
        });
    }
}
