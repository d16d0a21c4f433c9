//! Opens and holds more descriptors than one descriptor table may.
//!
//! A window needs several of them for each thread, and the limit on open files belongs to the job, so the agent
//! does not raise it. But that limit applies to each table separately. So the events that do not fit the
//! calling thread's table are shared out among *holder threads*. Each holder has a table of its own, and
//! they open their shares in parallel.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::resource::Resource;
use perftap_common::process::Tid;
use perftap_common::sort;

use super::event_set::{CounterKey, EventRole, EventSet, OpenRequest, OpenedEvent};
use super::plan::Plan;
use super::rings::{RingKind, RingSet};
use crate::kernel::{Attr, Count, Kernel, current_tid};
use crate::runtime::QuickMap;
use crate::runtime::channel::{Sender, channel};
use crate::runtime::isolation;
use crate::runtime::threads::{self, AgentThread};

/// Holders count against the job's limit on threads, so their number is bounded.
const MAX_HOLDERS: usize = 64;

/// How often the rings are emptied while holders open events. Nothing drains them yet, and a ring that
/// filled now would report losses from before the window.
const DISCARD_INTERVAL: Duration = Duration::from_millis(1);

const SAMPLER: EventRole = EventRole::RingWriter(RingKind::Samples);

/// The result of reading one counter of one thread or CPU.
pub struct CounterReading {
    pub key: CounterKey,
    pub count: nix::Result<Count>,
}

/// An event that could not be opened.
pub struct OpenFailure {
    pub row: usize,
    pub role: EventRole,
    pub errno: Errno,
}

/// The result of a task on one table. One type serves all tasks, because each type of channel adds code to the
/// preloaded library.
#[derive(Default)]
struct TableReply {
    readings: Vec<CounterReading>,
    failures: Vec<OpenFailure>,
    /// The kernel's id of each sampling event, and where that event is.
    samplers: Vec<(u64, EventPosition)>,
}

#[derive(Clone, Copy)]
struct EventPosition {
    /// The thread that replied for the table. If that is no holder, the table is the local one.
    thread: Tid,
    index: usize,
}

/// Returns how many descriptors of each table are left free for `/proc`, the recording and the job's modules.
pub fn spare_descriptors(kernel: &dyn Kernel) -> usize {
    (kernel.soft_limit(Resource::RLIMIT_NOFILE) / 2).min(256) as usize
}

/// Works out how many events a pool can hold, and then opens them.
pub struct PoolBuilder<'a> {
    pub event_set: Arc<EventSet>,
    rings: &'a mut RingSet,
    max_events_per_table: usize,
    /// The descriptors that the calling thread wants to open afterwards. Holders make room for them if they can.
    pub wanted_afterwards: usize,
}

impl<'a> PoolBuilder<'a> {
    pub fn new(kernel: &'static dyn Kernel, plan: &Plan, rings: &'a mut RingSet, tracker: &Attr) -> Self {
        let limit = usize::try_from(kernel.soft_limit(Resource::RLIMIT_NOFILE)).unwrap_or(usize::MAX);
        let reserved = rings.cpu_rings().count() + plan.trials.len() + spare_descriptors(kernel);
        let event_set = Arc::new(EventSet::new(kernel, plan, rings, tracker));
        Self {
            event_set,
            rings,
            max_events_per_table: limit.saturating_sub(reserved).max(1),
            wanted_afterwards: 0,
        }
    }

    /// Returns how many descriptors the pool can hold.
    pub fn capacity(&self) -> usize {
        self.max_share().saturating_mul(MAX_HOLDERS + 1)
    }

    /// Returns the largest share to aim at for one table. A share can exceed it by its last request.
    fn max_share(&self) -> usize {
        self.max_events_per_table.saturating_sub(self.event_set.counter_events_per_row()).max(1)
    }

    /// Opens the requested events, on as many holders as they need and on the calling thread.
    pub fn open(self, mut requests: &[OpenRequest]) -> (DescriptorPool, Vec<OpenFailure>) {
        let max_share = self.max_share();
        let Self { event_set, rings, max_events_per_table, wanted_afterwards } = self;
        let total: usize = requests.iter().map(|request| event_set.descriptors_for(request)).sum();
        let local_shares = usize::from(wanted_afterwards == 0);
        let is_overfull = total + wanted_afterwards > max_events_per_table;
        let holders_needed = if is_overfull { total.div_ceil(max_share) - local_shares } else { 0 };
        let holders: Vec<Holder> =
            (0..holders_needed.min(MAX_HOLDERS)).map_while(|_| Holder::start(event_set.kernel)).collect();

        let shares = holders.len() + if holders.len() < holders_needed { 1 } else { local_shares };
        let (sender, replies) = channel();
        for holder in &holders {
            let share = take_share(&event_set, &mut requests, total.div_ceil(shares)).to_vec();
            let (event_set, sender) = (Arc::clone(&event_set), sender.clone());
            holder.submit(move |table| {
                // SAFETY: the holder copied our table, with the rings in it, after the set was made.
                let reply = unsafe { table.open(&event_set, &share, max_events_per_table, &mut || {}) };
                let _ = sender.send(reply);
            });
        }
        drop(sender);

        let mut local = EventTable::new(event_set.kernel);
        let mut discard_records = || rings.discard(|_| true);
        // SAFETY: the builder has borrowed the rings ever since the set was made.
        let reply = unsafe { local.open(&event_set, requests, max_events_per_table, &mut discard_records) };
        let mut failures = reply.failures;
        loop {
            match replies.recv_timeout(DISCARD_INTERVAL) {
                Ok(reply) => failures.extend(reply.failures),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return (
                        DescriptorPool { local, holders, max_events_per_table, samplers: None },
                        failures,
                    );
                }
            }
            discard_records();
        }
    }
}

/// Splits requests off the front until they take at least `descriptors`, or none is left.
fn take_share<'a>(
    event_set: &EventSet,
    requests: &mut &'a [OpenRequest],
    descriptors: usize,
) -> &'a [OpenRequest] {
    let (mut length, mut taken) = (0, 0);
    while taken < descriptors && length < requests.len() {
        taken += event_set.descriptors_for(&requests[length]);
        length += 1;
    }
    let (share, rest) = requests.split_at(length);
    *requests = rest;
    share
}

/// All the open events of a window, in however many descriptor tables they need.
pub struct DescriptorPool {
    /// The events in the table of the thread that built the pool.
    local: EventTable,
    holders: Vec<Holder>,
    max_events_per_table: usize,
    /// The sampling events by the kernel's ids. The index is built when it is first needed.
    samplers: Option<QuickMap<u64, EventPosition>>,
}

impl DescriptorPool {
    /// Reads every counter, and returns the readings in the order of their keys. On a hybrid CPU, the
    /// events of one counter are added up.
    pub fn read_counters(&self) -> Vec<CounterReading> {
        let mut readings = self.run_on_every_table(EventTable::read_counters).readings;
        sort::by_key(&mut readings, |reading| reading.key);
        readings.dedup_by(|next, kept| {
            let is_same_counter = next.key == kept.key;
            if is_same_counter {
                kept.count = kept.count.and_then(|count| Ok(count.with_other_core(next.count?)));
            }
            is_same_counter
        });
        readings
    }

    /// Enables or disables the events that take samples. Counters and trackers always run.
    pub fn set_samplers_enabled(&self, is_enabled: bool) {
        self.run_on_every_table(move |table| {
            table.set_samplers_enabled(is_enabled);
            TableReply::default()
        });
    }

    /// Changes the period of a sampling event. Returns false if `id` is not in the pool, which is the
    /// case for an inherited copy.
    pub fn set_period(&mut self, id: u64, period: u64) -> bool {
        if self.samplers.is_none() {
            self.samplers =
                Some(self.run_on_every_table(EventTable::list_samplers).samplers.into_iter().collect());
        }
        let Some(&EventPosition { thread, index }) = self.samplers.as_ref().and_then(|by_id| by_id.get(&id))
        else {
            return false;
        };
        let set_period = move |table: &mut EventTable| {
            // The call fails only for a period that is out of range.
            let _ = table.kernel.set_period(table.events[index].1.as_fd(), period);
        };
        match self.holders.iter().find(|holder| holder.tid == thread) {
            Some(holder) => holder.submit(set_period),
            None => set_period(&mut self.local),
        }
        true
    }

    /// Returns how many events the calling thread may open for [`Self::replace_samplers`].
    pub fn max_new_samplers(&self) -> usize {
        if self.holders.is_empty() { self.local_room() } else { 0 }
    }

    /// Returns how many more descriptors the calling thread's table has room for.
    pub fn local_room(&self) -> usize {
        self.max_events_per_table.saturating_sub(self.local.events.len())
    }

    /// Enables the sampling events `new`, and closes those that they replace.
    pub fn replace_samplers(&mut self, new: Vec<OwnedFd>) {
        let events = new.into_iter().map(|event| (SAMPLER, event)).collect();
        let mut new = EventTable { kernel: self.local.kernel, events };
        new.set_samplers_enabled(true);
        self.local.events.retain(|(role, _)| *role != SAMPLER);
        self.local.events.append(&mut new.events);
        self.samplers = None;
    }

    /// Returns a switch for the counter with this index in the plan.
    ///
    /// # Safety
    /// The switch must be dropped before the pool, and used only in the calling thread's descriptor table.
    pub unsafe fn counter_switch(&self, counter: usize) -> CounterSwitch {
        CounterSwitch {
            kernel: self.local.kernel,
            counter,
            local: self.local.events_of(counter).map(|event| event.as_raw_fd()).collect(),
            holders: self.holders.iter().map(|holder| holder.tasks.clone()).collect(),
        }
    }

    pub fn holder_threads(&self) -> impl Iterator<Item = Tid> {
        self.holders.iter().map(|holder| holder.tid)
    }

    /// Runs `task` on all tables in parallel, and joins their readings and their samplers.
    fn run_on_every_table(
        &self,
        task: impl Fn(&EventTable) -> TableReply + Copy + Send + 'static,
    ) -> TableReply {
        if self.holders.is_empty() {
            return task(&self.local);
        }
        let (sender, replies) = channel();
        for holder in &self.holders {
            let sender = sender.clone();
            holder.submit(move |table| drop(sender.send(task(table))));
        }
        drop(sender);
        let mut joined = task(&self.local);
        for reply in replies {
            joined.readings.extend(reply.readings);
            joined.samplers.extend(reply.samplers);
        }
        joined
    }
}

impl Drop for DescriptorPool {
    fn drop(&mut self) {
        // Every holder loses its sender before any is joined, so they close their events in parallel.
        let threads: Vec<AgentThread> = self.holders.drain(..).map(|holder| holder.thread).collect();
        for thread in threads {
            thread.join();
        }
    }
}

/// Takes one counter of a pool off the PMU, for a thread that has no access to the pool.
pub struct CounterSwitch {
    kernel: &'static dyn Kernel,
    counter: usize,
    local: Vec<RawFd>,
    holders: Vec<Sender<HolderTask>>,
}

impl CounterSwitch {
    /// Disables the counter's events with their inherited copies, and returns once that is done.
    pub fn disable(&self) {
        // There are two rounds, because a thread that is created during the first can inherit the old state.
        for _ in 0..2 {
            let (sender, replies) = channel();
            for holder in &self.holders {
                let (sender, counter) = (sender.clone(), self.counter);
                let _ = holder.send(Box::new(move |table| {
                    for event in table.events_of(counter) {
                        let _ = table.kernel.disable(event);
                    }
                    let _ = sender.send(TableReply::default());
                }));
            }
            drop(sender);
            for event in &self.local {
                // SAFETY: the pool outlives the switch, and keeps its counters open in this table.
                let _ = self.kernel.disable(unsafe { BorrowedFd::borrow_raw(*event) });
            }
            for _ in replies {}
        }
    }
}

/// The events in one thread's descriptor table.
struct EventTable {
    kernel: &'static dyn Kernel,
    events: Vec<(EventRole, OwnedFd)>,
}

impl EventTable {
    fn new(kernel: &'static dyn Kernel) -> Self {
        Self { kernel, events: Vec::new() }
    }

    /// Opens the requested events, and calls `after_each` after each request.
    ///
    /// # Safety
    /// The requirement of [`EventSet::open`] applies.
    unsafe fn open(
        &mut self,
        event_set: &EventSet,
        requests: &[OpenRequest],
        max_events: usize,
        after_each: &mut dyn FnMut(),
    ) -> TableReply {
        let mut failures = Vec::new();
        let mut current_cpu = None;
        for request in requests {
            if let Some(cpu) = request.from_cpu
                && current_cpu != Some(cpu)
            {
                isolation::move_to_cpu(cpu);
                current_cpu = Some(cpu);
            }
            // SAFETY: the caller guarantees that this table has the rings.
            for OpenedEvent { role, event } in unsafe { event_set.open(request) } {
                match event {
                    Ok(event) if self.events.len() < max_events => self.events.push((role, event)),
                    Ok(_) => failures.push(OpenFailure { row: request.row, role, errno: Errno::EMFILE }),
                    Err(errno) => failures.push(OpenFailure { row: request.row, role, errno }),
                }
            }
            after_each();
        }
        TableReply { failures, ..TableReply::default() }
    }

    fn events_of(&self, counter: usize) -> impl Iterator<Item = BorrowedFd<'_>> {
        let is_wanted =
            move |role: EventRole| matches!(role, EventRole::Counter(key) if key.counter == counter);
        self.events.iter().filter(move |(role, _)| is_wanted(*role)).map(|(_, event)| event.as_fd())
    }

    fn read_counters(&self) -> TableReply {
        let mut readings = Vec::new();
        for (role, event) in &self.events {
            if let EventRole::Counter(key) = *role {
                readings.push(CounterReading { key, count: self.kernel.read_event(event.as_fd()) });
            }
        }
        TableReply { readings, ..TableReply::default() }
    }

    fn list_samplers(&self) -> TableReply {
        let thread = current_tid();
        let mut samplers = Vec::new();
        for (index, (role, event)) in self.events.iter().enumerate() {
            if *role == SAMPLER
                && let Some(id) = self.kernel.event_id(event.as_raw_fd())
            {
                samplers.push((id, EventPosition { thread, index }));
            }
        }
        TableReply { samplers, ..TableReply::default() }
    }

    fn set_samplers_enabled(&self, is_enabled: bool) {
        // There are two rounds, because a thread that is created during the first can inherit the old state.
        for _ in 0..2 {
            for (role, event) in &self.events {
                if matches!(role, EventRole::RingWriter(RingKind::Samples | RingKind::BlockedStacks)) {
                    let event = event.as_fd();
                    let _ = if is_enabled { self.kernel.enable(event) } else { self.kernel.disable(event) };
                }
            }
        }
    }
}

type HolderTask = Box<dyn FnOnce(&mut EventTable) + Send>;

/// A thread with a descriptor table of its own, which runs tasks on the events in that table.
struct Holder {
    tid: Tid,
    tasks: Sender<HolderTask>,
    thread: AgentThread,
}

impl Holder {
    /// Starts a holder, and returns once it has its copy of the calling thread's table.
    fn start(kernel: &'static dyn Kernel) -> Option<Self> {
        let (tasks, submitted) = channel::<HolderTask>();
        let (announce, ready) = channel();
        let thread = threads::spawn(move || {
            if isolation::unshare_descriptor_table(kernel).is_ok() && announce.send(current_tid()).is_ok() {
                let mut table = EventTable::new(kernel);
                for task in submitted {
                    task(&mut table);
                }
            }
        });
        let thread = thread.ok()?;
        let Ok(tid) = ready.recv() else {
            // Only a join frees the thread's stack.
            thread.join();
            return None;
        };
        Some(Self { thread, tid, tasks })
    }

    /// Queues a task, and does not wait for it.
    fn submit(&self, task: impl FnOnce(&mut EventTable) + Send + 'static) {
        // Sending cannot fail, because a holder runs until this sender is dropped.
        let _ = self.tasks.send(Box::new(task));
    }
}
