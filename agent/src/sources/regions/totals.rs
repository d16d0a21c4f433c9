//! What a thread does at the edge of a region while a window is open.
//!
//! It reads its counters once, and charges what they have gained to the region that it was in. Where
//! its own work may have cost page faults it reads them again, and charges the difference to nobody.

use std::collections::HashMap;

use perftap_common::clock;

use super::buffer::{self, MAX_DEPTH, MAX_NAME_BYTES, MAX_PATHS, MAX_WIDTH, Node, ROOT, Sheet};
use super::wire::Message;
use crate::kernel::group;
use crate::kernel::held::Held;

/// The agent's answer to a thread that joins a window.
pub struct Grant {
    pub turn: u64,
    /// Each group's width, and its leader unless it could not be opened.
    groups: Vec<(usize, Option<Held>)>,
}

impl Grant {
    pub fn of(answer: Message) -> Option<Self> {
        let (turn, groups) = answer.words.split_first()?;
        let mut leaders = answer.descriptors.into_iter();
        let group = |[width, id]: &[u64; 2]| {
            let width =
                usize::try_from(*width).ok().filter(|width| (group::TIMES..MAX_WIDTH).contains(width))?;
            Some((width, if *id == 0 { None } else { Some(Held::new(leaders.next()?)?) }))
        };
        let groups = groups.as_chunks().0.iter().map(group).collect::<Option<_>>()?;
        Some(Self { turn: *turn, groups }).filter(|grant| grant.width() <= MAX_WIDTH)
    }

    fn width(&self) -> usize {
        1 + self.groups.iter().map(|(width, _)| width).sum::<usize>()
    }

    fn leaders(&self) -> impl Iterator<Item = &Held> {
        self.groups.iter().flat_map(|(_, leader)| leader)
    }

    fn ids(&self) -> Vec<u64> {
        self.leaders().map(|leader| leader.id).collect()
    }
}

struct Path {
    node: Node,
    children: HashMap<Box<[u8]>, usize>,
}

pub struct Tally {
    grant: Grant,
    /// Those of the groups that [`Sheet::step`] has last seen.
    ids: Vec<u64>,
    paths: Vec<Path>,
    /// The root, and the path of each open region that is within the limits.
    open: Vec<usize>,
    /// The latest reading: the time, and then the groups'.
    now: Vec<u64>,
    /// Less than any system call takes here.
    quickest_call_ns: u64,
}

impl Tally {
    /// The agent has counted the calls of the regions that are open already, and their use so far.
    pub fn begin(sheet: &Sheet, grant: Grant) -> Self {
        sheet.begin_tallies(grant.width());
        let paths = vec![Path { node: ROOT, children: HashMap::new() }];
        let mut tally = Self {
            now: vec![0; grant.width()],
            ids: grant.ids(),
            grant,
            paths,
            open: vec![0],
            quickest_call_ns: 0,
        };
        for name in sheet.names() {
            let Some((path, _)) = tally.child(sheet, &name) else { break };
            tally.open.push(path);
        }
        tally.start_counting(sheet);
        tally
    }

    pub fn let_go(&mut self) {
        self.grant.groups.clear();
    }

    /// If the groups are the same as before, nothing that they have counted meanwhile is lost.
    pub fn renew(&mut self, sheet: &Sheet, grant: Grant) {
        self.grant = grant;
        if std::mem::replace(&mut self.ids, self.grant.ids()) != self.ids {
            self.start_counting(sheet);
        }
    }

    fn start_counting(&mut self, sheet: &Sheet) {
        let time_a_call = |leader: &Held| {
            let began_ns = clock::monotonic_ns();
            leader.is_marked();
            clock::monotonic_ns() - began_ns
        };
        let calls = self.grant.leaders().flat_map(|leader| [leader; 3]).map(time_a_call);
        self.quickest_call_ns = calls.min().unwrap_or(0) / 2;
        sheet.log(self.current(), clock::monotonic_ns());
        sheet.step(None, self.current(), &self.now);
        self.read();
        sheet.step(None, self.current(), &self.now);
    }

    /// False if a descriptor is no longer ours.
    ///
    /// A read would take data from a file that has been given the same number, so the number is
    /// checked first. Each read also proves it ours, and that holds until there has been time for
    /// a system call.
    pub fn read(&mut self) -> bool {
        let is_proven = clock::monotonic_ns() - self.now[0] < self.quickest_call_ns;
        let mut rest = &mut self.now[1..];
        for (width, leader) in &self.grant.groups {
            let (Some(reading), Some(leader)) = (rest.split_off_mut(..*width), leader) else { continue };
            if !((is_proven || leader.is_marked()) && group::read(leader.number(), leader.id, reading)) {
                self.now[0] = 0;
                return false;
            }
        }
        self.now[0] = clock::monotonic_ns();
        true
    }

    /// After [`Tally::read`]. Returns the region's token.
    pub fn enter(&mut self, sheet: &Sheet, name: &[u8], is_new_call: bool) -> u64 {
        let from = self.current();
        let is_followed = sheet.depth() < self.open.len().min(MAX_DEPTH);
        let child = is_followed.then(|| self.child(sheet, &name[..name.len().min(MAX_NAME_BYTES)])).flatten();
        match child {
            Some((path, _)) => {
                self.open.push(path);
                if is_new_call {
                    sheet.count_call(self.current());
                }
            }
            None => buffer::add(&sheet.folded_calls, 1),
        }
        let token = sheet.push(name);
        self.step(sheet, from, child.is_some_and(|(_, is_new)| is_new));
        token
    }

    /// After [`Tally::read`].
    pub fn leave_to(&mut self, sheet: &Sheet, depth: usize) {
        let from = self.current();
        self.open.truncate(depth + 1);
        self.step(sheet, from, false);
    }

    fn current(&self) -> Node {
        self.open.last().map_or(ROOT, |path| self.paths[*path].node)
    }

    /// The path of `name` in the current region, and whether it is new. `None` past the limit.
    fn child(&mut self, sheet: &Sheet, name: &[u8]) -> Option<(usize, bool)> {
        let (parent, new) = (*self.open.last()?, self.paths.len());
        if let Some(known) = self.paths[parent].children.get(name) {
            return Some((*known, false));
        }
        let node = (new <= MAX_PATHS).then(|| sheet.add_node(self.current(), name, self.now.len()))??;
        self.paths[parent].children.insert(name.into(), new);
        self.paths.push(Path { node, children: HashMap::new() });
        Some((new, true))
    }

    fn step(&mut self, sheet: &Sheet, from: Node, has_allocated: bool) {
        let (to, time_ns) = (self.current(), self.now[0]);
        sheet.step(Some(from), to, &self.now);
        let has_new_page = to != from && sheet.log(to, time_ns);
        if (has_allocated || has_new_page) && self.read() {
            // Wall time goes on, so that the children's never exceeds what their parent has had.
            self.now[0] = time_ns;
            sheet.step(None, to, &self.now);
        }
    }
}
