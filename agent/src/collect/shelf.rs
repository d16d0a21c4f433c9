//! Holds more descriptors than one table may.
//!
//! A window needs threads × CPUs of them, and the limit on open files is the job's to set, not ours.
//! But that limit holds for each table apart. So when ours fills up, a keeper thread takes a copy
//! of it and sleeps, and we close our side and go on.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use nix::errno::Errno;
use nix::sys::resource::Resource;
use perftap_common::process::Tid;

use super::streams::Kind;
use crate::guest;
use crate::kernel::{Count, Kernel, current_tid};

/// Keepers count against the job's limit on threads, so there is an end to them.
const MOST_KEEPERS: usize = 64;

/// A counter of one thread or CPU: that one's place in the window, and the counter's.
pub type Key = (usize, usize);

pub type Readings = Vec<(Key, nix::Result<Count>)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Counter(Key),
    Sampler,
    Tracker,
}

impl Role {
    pub fn of(stream: Kind) -> Self {
        if stream == Kind::Tracker { Self::Tracker } else { Self::Sampler }
    }
}

type Held = Vec<(Role, OwnedFd)>;

pub struct Shelf {
    kernel: &'static dyn Kernel,
    near: Held,
    room: usize,
    keepers: Vec<Keeper>,
}

/// How many descriptors are left free for `/proc`, the recording and the job's modules.
pub fn spare_descriptors(kernel: &dyn Kernel) -> usize {
    (kernel.soft_limit(Resource::RLIMIT_NOFILE) / 2).min(256) as usize
}

impl Shelf {
    /// `in_use` descriptors of this table are taken by other things.
    pub fn new(kernel: &'static dyn Kernel, in_use: usize) -> Self {
        let limit = usize::try_from(kernel.soft_limit(Resource::RLIMIT_NOFILE)).unwrap_or(usize::MAX);
        let room = limit.saturating_sub(in_use + spare_descriptors(kernel)).max(1);
        Self { kernel, near: Vec::new(), room, keepers: Vec::new() }
    }

    pub fn put(&mut self, role: Role, event: OwnedFd) -> nix::Result<()> {
        self.near.push((role, event));
        if self.near.len() > self.room && !self.hand_over() {
            self.near.pop();
            return Err(Errno::EMFILE);
        }
        Ok(())
    }

    /// How many more descriptors can be put.
    pub fn capacity(&self) -> usize {
        self.room.saturating_mul(MOST_KEEPERS + 1 - self.keepers.len()) - self.near.len()
    }

    fn hand_over(&mut self) -> bool {
        let Some(keeper) = (self.keepers.len() < MOST_KEEPERS).then(|| Keeper::start(self.kernel)).flatten()
        else {
            return false;
        };
        let ours: Vec<RawFd> = self.near.iter().map(|(_, event)| event.as_raw_fd()).collect();
        match keeper.orders.send(Order::Keep(std::mem::take(&mut self.near))) {
            Ok(()) => guest::close_copies(self.kernel, &ours),
            Err(_) => return false,
        }
        self.keepers.push(keeper);
        true
    }

    pub fn read(&self) -> Readings {
        let mut readings = self.on_every_table(|| Order::Read, || read(self.kernel, &self.near));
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
        self.on_every_table(
            || Order::Switch(is_on),
            || {
                switch(self.kernel, &self.near, is_on);
                Readings::new()
            },
        );
    }

    fn on_every_table(&self, order: impl Fn() -> Order, own: impl FnOnce() -> Readings) -> Readings {
        let asked: Vec<_> =
            self.keepers.iter().filter(|keeper| keeper.orders.send(order()).is_ok()).collect();
        let mut readings = own();
        readings.extend(asked.into_iter().filter_map(|keeper| keeper.readings.recv().ok()).flatten());
        readings
    }

    pub fn keeper_threads(&self) -> impl Iterator<Item = Tid> {
        self.keepers.iter().map(|keeper| keeper.tid)
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        let threads: Vec<_> = self.keepers.drain(..).map(|keeper| keeper.thread).collect();
        // Each has lost its sender by now, so they all end side by side.
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

fn read(kernel: &dyn Kernel, held: &Held) -> Readings {
    let reading = |(role, event): &(Role, OwnedFd)| match role {
        Role::Counter(key) => Some((*key, kernel.read_event(event.as_fd()))),
        _ => None,
    };
    held.iter().filter_map(reading).collect()
}

fn switch(kernel: &dyn Kernel, held: &Held, is_on: bool) {
    // Twice, since a thread that is born meanwhile can copy the old state and be missed.
    for (_, event) in held.iter().chain(held).filter(|(role, _)| *role == Role::Sampler) {
        let _ = if is_on { kernel.enable(event.as_fd()) } else { kernel.disable(event.as_fd()) };
    }
}

enum Order {
    Keep(Held),
    Read,
    Switch(bool),
}

struct Keeper {
    tid: Tid,
    orders: Sender<Order>,
    readings: Receiver<Readings>,
    thread: JoinHandle<()>,
}

impl Keeper {
    /// Returns once the keeper has its copy of our table.
    fn start(kernel: &'static dyn Kernel) -> Option<Self> {
        let (orders, inbox) = mpsc::channel();
        let (outbox, readings) = mpsc::channel();
        let (report, ready) = mpsc::channel();
        let thread = guest::spawn(move || {
            if guest::copy_table(kernel).is_err() || report.send(current_tid()).is_err() {
                return;
            }
            let mut held = Held::new();
            for order in inbox {
                match order {
                    Order::Keep(events) => held = events,
                    Order::Read => drop(outbox.send(read(kernel, &held))),
                    Order::Switch(is_on) => {
                        switch(kernel, &held, is_on);
                        drop(outbox.send(Readings::new()));
                    }
                }
            }
        });
        Some(Self { thread: thread.ok()?, tid: ready.recv().ok()?, orders, readings })
    }
}
