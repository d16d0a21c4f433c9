//! The regions of one window: a tree that joins all sheets' paths, and each path's totals.
//!
//! A thread tallies only between two of its own calls. What lies between the window's edges and a
//! thread's first and last call is added here, from the same counters. That clips a region to the window.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use perftap_common::clock;
use perftap_common::process::Tid;
use perftap_common::recording::frame::{Counter, Frame, RegionName, RegionTotal, Regions, Span, Suspension};

use super::buffer::{MAX_DEPTH, MAX_PATHS, Node, ROOT, Sheet};
use super::server::{Filed, MOST_SHEETS};
use super::spans::Calls;
use super::suspensions;
use super::thread_counters::Gauges;
pub use super::thread_counters::Panel;
use super::tracks::{Place, Tracks};
use crate::sources::cpu::Sampled;

/// For all threads of an agent together.
const MOST_REGIONS: usize = 16_384;

#[derive(Clone, Default, PartialEq)]
struct Total {
    calls: u64,
    amounts: Vec<u64>,
    /// The wall time on no stack, and the part of it that was not observed.
    suspended_ns: [u64; 2],
}

#[derive(Clone, Default)]
struct Totals(BTreeMap<u32, Total>);

impl Totals {
    fn add(&mut self, found: Found, calls: u64, amounts: impl IntoIterator<Item = u64>) {
        let Some(region) = found.region else { return };
        let total = self.0.entry(region).or_default();
        total.calls = total.calls.saturating_add(if found.is_folded { 0 } else { calls });
        for (place, amount) in amounts.into_iter().enumerate() {
            total.amounts.resize(total.amounts.len().max(place + 1), 0);
            total.amounts[place] = total.amounts[place].saturating_add(amount);
        }
    }

    fn add_suspended(&mut self, found: Found, calls: u64, times_ns: [u64; 2]) {
        let Some(region) = found.region.filter(|_| !found.is_folded && (calls, times_ns) != (0, [0; 2]))
        else {
            return;
        };
        let total = self.0.entry(region).or_default();
        total.calls = total.calls.saturating_add(calls);
        total.suspended_ns = [0, 1].map(|place| total.suspended_ns[place].saturating_add(times_ns[place]));
    }
}

/// Where a path's use is counted.
#[derive(Clone, Copy, Default)]
struct Found {
    region: Option<u32>,
    /// Past the limit, so that `region` is an ancestor's.
    is_folded: bool,
}

impl Found {
    fn place(self) -> Place {
        self.region.map_or(Place::Outside, Place::In)
    }
}

#[derive(Default)]
struct Tree {
    regions: HashMap<RegionName, u32>,
    parents: Vec<Option<u32>>,
    unwritten: Vec<RegionName>,
    is_full: bool,
}

impl Tree {
    fn child(&mut self, parent: Found, name: &[u8]) -> Found {
        let name = RegionName { parent: parent.region, name: String::from_utf8_lossy(name).into() };
        let count = self.regions.len();
        if parent.is_folded || (count == MOST_REGIONS && !self.regions.contains_key(&name)) {
            self.is_full = true;
            return Found { is_folded: true, ..parent };
        }
        let region = self.regions.entry(name).or_insert_with_key(|name| {
            self.unwritten.push(name.clone());
            self.parents.push(name.parent);
            count as u32
        });
        Found { region: Some(*region), is_folded: false }
    }

    /// Outermost first.
    fn open_on(&mut self, sheet: &Sheet) -> Vec<Found> {
        let descend = |found: &mut Found, name: Vec<u8>| {
            *found = self.child(*found, &name);
            Some(*found)
        };
        sheet.names().scan(Found::default(), descend).collect()
    }
}

/// What we know of one sheet in this window.
struct Followed {
    gauges: Arc<Gauges>,
    /// The reading at the window's start, until the thread joins and tallies for itself.
    baseline: Option<Vec<u64>>,
    nodes: HashMap<Node, Found>,
    next_node: Node,
    table: suspensions::Reader<Found>,
    /// A table goes on counting these from one window to the next.
    earlier_folded_calls: u64,
    steps_read: u64,
    last_step_ns: u64,
    /// When its process was last seen to have it.
    alive_ns: u64,
}

pub struct Survey {
    pub turn: u64,
    panel: Panel,
    tree: Tree,
    followed: BTreeMap<u64, Followed>,
    /// What no sheet that we follow holds.
    settled: Totals,
    written: Totals,
    written_counters: Vec<Counter>,
    unwritten_suspensions: Vec<Suspension>,
    start_ns: u64,
    tracks: Tracks,
    calls: Calls,
    placed: Vec<(u64, u32)>,
    unplaced_samples: u64,
    has_folded: bool,
    has_missed_threads: bool,
}

impl Survey {
    pub fn new(turn: u64, panel: Panel, start_ns: u64) -> Self {
        Self {
            turn,
            panel,
            tree: Tree::default(),
            followed: BTreeMap::new(),
            settled: Totals::default(),
            written: Totals::default(),
            written_counters: Vec::new(),
            unwritten_suspensions: Vec::new(),
            start_ns,
            tracks: Tracks::default(),
            calls: Calls::default(),
            placed: Vec::new(),
            unplaced_samples: 0,
            has_folded: false,
            has_missed_threads: false,
        }
    }

    pub fn note_missed_thread(&mut self) {
        self.has_missed_threads = true;
    }

    /// From here on the thread asks before it changes its sheet, so what is open there stays open.
    pub fn follow(&mut self, number: u64, filed: &Filed) {
        filed.sheet.signal.store(self.turn, SeqCst);
        let gauges = self.gauges_for(filed);
        let now_ns = clock::monotonic_ns();
        let followed = Followed {
            baseline: Some(gauges.read(now_ns)),
            gauges,
            nodes: HashMap::new(),
            next_node: ROOT,
            table: suspensions::Reader::new(&filed.sheet, now_ns, |parent, name| {
                self.tree.child(parent, name)
            }),
            earlier_folded_calls: filed.sheet.folded_calls.load(Relaxed),
            steps_read: 0,
            last_step_ns: now_ns,
            alive_ns: now_ns,
        };
        self.followed.insert(number, followed);
    }

    fn gauges_for(&mut self, filed: &Filed) -> Arc<Gauges> {
        let tid = Tid(filed.sheet.tid.load(SeqCst));
        let known =
            self.followed.values().find(|followed| followed.gauges.tid == tid).map(|f| Arc::clone(&f.gauges));
        known.unwrap_or_else(|| Arc::new(self.panel.open(tid, filed.has_thread(tid))))
    }

    /// Hands a thread its counters.
    pub fn join(&mut self, number: u64, filed: &Filed) -> Option<(Vec<u64>, Vec<RawFd>)> {
        // The sheet may have passed to another thread.
        self.read_steps(number, filed);
        let gauges = self.gauges_for(filed);
        let followed = self.followed.get_mut(&number)?;
        add_head(&mut self.settled, &mut self.tree, followed, &filed.sheet, clock::monotonic_ns());
        (followed.baseline, followed.gauges) = (None, gauges);
        let (groups, leaders) = followed.gauges.grant();
        Some(([&[self.turn], &groups[..]].concat(), leaders))
    }

    /// For a sheet whose process has ended, or become another program.
    pub fn settle(&mut self, number: u64, filed: &Filed) {
        self.read_steps(number, filed);
        let mut settled = std::mem::take(&mut self.settled);
        self.has_folded |= self.add_sheet(&mut settled, number, filed, false) > 0;
        self.settled = settled;
        if let Some(followed) = self.followed.remove(&number) {
            self.add_steps(
                number,
                filed,
                followed.gauges.tid,
                vec![(followed.alive_ns.max(followed.last_step_ns), Place::Outside)],
            );
        }
    }

    /// Returns how many of its calls were past a limit.
    fn add_sheet(&mut self, totals: &mut Totals, number: u64, filed: &Filed, is_alive: bool) -> u64 {
        let (sheet, width) = (&*filed.sheet, self.panel.width());
        let is_tallied = self.read_nodes(number, sheet);
        let Some(followed) = self.followed.get_mut(&number) else { return 0 };
        if is_alive {
            followed.alive_ns = clock::monotonic_ns();
        }
        if sheet.is_table() {
            followed.table.update(sheet, |parent, name| self.tree.child(parent, name));
            for (found, calls, times_ns) in followed.table.totals(followed.alive_ns) {
                totals.add_suspended(found, calls, times_ns);
            }
            return sheet.folded_calls.load(Relaxed).wrapping_sub(followed.earlier_folded_calls);
        }
        let has_missed = sheet.missed_turn.load(Relaxed) == self.turn;
        self.has_missed_threads |= has_missed;
        if !has_missed {
            add_head(totals, &mut self.tree, followed, sheet, followed.alive_ns);
        }
        for (node, found) in &followed.nodes {
            let (calls, amounts) = sheet.tally(*node, width);
            totals.add(*found, calls, amounts);
        }
        if is_tallied
            && !has_missed
            && let Some((node, amounts)) = sheet.untallied(|| followed.gauges.read(followed.alive_ns))
        {
            totals.add(followed.nodes.get(&node).copied().unwrap_or_default(), 0, amounts);
        }
        if is_tallied { sheet.folded_calls.load(Relaxed) } else { 0 }
    }

    /// Learns the sheet's new paths. Returns whether the thread tallies this window.
    fn read_nodes(&mut self, number: u64, sheet: &Sheet) -> bool {
        let is_tallied = sheet.tallied_turn.load(Acquire) == self.turn;
        let Some(followed) = self.followed.get_mut(&number).filter(|_| is_tallied) else { return false };
        while let Some(listed) = sheet.node(followed.next_node, self.panel.width()) {
            let node = std::mem::replace(&mut followed.next_node, listed.next);
            let parent = followed.nodes.get(&listed.parent).copied();
            followed
                .nodes
                .insert(node, parent.map(|parent| self.tree.child(parent, &listed.name)).unwrap_or_default());
        }
        true
    }

    fn read_steps(&mut self, number: u64, filed: &Filed) {
        let sheet = &*filed.sheet;
        let Some(followed) = self.followed.get_mut(&number) else { return };
        let is_tallied = sheet.tallied_turn.load(Acquire) == self.turn;
        let (steps, is_cut) = if is_tallied {
            sheet.steps(&mut followed.steps_read, clock::monotonic_ns)
        } else {
            Default::default()
        };
        // After the steps, so that we know every node that they name.
        self.read_nodes(number, sheet);
        let Some(followed) = self.followed.get_mut(&number) else {
            return;
        };
        let before = match &followed.baseline {
            _ if is_cut || sheet.missed_turn.load(Relaxed) == self.turn => Some(Place::Unknown),
            Some(_) => self.tree.open_on(sheet).pop().map(Found::place),
            None => None,
        };
        let before = before.map(|place| (followed.last_step_ns, place));
        followed.last_step_ns = steps.last().map_or(followed.last_step_ns, |(time_ns, _)| *time_ns);
        let place = |node| followed.nodes.get(&node).map_or(Place::Unknown, |found| found.place());
        let steps = steps.into_iter().map(|(time_ns, node)| (time_ns, place(node)));
        let (tid, steps) = (followed.gauges.tid, before.into_iter().chain(steps).collect());
        self.add_steps(number, filed, tid, steps);
    }

    fn add_steps(&mut self, number: u64, filed: &Filed, tid: Tid, steps: Vec<(u64, Place)>) {
        let lane = Span { pid: filed.process.pid, tid, lane: number as u32, ..Span::default() };
        for (time_ns, place) in &steps {
            let at = Span { start_ns: time_ns.saturating_sub(self.start_ns), ..lane };
            match place {
                Place::In(region) => self.calls.step(at, Some(*region), &self.tree.parents),
                Place::Outside => self.calls.step(at, None, &self.tree.parents),
                Place::Unknown => self.calls.forget(lane.lane),
            }
        }
        self.tracks.extend(tid, number, steps);
    }

    /// `samples` are all that are left of those up to `horizon_ns`.
    pub fn place(&mut self, sheets: &BTreeMap<u64, Filed>, samples: &[Sampled], horizon_ns: u64) {
        sheets.iter().for_each(|(number, filed)| self.read_steps(*number, filed));
        for sample in samples {
            for place in self.tracks.places(sample.tid, sample.time_ns) {
                match place {
                    Place::In(region) => self.placed.push((sample.number, region)),
                    Place::Unknown => self.unplaced_samples += 1,
                    Place::Outside => {}
                }
            }
        }
        self.tracks.forget_until(horizon_ns);
    }

    /// What has changed since the last call, but for the samples' regions.
    pub fn read(&mut self, sheets: &BTreeMap<u64, Filed>) -> Regions {
        let mut totals = self.settled.clone();
        for (number, filed) in sheets {
            self.has_folded |= self.add_sheet(&mut totals, *number, filed, true) > 0;
        }
        let changed = totals.0.iter().filter(|(region, total)| self.written.0.get(region) != Some(total));
        for (region, total) in changed.clone().filter(|(_, total)| total.suspended_ns != [0; 2]) {
            let [wall_ns, unobserved_ns] = total.suspended_ns;
            self.unwritten_suspensions.push(Suspension { region: *region, wall_ns, unobserved_ns });
        }
        let total = |(region, total): (&u32, &Total)| {
            let mut amounts = total.amounts.clone();
            amounts.resize(self.panel.width(), 0);
            RegionTotal {
                region: *region,
                calls: total.calls,
                wall_ns: amounts[0],
                readings: self.panel.readings(&amounts),
            }
        };
        let regions = Regions { totals: changed.map(total).collect(), ..Regions::default() };
        self.written = totals;
        regions
    }

    /// Completes what [`Survey::read`] gave, once the samples that go with it are placed.
    pub fn frames(&mut self, mut regions: Regions) -> Vec<Frame> {
        regions.names = std::mem::take(&mut self.tree.unwritten);
        regions.set_samples(self.placed.drain(..));
        if !self.tree.regions.is_empty() && self.written_counters != self.panel.counters {
            self.written_counters.clone_from(&self.panel.counters);
            regions.counters = Some(self.panel.counters.clone());
        }
        let spans = self.calls.take(clock::monotonic_ns() - self.start_ns).map(Frame::Spans);
        let regions = (regions != Regions::default()).then_some(Frame::Regions(regions));
        let suspensions = std::mem::take(&mut self.unwritten_suspensions);
        let suspensions = (!suspensions.is_empty()).then_some(Frame::Suspensions(suspensions));
        [regions, suspensions, spans].into_iter().flatten().collect()
    }

    pub fn caveats(&self) -> Vec<String> {
        let caveats = [
            (self.has_folded || self.tree.is_full).then(|| {
                format!(
                    "some regions are counted as part of their parents, and their reads of counters in read-bytes, \
                     past the limit of {MAX_PATHS} distinct paths in a thread, {MOST_REGIONS} in all, a depth of \
                     {MAX_DEPTH}, or 512 open ranges; keep numbers out of their names"
                )
            }),
            self.has_missed_threads.then(|| {
                format!(
                    "the regions of some threads are missing: more than {MOST_SHEETS} threads have regions, or one was out \
                     of descriptors or got no answer from the agent"
                )
            }),
            self.written.0.values().any(|total| total.suspended_ns[1] > 0).then(|| {
                "regions whose `with` block awaits or yields have calls and wall time, but no counters, and only \
                 the samples of the regions inside them; put the block in a function, and use perftap.region as \
                 its decorator"
                    .into()
            }),
            (self.unplaced_samples > 0).then(|| {
                format!("{} samples are in no region, since regions changed faster than they could be followed", self.unplaced_samples)
            }),
        ];
        caveats.into_iter().flatten().collect()
    }
}

/// Adds what a thread that has not joined has used, in the regions that it had open at the start.
fn add_head(totals: &mut Totals, tree: &mut Tree, followed: &Followed, sheet: &Sheet, until_ns: u64) {
    let Some(baseline) = &followed.baseline else { return };
    let open = tree.open_on(sheet);
    open.iter().for_each(|found| totals.add(*found, 1, []));
    let used =
        followed.gauges.read(until_ns).into_iter().zip(baseline).map(|(now, then)| now.saturating_sub(*then));
    totals.add(open.last().copied().unwrap_or_default(), 0, used);
}
