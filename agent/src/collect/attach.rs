//! Opens a plan's events on every thread of a tree.
//!
//! An event is inherited by threads that are born later, but not by those that exist. A thread born
//! while we work may or may not have inherited, and nothing tells which. So we list, open and list
//! again, and start over if anyone is new.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use perftap_common::event::Code;
use perftap_common::process::{Pid, ProcessId, Stat, Tid};
use perftap_common::recording::frame::{Missing, MissingStatus};

use super::plan::Plan;
use super::shelf::{Role, Shelf};
use super::streams::{Kind, Streams};
use super::tree::{Listing, Tree, read_thread_stat};
use crate::guest::THREAD_NAME;
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{Kernel, attr};

/// For how long we start over before we go on and say what may be missing.
const PATIENCE: Duration = Duration::from_millis(500);

/// Each costs the kernel over a kilobyte, and every new thread a copy of its creator's.
const MOST_STREAM_EVENTS: usize = 65_536;

/// A thread that was there at the start.
#[derive(Clone, Debug)]
pub struct Founder {
    pub pid: Pid,
    pub tid: Tid,
    pub stat: Stat,
}

pub struct Attached {
    pub listing: Listing,
    pub founders: Vec<Founder>,
    pub shelf: Shelf,
    /// Threads that came while the events were being opened.
    latecomers: usize,
    /// Founders that have counters but no sampler or tracker.
    unwatched: usize,
    refused: BTreeSet<Pid>,
    failures: HashMap<Part, Errno>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Part {
    Counter(usize),
    Streams,
}

pub struct Attacher<'a> {
    pub kernel: &'static dyn Kernel,
    pub tree: &'a Tree,
    pub roots: &'a [ProcessId],
    pub plan: &'a Plan,
    pub streams: &'a mut Streams,
}

impl Attacher<'_> {
    pub fn attach(mut self, mut listing: Listing) -> Attached {
        let began = Instant::now();
        // Kept between attempts, to make each as short as can be.
        let mut stats = HashMap::new();
        loop {
            let mut attached = self.attempt(listing, &mut stats);
            self.streams.discard(|kind| kind == Kind::Tracker);
            listing = self.tree.list(self.kernel, self.roots);
            let known: HashSet<_> = attached.listing.threads().collect();
            let new = listing.threads().filter(|thread| !known.contains(thread));
            attached.latecomers = new.filter(|thread| self.founder(*thread, &mut stats).is_some()).count();
            if attached.latecomers == 0 || began.elapsed() > PATIENCE {
                return attached;
            }
            drop(attached);
            listing = self.tree.list(self.kernel, self.roots);
        }
    }

    /// `None` for a thread that has ended, or is an agent's.
    fn founder(&self, (pid, tid): (Pid, Tid), stats: &mut HashMap<Tid, Option<Stat>>) -> Option<Founder> {
        let stat = stats.entry(tid).or_insert_with(|| read_thread_stat(self.kernel, pid, tid)).clone()?;
        (stat.name != THREAD_NAME && !matches!(stat.state, 'Z' | 'X')).then_some(Founder { pid, tid, stat })
    }

    fn attempt(&mut self, listing: Listing, stats: &mut HashMap<Tid, Option<Stat>>) -> Attached {
        let mut founders: Vec<Founder> =
            listing.threads().filter_map(|thread| self.founder(thread, stats)).collect();
        // If not all can be sampled, those that have worked the most come first.
        founders
            .sort_by_key(|founder| std::cmp::Reverse(founder.stat.user_ticks + founder.stat.system_ticks));
        let streams = self.streams.iter().len();
        let shelf = Shelf::new(self.kernel, streams + self.plan.trials.len());
        let counters = self
            .plan
            .counters
            .iter()
            .flat_map(|planned| &planned.opener)
            .flat_map(|opener| opener.on(None))
            .count();
        let room_for_streams =
            shelf.capacity().saturating_sub(counters * founders.len()).min(MOST_STREAM_EVENTS);
        let watched = room_for_streams.checked_div(streams).unwrap_or(usize::MAX).min(founders.len());
        let mut attached = Attached {
            listing,
            unwatched: founders.len() - watched,
            founders,
            shelf,
            latecomers: 0,
            refused: BTreeSet::new(),
            failures: HashMap::new(),
        };
        for thread in 0..attached.founders.len() {
            self.open_thread(&mut attached, thread, thread < watched);
            // Nobody drains yet, and a ring that filled now would report losses from before the window.
            self.streams.discard(|_| true);
        }
        attached
    }

    fn open_thread(&self, attached: &mut Attached, thread: usize, with_streams: bool) {
        let Founder { pid, tid, .. } = attached.founders[thread];
        let mut keep = |part: Part, role: Role, event: nix::Result<OwnedFd>| {
            match event.and_then(|event| attached.shelf.put(role, event)) {
                // A thread that has ended does nothing in the window.
                Ok(()) | Err(Errno::ESRCH) => {}
                Err(Errno::EACCES | Errno::EPERM) if pid != self.tree.root.pid => {
                    _ = attached.refused.insert(pid)
                }
                Err(errno) => _ = attached.failures.entry(part).or_insert(errno),
            }
        };
        for (counter, event) in self.plan.open_counters(self.kernel, tid, None) {
            keep(Part::Counter(counter), Role::Counter((thread, counter)), event);
        }
        let tracker = attr::tracker(self.plan.needs_profiler(), self.plan.needs_switch_records());
        for stream in self.streams.iter().filter(|_| with_streams) {
            let attr = match self.plan.samplers().find(|(kind, _)| *kind == stream.kind) {
                Some((_, sampler)) => sampler.on(Some(stream.cpu)).next(),
                None => Some(&tracker),
            };
            let Some(attr) = attr else { continue };
            let event = self.kernel.open_event(attr, tid, Some(stream.cpu));
            keep(
                Part::Streams,
                Role::of(stream.kind),
                event.and_then(|event| self.kernel.redirect(event.as_fd(), stream.fd()).map(|()| event)),
            );
        }
    }
}

impl Attached {
    /// Whether every thread has all its events.
    pub fn is_whole(&self) -> bool {
        self.latecomers + self.unwatched + self.refused.len() + self.failures.len() == 0
    }

    /// Writes what could not be opened into the plan. A sum that lacks some threads would be a
    /// wrong number, so such a counter is withdrawn whole.
    pub fn report_to(&self, kernel: &dyn Kernel, plan: &mut Plan) {
        let explain = |part, code| {
            self.failures.get(&part).map(|e| explain::refusal(kernel, *e, code, Attempt::JobThread))
        };
        for (counter, planned) in plan.counters.iter_mut().enumerate() {
            if let Some(missing) = explain(Part::Counter(counter), planned.code) {
                planned.counter.source = Err(missing);
            }
        }
        if let Some(missing) =
            explain(Part::Streams, plan.sampler.as_ref().map_or(Code::DUMMY, |sampler| sampler.code))
        {
            plan.lose_streams(&missing);
        } else if self.unwatched > 0 {
            let why = format!(
                "{} of {} threads, the least busy so far, were not watched, since each needs descriptors on every \
                 CPU; raise `ulimit -n` before launching, or bind the job to fewer CPUs",
                self.unwatched,
                self.founders.len()
            );
            plan.lose_switch_records(&Missing { status: MissingStatus::NotCounted, why: why.clone() });
            plan.caveats.extend(plan.sampler.as_ref().map(|_| format!("samples are missing: {why}")));
        }
        if self.latecomers > 0 {
            plan.caveats.push(format!(
                "the job kept starting threads while the window opened; up to {} of them may not be measured",
                self.latecomers
            ));
        }
        if !self.refused.is_empty() {
            let pids: Vec<String> = self.refused.iter().take(8).map(Pid::to_string).collect();
            let why = explain::refusal(kernel, Errno::EACCES, Code::DUMMY, Attempt::JobThread).why;
            plan.caveats.push(format!(
                "{} processes were not measured (pid {}): {why}",
                self.refused.len(),
                pids.join(", ")
            ));
        }
    }
}
