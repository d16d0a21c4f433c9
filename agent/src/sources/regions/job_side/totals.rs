//! Keeps a region stack's totals during a window.
//!
//! Whenever a thread enters or leaves a region, it reads its counters once, and charges what they have
//! gained to the region that it was in. If this bookkeeping may itself have caused page faults, the
//! thread reads them again and charges the difference to no region.

use std::collections::HashMap;
use std::os::fd::AsFd;

use perftap_common::clock;

use crate::kernel::counter_page::CounterPage;
use crate::kernel::group;
use crate::kernel::job_table::JobTableEvent;
use crate::sources::regions::shared::buffer::{
    MAX_DEPTH, MAX_PATHS, MAX_WIDTH, NodeOffset, ROOT, RegionBuffer,
};
use crate::sources::regions::shared::name::MAX_NAME_BYTES;
use crate::sources::regions::shared::protocol::Message;

/// A thread maps its counters' pages only after this many readings in a window. Each page is locked
/// memory, and mapping them takes as long as some hundred readings do.
const READINGS_BEFORE_MAPPING: u64 = 256;

/// The counters that the agent gives to a thread which joins a window.
pub struct WindowCounters {
    pub generation: u64,
    groups: Vec<CounterGroup>,
    /// The index of a group that can be read in user space, until the thread has tried to map it.
    mappable_group: Option<usize>,
}

struct CounterGroup {
    /// The number of words that the group has in a reading.
    width: usize,
    /// This is `None` if the agent could not open the group, which then reads as zeros.
    leader: Option<JobTableEvent>,
    /// The page of each member, or nothing if the group is read through its leader.
    pages: Vec<CounterPage>,
}

impl CounterGroup {
    /// Fills the group's words of a reading. Returns false if the leader's number is no longer the group's.
    /// `is_proven` says that the previous reading is recent enough to vouch for the numbers that it used.
    fn read(&self, words: &mut [u64], is_proven: bool) -> bool {
        let Some(leader) = &self.leader else { return true };
        let has_pages = !self.pages.is_empty();
        if has_pages && self.read_pages(words).is_some() {
            return true;
        }
        ((is_proven && !has_pages) || leader.is_marked()) && group::read_in_job(leader, words)
    }

    fn read_pages(&self, words: &mut [u64]) -> Option<()> {
        let [enabled_ns, running_ns, values @ ..] = words else { return None };
        for (value, page) in values.iter_mut().zip(&self.pages) {
            let count = page.read()?;
            (*value, *enabled_ns, *running_ns) = (count.value, count.enabled_ns, count.running_ns);
        }
        Some(())
    }
}

impl WindowCounters {
    /// Decodes the reply to a request to join. Returns `None` if it is a refusal, or malformed.
    pub fn from_reply(reply: Message) -> Option<Self> {
        let (generation, group_words) = reply.words.split_first()?;
        let mut leaders = reply.descriptors.into_iter();
        let (groups, rest) = group_words.as_chunks();
        let mappable_group = rest.first().map(|index| *index as usize);
        let mut counters = Self { generation: *generation, groups: Vec::new(), mappable_group };
        for [width, event_id] in groups {
            let width = usize::try_from(*width)
                .ok()
                .filter(|width| (group::TIME_WORDS..MAX_WIDTH).contains(width))?;
            let leader = if *event_id == 0 { None } else { Some(JobTableEvent::new(leaders.next()?)?) };
            counters.groups.push(CounterGroup { width, leader, pages: Vec::new() });
        }
        (counters.width() <= MAX_WIDTH).then_some(counters)
    }

    fn width(&self) -> usize {
        1 + self.groups.iter().map(|group| group.width).sum::<usize>()
    }

    fn leaders(&self) -> impl Iterator<Item = &JobTableEvent> {
        self.groups.iter().filter_map(|group| group.leader.as_ref())
    }

    fn event_ids(&self) -> Vec<u64> {
        self.leaders().map(|leader| leader.id).collect()
    }
}

/// The thread's private index of one node of its buffer's path tree.
struct IndexedPath {
    node: NodeOffset,
    /// The index in [`WindowTotals::paths`] of each child, by name.
    children: HashMap<Box<[u8]>, usize>,
}

pub struct WindowTotals {
    counters: WindowCounters,
    /// The ids of the groups that the buffer's last reading came from.
    event_ids: Vec<u64>,
    /// Every path that has a node. The first is the root.
    paths: Vec<IndexedPath>,
    /// The indexes in `paths` of the root, and of each open region that is within the limits.
    open_paths: Vec<usize>,
    /// The latest reading, whose first word is its time.
    reading: Vec<u64>,
    /// A time that is shorter than any system call takes on this machine.
    min_syscall_ns: u64,
    readings_taken: u64,
}

impl WindowTotals {
    /// Starts the totals of a window. For the regions that are open already, the agent has counted the
    /// calls and what they have used so far.
    pub fn begin(buffer: &RegionBuffer, counters: WindowCounters) -> Self {
        buffer.reset_totals(counters.width());
        let mut totals = Self {
            reading: vec![0; counters.width()],
            event_ids: counters.event_ids(),
            counters,
            paths: vec![IndexedPath { node: ROOT, children: HashMap::new() }],
            open_paths: vec![0],
            min_syscall_ns: 0,
            readings_taken: 0,
        };
        for name in buffer.open_names() {
            let Some(path) = totals.find_or_add_child(buffer, &name) else { break };
            totals.open_paths.push(path);
        }
        totals.take_baseline(buffer);
        totals
    }

    pub fn close_counters(&mut self) {
        self.counters.groups.clear();
    }

    /// Continues with new descriptors. If they are of the same groups as the old ones, nothing that those
    /// have counted meanwhile is lost.
    pub fn replace_counters(&mut self, buffer: &RegionBuffer, counters: WindowCounters) {
        let event_ids = counters.event_ids();
        self.counters = counters;
        if event_ids != self.event_ids {
            self.event_ids = event_ids;
            self.take_baseline(buffer);
        }
    }

    fn take_baseline(&mut self, buffer: &RegionBuffer) {
        let time_syscall = |leader: &JobTableEvent| {
            let began_ns = clock::monotonic_ns();
            leader.is_marked();
            clock::monotonic_ns() - began_ns
        };
        let syscall_times = self.counters.leaders().flat_map(|leader| [leader; 3]).map(time_syscall);
        self.min_syscall_ns = syscall_times.min().unwrap_or(0) / 2;
        // The buffer is written before the reading too, so that its page faults are not counted.
        buffer.log_transition(self.current_node(), clock::monotonic_ns());
        buffer.switch_node(None, self.current_node(), &self.reading);
        self.read_counters();
        buffer.switch_node(None, self.current_node(), &self.reading);
    }

    /// Takes a reading. Returns false if a descriptor no longer refers to its group.
    ///
    /// The job may have closed a descriptor and reused its number, and a read would then take data from
    /// the job's file. So each number is checked first. A successful read proves the same, and that proof
    /// holds until there has been time for a system call.
    pub fn read_counters(&mut self) -> bool {
        let is_proven = clock::monotonic_ns() - self.reading[0] < self.min_syscall_ns;
        let mut rest = &mut self.reading[1..];
        for group in &self.counters.groups {
            if rest.split_off_mut(..group.width).is_some_and(|words| !group.read(words, is_proven)) {
                self.reading[0] = 0;
                return false;
            }
        }
        self.reading[0] = clock::monotonic_ns();
        self.readings_taken += 1;
        true
    }

    /// Returns whether the thread reads its counters often enough to map their pages, and has not tried to.
    pub fn wants_pages(&self) -> bool {
        self.counters.mappable_group.is_some() && self.readings_taken >= READINGS_BEFORE_MAPPING
    }

    /// Maps the pages of the members in `reply`, or none of them. All that the thread has used since its
    /// latest reading is charged to no region.
    pub fn map_pages(&mut self, buffer: &RegionBuffer, reply: Option<Message>) {
        let index = self.counters.mappable_group.take();
        if let Some(group) = index.and_then(|index| self.counters.groups.get_mut(index))
            && let Some(Message { words, descriptors, .. }) = reply
            && group.leader.as_ref().is_some_and(|leader| words == [leader.id])
            && descriptors.len() == group.width - group::TIME_WORDS
        {
            let pages: Option<_> =
                descriptors.iter().map(|member| CounterPage::map(member.as_fd())).collect();
            group.pages = pages.unwrap_or_default();
        }
        self.skip_own_use(buffer);
    }

    /// Enters a region as of the latest reading, and returns its token.
    pub fn enter(&mut self, buffer: &RegionBuffer, name: &[u8], is_new_call: bool) -> u64 {
        let (from, known_paths) = (self.current_node(), self.paths.len());
        // A region inside one that is past a limit is past the limit too.
        let is_within_limits = buffer.depth() < self.open_paths.len().min(MAX_DEPTH);
        if is_within_limits
            && let Some(path) = self.find_or_add_child(buffer, &name[..name.len().min(MAX_NAME_BYTES)])
        {
            self.open_paths.push(path);
            if is_new_call {
                buffer.count_call(self.current_node());
            }
        } else {
            buffer.count_folded_call();
        }
        let token = buffer.push(name);
        self.record_transition(buffer, from, self.paths.len() > known_paths);
        token
    }

    /// Leaves all regions but the outermost `depth`, as of the latest reading.
    pub fn leave_to(&mut self, buffer: &RegionBuffer, depth: usize) {
        let from = self.current_node();
        self.open_paths.truncate(depth + 1);
        self.record_transition(buffer, from, false);
    }

    fn current_node(&self) -> NodeOffset {
        self.open_paths.last().map_or(ROOT, |path| self.paths[*path].node)
    }

    /// Returns the index of the path that `name` has inside the current region, or `None` past the limit.
    fn find_or_add_child(&mut self, buffer: &RegionBuffer, name: &[u8]) -> Option<usize> {
        let (parent, new_path) = (*self.open_paths.last()?, self.paths.len());
        if let Some(known) = self.paths[parent].children.get(name) {
            return Some(*known);
        }
        if new_path > MAX_PATHS {
            return None;
        }
        let node = buffer.add_node(self.current_node(), name, self.reading.len())?;
        self.paths[parent].children.insert(name.into(), new_path);
        self.paths.push(IndexedPath { node, children: HashMap::new() });
        Some(new_path)
    }

    fn record_transition(&mut self, buffer: &RegionBuffer, from: NodeOffset, has_allocated: bool) {
        let (to, time_ns) = (self.current_node(), self.reading[0]);
        buffer.switch_node(Some(from), to, &self.reading);
        let has_touched_new_page = to != from && buffer.log_transition(to, time_ns);
        if has_allocated || has_touched_new_page {
            self.skip_own_use(buffer);
        }
    }

    /// Charges what the counters have gained since the latest reading to no region.
    fn skip_own_use(&mut self, buffer: &RegionBuffer) {
        let time_ns = self.reading[0];
        if time_ns != 0 && self.read_counters() {
            // No wall time is dropped, so that the children's never exceeds their parent's.
            self.reading[0] = time_ns;
            buffer.switch_node(None, self.current_node(), &self.reading);
        }
    }
}
