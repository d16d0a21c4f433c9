//! Merges the region buffers of all threads into the recording frames of one window.
//!
//! A thread updates its totals only when it enters or leaves a region. So it misses what it uses between
//! the window's start and its first such call, and between its last one and the window's end. The
//! aggregator adds both from the same counters, which clips every region to the window.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use perftap_common::clock;
use perftap_common::process::Tid;
use perftap_common::recording::frame::{Counter, Frame, Missing, RegionTotal, Regions, Span, Suspension};

use super::counter_layout::CounterLayout;
use super::registered_buffer::RegisteredBuffer;
use super::spans::SpanBuilder;
use super::suspensions::SuspensionReader;
use super::thread_counters::ThreadCounters;
use super::timelines::{Position, PositionChange, Timelines};
use super::totals::MergedTotals;
use super::tree::{MAX_REGIONS, RegionTree, ResolvedPath};
use crate::sources::context::stacks::RecordedSample;
use crate::sources::regions::shared::buffer::{
    MAX_DEPTH, MAX_PATHS, NewTransitions, NodeOffset, ROOT, RegionBuffer,
};
use crate::sources::regions::shared::protocol::{BufferId, MAX_BUFFERS, MAX_OPEN_RANGES, Reply};
use crate::sources::regions::shared::suspension::SuspendedTime;

/// How far the aggregator has read one buffer in this window.
struct BufferReader {
    /// A thread's stack and its ranges share one set of counters.
    counters: Arc<ThreadCounters>,
    /// The reading at the window's start. It is kept until the thread joins and keeps its own totals.
    baseline: Option<Vec<u64>>,
    /// The region of each node that has been read from the buffer's path tree.
    paths: HashMap<NodeOffset, ResolvedPath>,
    next_node: NodeOffset,
    suspensions: SuspensionReader,
    /// The folded calls at the window's start. A suspension table does not reset them for a new window.
    earlier_folded_calls: u64,
    transitions_read: u64,
    last_transition_ns: u64,
    /// The last time at which the process was seen to have the buffer.
    last_alive_ns: u64,
}

impl BufferReader {
    /// Resolves the nodes that the thread has added since the last call.
    fn read_new_nodes(&mut self, buffer: &RegionBuffer, tree: &mut RegionTree, width: usize) {
        while let Some(node) = buffer.read_node(self.next_node, width) {
            let path = self.paths.get(&node.parent).map(|parent| tree.resolve_child(*parent, &node.name));
            self.paths.insert(self.next_node, path.unwrap_or_default());
            self.next_node = node.next;
        }
    }

    /// For a thread that has not joined yet, adds one call of each region that it has open, and charges
    /// what it has used up to `until_ns` to the innermost.
    fn add_use_before_joining(
        &self,
        totals: &mut MergedTotals,
        buffer: &RegionBuffer,
        tree: &mut RegionTree,
        until_ns: u64,
    ) {
        let Some(baseline) = &self.baseline else { return };
        let open = tree.resolve_open_regions(buffer);
        for path in &open {
            totals.add(*path, 1, []);
        }
        let reading = self.counters.read(until_ns);
        let used = reading.into_iter().zip(baseline).map(|(now, then)| now.saturating_sub(*then));
        totals.add(open.last().copied().unwrap_or_default(), 0, used);
    }
}

pub struct RegionAggregator {
    generation: u64,
    start_ns: u64,
    layout: CounterLayout,
    tree: RegionTree,
    readers: BTreeMap<BufferId, BufferReader>,
    timelines: Timelines,
    spans: SpanBuilder,

    /// What no present buffer holds: the totals of removed buffers, and threads' use before they joined.
    base_totals: MergedTotals,
    /// The totals and the counters as they were last reported. Frames carry only what has changed.
    reported_totals: MergedTotals,
    reported_counters: Vec<Counter>,
    unreported_suspensions: Vec<Suspension>,
    /// Pairs of a sample's number and a region that it was in.
    unreported_samples: Vec<(u64, u32)>,

    unattributed_samples: u64,
    has_folded_calls: bool,
    has_missed_threads: bool,
}

impl RegionAggregator {
    pub fn new(generation: u64, layout: CounterLayout, start_ns: u64) -> Self {
        Self {
            generation,
            start_ns,
            layout,
            tree: RegionTree::default(),
            readers: BTreeMap::new(),
            timelines: Timelines::default(),
            spans: SpanBuilder::default(),
            base_totals: MergedTotals::default(),
            reported_totals: MergedTotals::default(),
            reported_counters: Vec::new(),
            unreported_suspensions: Vec::new(),
            unreported_samples: Vec::new(),
            unattributed_samples: 0,
            has_folded_calls: false,
            has_missed_threads: false,
        }
    }

    /// Notes that some thread's regions are missing from the window.
    pub fn note_missed_thread(&mut self) {
        self.has_missed_threads = true;
    }

    /// Starts to measure a buffer. From now on its thread asks to join before it changes its stack, so the
    /// regions that are open there stay open until then.
    pub fn add_buffer(&mut self, registered: &RegisteredBuffer) {
        let buffer = &*registered.buffer;
        buffer.mode.store(self.generation, SeqCst);
        let counters = self.counters_for(registered);
        let now_ns = clock::monotonic_ns();
        let reader = BufferReader {
            baseline: Some(counters.read(now_ns)),
            counters,
            paths: HashMap::new(),
            next_node: ROOT,
            suspensions: SuspensionReader::new(buffer, &mut self.tree, now_ns),
            earlier_folded_calls: buffer.folded_calls.load(Relaxed),
            transitions_read: 0,
            last_transition_ns: now_ns,
            last_alive_ns: now_ns,
        };
        self.readers.insert(registered.id, reader);
    }

    /// Returns the counters of the buffer's thread, and opens them if no other buffer of that thread has.
    fn counters_for(&mut self, registered: &RegisteredBuffer) -> Arc<ThreadCounters> {
        let tid = Tid(registered.buffer.tid.load(SeqCst));
        match self.readers.values().find(|reader| reader.counters.tid == tid) {
            Some(reader) => Arc::clone(&reader.counters),
            None => Arc::new(self.layout.open(tid, registered.has_thread(tid))),
        }
    }

    /// Lets a buffer's thread keep its own totals from now on, and returns the reply with its counters.
    pub fn join(&mut self, registered: &RegisteredBuffer) -> Option<Reply> {
        // The buffer may have passed to another thread, and what is in its log belongs to the previous one.
        self.read_transitions(registered);
        let counters = self.counters_for(registered);
        let reader = self.readers.get_mut(&registered.id)?;
        let now_ns = clock::monotonic_ns();
        reader.add_use_before_joining(&mut self.base_totals, &registered.buffer, &mut self.tree, now_ns);
        (reader.baseline, reader.counters) = (None, counters);
        Some(reader.counters.join_reply(self.generation))
    }

    pub fn lend_members(&self, id: BufferId) -> Option<Reply> {
        self.readers.get(&id)?.counters.members_reply()
    }

    pub fn take_given_up_counters(&mut self) -> Vec<(usize, Missing)> {
        std::mem::take(&mut self.layout.given_up)
    }

    /// Keeps the totals of a buffer that is about to be dropped, and ends its open regions.
    pub fn remove_buffer(&mut self, registered: &RegisteredBuffer) {
        self.read_transitions(registered);
        let mut totals = std::mem::take(&mut self.base_totals);
        self.add_buffer_totals(&mut totals, registered, false);
        self.base_totals = totals;
        if let Some(reader) = self.readers.remove(&registered.id) {
            let time_ns = reader.last_alive_ns.max(reader.last_transition_ns);
            let end = PositionChange { time_ns, position: Position::Outside };
            self.record_positions(registered, reader.counters.tid, vec![end]);
        }
    }

    /// Adds all that a buffer has measured to `totals`. If its process is not alive, the wall time of its
    /// open regions ends when it was last seen.
    fn add_buffer_totals(
        &mut self,
        totals: &mut MergedTotals,
        registered: &RegisteredBuffer,
        is_alive: bool,
    ) {
        let (buffer, width) = (&*registered.buffer, self.layout.width());
        let Some(reader) = self.readers.get_mut(&registered.id) else { return };
        let has_totals = buffer.totals_generation.load(Acquire) == self.generation;
        if has_totals {
            reader.read_new_nodes(buffer, &mut self.tree, width);
        }
        if is_alive {
            reader.last_alive_ns = clock::monotonic_ns();
        }
        let until_ns = reader.last_alive_ns;

        if buffer.is_suspension_table() {
            reader.suspensions.update(buffer, &mut self.tree);
            reader.suspensions.add_to(totals, until_ns);
            self.has_folded_calls |= buffer.folded_calls.load(Relaxed) != reader.earlier_folded_calls;
            return;
        }

        let has_missed_window = buffer.missed_generation.load(Relaxed) == self.generation;
        self.has_missed_threads |= has_missed_window;
        if !has_missed_window {
            reader.add_use_before_joining(totals, buffer, &mut self.tree, until_ns);
        }
        for (node, path) in &reader.paths {
            totals.add(*path, buffer.calls(*node), buffer.amounts(*node, width));
        }
        if has_totals
            && !has_missed_window
            && let Some(pending) = buffer.pending_amounts(|| reader.counters.read(until_ns))
        {
            totals.add(reader.paths.get(&pending.node).copied().unwrap_or_default(), 0, pending.amounts);
        }
        self.has_folded_calls |= has_totals && buffer.folded_calls.load(Relaxed) > 0;
    }

    /// Reads what is new in a buffer's transition log into the timelines and the spans.
    pub fn read_transitions(&mut self, registered: &RegisteredBuffer) {
        let buffer = &*registered.buffer;
        let Some(reader) = self.readers.get_mut(&registered.id) else { return };
        let mut new = NewTransitions::default();
        if buffer.totals_generation.load(Acquire) == self.generation {
            new = buffer.read_transitions(&mut reader.transitions_read, clock::monotonic_ns);
            // The nodes are read after the transitions, so that every node that those name is known.
            reader.read_new_nodes(buffer, &mut self.tree, self.layout.width());
        }

        // The log does not tell where a thread is after a gap, or before it has joined.
        let unlogged_position = if new.has_gap || buffer.missed_generation.load(Relaxed) == self.generation {
            Some(Position::Unknown)
        } else if reader.baseline.is_some() {
            self.tree.resolve_open_regions(buffer).pop().map(Position::from)
        } else {
            None
        };
        let mut changes = Vec::with_capacity(new.transitions.len());
        if let Some(position) = unlogged_position {
            changes.push(PositionChange { time_ns: reader.last_transition_ns, position });
        }
        for transition in new.transitions {
            let position =
                reader.paths.get(&transition.node).map_or(Position::Unknown, |path| (*path).into());
            changes.push(PositionChange { time_ns: transition.time_ns, position });
            reader.last_transition_ns = transition.time_ns;
        }
        let tid = reader.counters.tid;
        self.record_positions(registered, tid, changes);
    }

    fn record_positions(&mut self, registered: &RegisteredBuffer, tid: Tid, changes: Vec<PositionChange>) {
        let stack = registered.id.0 as u32;
        for change in &changes {
            let start_ns = change.time_ns.saturating_sub(self.start_ns);
            let template =
                Span { pid: registered.process.pid, tid, stack_id: stack, start_ns, ..Span::default() };
            match change.position {
                Position::In(region) => self.spans.move_to(template, Some(region), self.tree.parents()),
                Position::Outside => self.spans.move_to(template, None, self.tree.parents()),
                Position::Unknown => self.spans.abandon_open(stack),
            }
        }
        self.timelines.extend(tid, registered.id, changes);
    }

    /// Finds the regions of `samples`, once the transitions of every buffer have been read. No sample from
    /// before `horizon_ns` may be passed to a later call.
    pub fn attribute_samples(&mut self, samples: &[RecordedSample], horizon_ns: u64) {
        for sample in samples {
            for position in self.timelines.positions_at(sample.tid, sample.time_ns) {
                match position {
                    Position::In(region) => self.unreported_samples.push((sample.number, region)),
                    Position::Unknown => self.unattributed_samples += 1,
                    Position::Outside => {}
                }
            }
        }
        self.timelines.discard_before(horizon_ns);
    }

    /// Returns the totals that have changed since the last call. [`Self::take_frames`] completes the result.
    pub fn read_totals<'a>(&mut self, buffers: impl Iterator<Item = &'a RegisteredBuffer>) -> Regions {
        let mut totals = self.base_totals.clone();
        for registered in buffers {
            self.add_buffer_totals(&mut totals, registered, true);
        }
        let mut changed = Regions::default();
        for (&region, sums) in &totals.0 {
            if self.reported_totals.0.get(&region) == Some(sums) {
                continue;
            }
            if sums.suspended != SuspendedTime::default() {
                let SuspendedTime { wall_ns, unobserved_ns } = sums.suspended;
                self.unreported_suspensions.push(Suspension { region, wall_ns, unobserved_ns });
            }
            let mut amounts = sums.amounts.clone();
            amounts.resize(self.layout.width(), 0);
            let readings = self.layout.counter_values(&amounts);
            changed.totals.push(RegionTotal { region, calls: sums.calls, wall_ns: amounts[0], readings });
        }
        self.reported_totals = totals;
        changed
    }

    /// Adds the new names and the attributed samples to the result of [`Self::read_totals`], and returns
    /// the recording frames for all that is new.
    pub fn take_frames(&mut self, mut regions: Regions) -> Vec<Frame> {
        regions.names = self.tree.take_new_names();
        regions.set_samples(self.unreported_samples.drain(..));
        if !self.tree.is_empty() && self.reported_counters != self.layout.counters {
            self.reported_counters.clone_from(&self.layout.counters);
            regions.counters = Some(self.layout.counters.clone());
        }
        let mut frames = Vec::new();
        if regions != Regions::default() {
            frames.push(Frame::Regions(regions));
        }
        if !self.unreported_suspensions.is_empty() {
            frames.push(Frame::Suspensions(std::mem::take(&mut self.unreported_suspensions)));
        }
        if let Some(spans) = self.spans.take(clock::monotonic_ns() - self.start_ns) {
            frames.push(Frame::Spans(spans));
        }
        frames
    }

    /// Describes what the window's regions lack.
    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        if self.has_folded_calls || self.tree.has_overflowed() {
            caveats.push(format!(
                "some regions are counted as part of their parents, and their reads of counters in read-bytes, \
                 past the limit of {MAX_PATHS} distinct paths in a thread, {MAX_REGIONS} in all, a depth of \
                 {MAX_DEPTH}, or {MAX_OPEN_RANGES} open ranges; keep numbers out of their names"
            ));
        }
        if self.has_missed_threads {
            caveats.push(format!(
                "the regions of some threads are missing: more than {MAX_BUFFERS} threads have regions, or one \
                 was out of descriptors or got no answer from the agent"
            ));
        }
        if self.reported_totals.0.values().any(|sums| sums.suspended.unobserved_ns > 0) {
            caveats.push(
                "regions whose `with` block awaits or yields have calls and wall time, but no counters, and only \
                 the samples of the regions inside them; put the block in a function, and use perftap.region as \
                 its decorator"
                    .into(),
            );
        }
        if self.unattributed_samples > 0 {
            caveats.push(format!(
                "{} samples are in no region, since regions changed faster than they could be followed",
                self.unattributed_samples
            ));
        }
        caveats
    }
}
