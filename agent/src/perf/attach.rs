//! Opens a plan's events on every thread of a tree.
//!
//! An event is inherited by threads that are born later, but not by those that exist. A thread born
//! while we work may or may not have inherited, and nothing tells which. So we list, open and list
//! again, and start over if anyone is new.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use perftap_common::event::Code;
use perftap_common::process::{Pid, ProcessId, Stat, Tid};
use perftap_common::recording::frame::{Missing, MissingStatus};

use super::descriptor_pool::{Refusal, Shelf, Stocker};
use super::event_set::{Piece, Role, Target};
use super::plan::Plan;
use super::route;
use super::streams::{Kind, Streams};
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{Kernel, attr};
use crate::proc::tree::{Listing, Tree, read_thread_stat};
use crate::runtime::isolation::THREAD_NAME;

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
        founders.sort_unstable_by_key(|Founder { pid, tid, stat }| {
            (std::cmp::Reverse(stat.user_ticks + stat.system_ticks), *pid, *tid)
        });
        let streams = self.streams.iter().len();
        let tracker = attr::tracker(self.plan.needs_profiler(), self.plan.needs_switch_records());
        let stocker = Stocker::new(self.kernel, self.plan, self.streams, &tracker);
        let counters = stocker.kit.counter_events() * founders.len();
        let room_for_streams = stocker.capacity().saturating_sub(counters).min(MOST_STREAM_EVENTS);
        let watched = room_for_streams.checked_div(streams).unwrap_or(usize::MAX).min(founders.len());
        let threads = founders.iter().map(|founder| (founder.stat.last_cpu, founder.stat.state == 'R'));
        let pieces: Vec<Piece> = (route::through(&Vec::from_iter(threads)).into_iter())
            .flat_map(|(cpu, row)| {
                stocker.kit.pieces(row, Target::Thread(founders[row].tid), row < watched, cpu)
            })
            .collect();
        let (shelf, refusals) = stocker.stock(&pieces);

        let (mut refused, mut failures) = (BTreeSet::new(), HashMap::new());
        for Refusal { row, role, errno } in refusals {
            let part =
                if let Role::Counter((_, counter)) = role { Part::Counter(counter) } else { Part::Streams };
            match (errno, founders[row].pid) {
                // A thread that has ended does nothing in the window.
                (Errno::ESRCH, _) => {}
                (Errno::EACCES | Errno::EPERM, pid) if pid != self.tree.root.pid => _ = refused.insert(pid),
                _ => _ = failures.entry(part).or_insert(errno),
            }
        }
        Attached {
            listing,
            unwatched: founders.len() - watched,
            founders,
            shelf,
            latecomers: 0,
            refused,
            failures,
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
        if let Some(missing) = explain(Part::Streams, plan.sampled_code()) {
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
