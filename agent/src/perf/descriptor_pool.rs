//! Opens and holds more descriptors than one table may.
//!
//! A window needs threads × CPUs of them, and the limit on open files is the job's to set, not ours.
//! But that limit holds for each table apart. So what ours has no room for is shared out among keeper
//! threads, which have a table each, and open their shares side by side.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::resource::Resource;
use perftap_common::process::Tid;

use super::event_set::{Key, Kit, Piece, Role};
use super::plan::Plan;
use super::streams::{Kind, Streams};
use crate::kernel::held::event_id;
use crate::kernel::{Attr, Count, Kernel, current_tid};
use crate::runtime::QuickMap;
use crate::runtime::isolation;
use crate::runtime::threads::{self, Thread};

/// Keepers count against the job's limit on threads, so there is an end to them.
const MOST_KEEPERS: usize = 64;
/// Nobody drains yet, and a ring that filled now would report losses from before the window.
const EMPTY_RINGS_EVERY: Duration = Duration::from_millis(1);

pub type Readings = Vec<(Key, nix::Result<Count>)>;

/// An event that could not be had.
pub struct Refusal {
    pub row: usize,
    pub role: Role,
    pub errno: Errno,
}

/// What a table's thread answers. One type serves all, since each type of channel is 12 KiB of code.
#[derive(Default)]
struct Report {
    readings: Readings,
    refusals: Vec<Refusal>,
    /// Each sampling event's id, and where it is.
    samplers: Vec<(u64, Place)>,
}

#[derive(Clone, Copy)]
struct Place {
    /// The thread that has answered for the table.
    thread: Tid,
    index: usize,
}

/// How many descriptors are left free for `/proc`, the recording and the job's modules.
pub fn spare_descriptors(kernel: &dyn Kernel) -> usize {
    (kernel.soft_limit(Resource::RLIMIT_NOFILE) / 2).min(256) as usize
}

/// A shelf that is yet to be filled.
pub struct Stocker<'a> {
    pub kit: Arc<Kit>,
    streams: &'a mut Streams,
    /// For events, in each table.
    room: usize,
}

impl<'a> Stocker<'a> {
    pub fn new(kernel: &'static dyn Kernel, plan: &Plan, streams: &'a mut Streams, tracker: &Attr) -> Self {
        let limit = usize::try_from(kernel.soft_limit(Resource::RLIMIT_NOFILE)).unwrap_or(usize::MAX);
        let taken = streams.iter().len() + plan.trials.len() + spare_descriptors(kernel);
        let kit = Arc::new(Kit::new(kernel, plan, streams, tracker));
        Self { kit, streams, room: limit.saturating_sub(taken).max(1) }
    }

    /// How many descriptors the shelf can hold.
    pub fn capacity(&self) -> usize {
        self.largest_share().saturating_mul(MOST_KEEPERS + 1)
    }

    /// A share runs over by the rest of its last piece.
    fn largest_share(&self) -> usize {
        self.room.saturating_sub(self.kit.counter_events()).max(1)
    }

    pub fn stock(self, mut pieces: &[Piece]) -> (Shelf, Vec<Refusal>) {
        let (largest_share, Self { kit, streams, room }) = (self.largest_share(), self);
        let total: usize = pieces.iter().map(|piece| kit.descriptors_of(piece)).sum();
        let wanted = if total > room { total.div_ceil(largest_share) - 1 } else { 0 };
        let keepers: Vec<Keeper> =
            (0..wanted.min(MOST_KEEPERS)).map_while(|_| Keeper::start(kit.kernel)).collect();

        let (report, reports) = mpsc::channel();
        for keeper in &keepers {
            let mut left = total.div_ceil(keepers.len() + 1);
            let has_room = |piece: &&Piece| {
                let has_room = left > 0;
                left = left.saturating_sub(kit.descriptors_of(piece));
                has_room
            };
            let share: Vec<Piece> = pieces.iter().take_while(has_room).copied().collect();
            let (kit, report) = (Arc::clone(&kit), report.clone());
            pieces = &pieces[share.len()..];
            // SAFETY: the keeper has copied our table since the kit was made.
            keeper.ask(move |table| drop(report.send(unsafe { table.open(&kit, &share, room, &mut || {}) })));
        }
        drop(report);

        let mut near = Table { kernel: kit.kernel, events: Vec::new() };
        let mut empty_rings = || streams.discard(|_| true);
        // SAFETY: we have held the rings since the kit was made.
        let mut refusals = unsafe { near.open(&kit, pieces, room, &mut empty_rings) }.refusals;
        loop {
            match reports.recv_timeout(EMPTY_RINGS_EVERY) {
                Ok(more) => refusals.extend(more.refusals),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return (Shelf { near, keepers, room, samplers: None }, refusals);
                }
            }
            empty_rings();
        }
    }
}

pub struct Shelf {
    near: Table,
    keepers: Vec<Keeper>,
    /// How many events a table may hold.
    room: usize,
    /// The sampling events by their ids, once one has been asked for.
    samplers: Option<QuickMap<u64, Place>>,
}

impl Shelf {
    pub fn read(&self) -> Readings {
        let mut readings = self.on_every_table(Table::read).readings;
        readings.sort_unstable_by_key(|(key, _)| *key);
        readings.dedup_by(|(key, other), (kept_key, kept)| {
            if key == kept_key {
                *kept = kept.and_then(|kept| other.map(|other| kept.with_other_core(other)));
            }
            key == kept_key
        });
        readings
    }

    /// The other events always run.
    pub fn switch_samplers(&self, is_on: bool) {
        self.on_every_table(move |table| {
            table.switch_samplers(is_on);
            Report::default()
        });
    }

    /// Changes the period of a sampling event. Returns false unless `id` is that of one that we opened.
    pub fn set_period(&mut self, id: u64, period: u64) -> bool {
        if self.samplers.is_none() {
            self.samplers = Some(self.on_every_table(Table::list_samplers).samplers.into_iter().collect());
        }
        let Some(&Place { thread, index }) = self.samplers.as_ref().and_then(|all| all.get(&id)) else {
            return false;
        };
        // It fails only for a period that is out of range.
        let set = move |table: &mut Table| _ = table.kernel.set_period(table.events[index].1.as_fd(), period);
        match self.keepers.iter().find(|keeper| keeper.tid == thread) {
            Some(keeper) => keeper.ask(set),
            None => set(&mut self.near),
        }
        true
    }

    /// How many events the calling thread may open for [`Shelf::replace_samplers`].
    pub fn room_for_samplers(&self) -> usize {
        if self.keepers.is_empty() { self.room.saturating_sub(self.near.events.len()) } else { 0 }
    }

    /// Enables `new`, and closes the sampling events that they take the place of.
    pub fn replace_samplers(&mut self, new: Vec<OwnedFd>) {
        let role = Role::Feed(Kind::Samples);
        let mut new =
            Table { kernel: self.near.kernel, events: new.into_iter().map(|new| (role, new)).collect() };
        new.switch_samplers(true);
        self.near.events.retain(|(other, _)| *other != role);
        self.near.events.append(&mut new.events);
        self.samplers = None;
    }

    fn on_every_table(&self, task: impl Fn(&Table) -> Report + Copy + Send + 'static) -> Report {
        if self.keepers.is_empty() {
            return task(&self.near);
        }
        let (report, reports) = mpsc::channel();
        for (keeper, report) in self.keepers.iter().zip(std::iter::repeat_n(report, self.keepers.len())) {
            keeper.ask(move |table| drop(report.send(task(table))));
        }
        let mut all = task(&self.near);
        for report in reports {
            all.readings.extend(report.readings);
            all.samplers.extend(report.samplers);
        }
        all
    }

    pub fn keeper_threads(&self) -> impl Iterator<Item = Tid> {
        self.keepers.iter().map(|keeper| keeper.tid)
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        let threads: Vec<_> = self.keepers.drain(..).map(|keeper| keeper.thread).collect();
        // Each has lost its sender by now, so they all end side by side.
        threads.into_iter().for_each(Thread::join);
    }
}

/// The events in one thread's descriptor table.
struct Table {
    kernel: &'static dyn Kernel,
    events: Vec<(Role, OwnedFd)>,
}

impl Table {
    /// # Safety
    /// As for [`Kit::open`].
    unsafe fn open(
        &mut self,
        kit: &Kit,
        pieces: &[Piece],
        room: usize,
        after_each: &mut dyn FnMut(),
    ) -> Report {
        let (mut refusals, mut place) = (Vec::new(), None);
        for piece in pieces {
            if let Some(cpu) = piece.best_from.filter(|cpu| place.replace(*cpu) != Some(*cpu)) {
                isolation::move_to(cpu);
            }
            // SAFETY: the caller vouches for the rings.
            for (role, event) in unsafe { kit.open(piece) } {
                match event.and_then(|event| (self.events.len() < room).then_some(event).ok_or(Errno::EMFILE))
                {
                    Ok(event) => self.events.push((role, event)),
                    Err(errno) => refusals.push(Refusal { row: piece.row, role, errno }),
                }
            }
            after_each();
        }
        Report { refusals, ..Report::default() }
    }

    fn read(&self) -> Report {
        let reading = |(role, event): &(Role, OwnedFd)| match role {
            Role::Counter(key) => Some((*key, self.kernel.read_event(event.as_fd()))),
            Role::Feed(_) => None,
        };
        Report { readings: self.events.iter().filter_map(reading).collect(), ..Report::default() }
    }

    fn list_samplers(&self) -> Report {
        let (mut samplers, thread) = (Vec::new(), current_tid());
        for (index, (role, event)) in self.events.iter().enumerate() {
            if *role == Role::Feed(Kind::Samples)
                && let Some(id) = event_id(event.as_raw_fd())
            {
                samplers.push((id, Place { thread, index }));
            }
        }
        Report { samplers, ..Report::default() }
    }

    fn switch_samplers(&self, is_on: bool) {
        let samplers = self
            .events
            .iter()
            .filter(|(role, _)| matches!(role, Role::Feed(Kind::Samples | Kind::Departures)));
        // Twice, since a thread that is born meanwhile can copy the old state and be missed.
        for (_, event) in samplers.clone().chain(samplers) {
            let _ =
                if is_on { self.kernel.enable(event.as_fd()) } else { self.kernel.disable(event.as_fd()) };
        }
    }
}

type Task = Box<dyn FnOnce(&mut Table) + Send>;

struct Keeper {
    tid: Tid,
    tasks: Sender<Task>,
    thread: Thread,
}

impl Keeper {
    /// Returns once the keeper has its copy of our table.
    fn start(kernel: &'static dyn Kernel) -> Option<Self> {
        let (tasks, inbox): (_, Receiver<Task>) = mpsc::channel();
        let (report, ready) = mpsc::channel();
        let thread = threads::spawn(move || {
            if isolation::copy_table(kernel).is_ok() && report.send(current_tid()).is_ok() {
                let mut table = Table { kernel, events: Vec::new() };
                inbox.into_iter().for_each(|task| task(&mut table));
            }
        });
        Some(Self { thread: thread.ok()?, tid: ready.recv().ok()?, tasks })
    }

    fn ask(&self, task: impl FnOnce(&mut Table) + Send + 'static) {
        // A keeper ends only with its sender.
        let _ = self.tasks.send(Box::new(task));
    }
}
