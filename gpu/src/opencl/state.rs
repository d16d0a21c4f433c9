//! The queues of this process, and the commands on them whose times have not been read yet.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use foldhash::HashMap;
use perftap_common::recording::gpu_trace::Device;

use super::device;
use super::dispatch::{Event, Handle, Query};
use crate::tracer::{Kind, Names};

/// `CL_QUEUE_DEVICE`.
const QUEUE_DEVICE: u32 = 0x1091;

/// The value of [`State::unwatched_queue`] if there are several.
const SEVERAL: Handle = Handle::MAX;

static CURRENT: AtomicPtr<State> = AtomicPtr::new(ptr::null_mut());

#[derive(Default)]
pub struct State {
    pub queues: Mutex<Queues>,
    pub last_call_id: AtomicU64,
    /// The number of commands that have an event, and have not ended.
    pub pending: AtomicUsize,
    /// How many more commands may get an event outside a trace.
    pub spare_events: AtomicU32,
    /// The queue that may have a command with no event, or 0.
    unwatched_queue: AtomicUsize,
}

#[derive(Default)]
pub struct Queues {
    pub by_handle: HashMap<Handle, Queue>,
    /// A device is described while it has a queue, since the job may release it afterwards.
    pub devices: HashMap<Handle, Device>,
    /// The commands since the back end last took them.
    pub new: Vec<Command>,
    pub names: Names,
}

pub struct Queue {
    pub device: Handle,
    /// The properties that the job has given, if the layer has added profiling to them.
    pub own_properties: Option<Vec<u64>>,
}

pub struct Command {
    pub event: Event,
    /// The id of its call, and when that began and ended.
    pub call: u64,
    pub call_ns: Range<u64>,
    pub device: Handle,
    pub queue: Handle,
    pub kind: Kind,
    pub bytes: u64,
}

/// The commands of one queue in their order.
pub type Backlog = VecDeque<Command>;

impl State {
    /// Makes a new state for this process. That of a parent is leaked, since its lock may be held.
    pub fn renew() -> &'static Self {
        let state = Box::leak(Box::<Self>::default());
        CURRENT.store(state, Release);
        state
    }

    #[inline]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or points to a box that has been leaked.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    #[inline]
    pub fn note_unwatched(&self, queue: Handle) {
        match self.unwatched_queue.load(Relaxed) {
            0 => self.unwatched_queue.store(queue, Relaxed),
            known if known != queue && known != SEVERAL => self.unwatched_queue.store(SEVERAL, Relaxed),
            _ => {}
        }
    }

    /// Notes that all commands of a queue have ended.
    pub fn note_finished(&self, queue: Handle) {
        let _ = self.unwatched_queue.compare_exchange(queue, 0, Relaxed, Relaxed);
    }

    pub fn has_unwatched_commands(&self) -> bool {
        self.unwatched_queue.load(Relaxed) != 0
    }
}

impl Queues {
    /// # Safety
    /// The queue must be live.
    pub unsafe fn device_of(&mut self, queue: Handle) -> Handle {
        if let Some(known) = self.by_handle.get(&queue) {
            return known.device;
        }
        // SAFETY: the caller vouches for the queue, which keeps its device alive.
        unsafe {
            let device = Query::Queue.value(queue, QUEUE_DEVICE).unwrap_or(0);
            self.add(queue, Queue { device, own_properties: None });
            device
        }
    }

    /// Adds a queue, in place of any that has had its handle.
    ///
    /// # Safety
    /// The queue's device must be live.
    pub unsafe fn add(&mut self, handle: Handle, queue: Queue) {
        // SAFETY: the caller vouches for the device.
        self.devices.entry(queue.device).or_insert_with(|| unsafe { device::describe(queue.device) });
        self.by_handle.insert(handle, queue);
    }
}
