//! Opens the tracker or the samplers of one thread. Each is not inherited, counts on any CPU, and has a
//! ring of its own.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use perf_event_open_sys::bindings as sys;
use perftap_common::event::EventCode;
use perftap_common::process::Tid;
use perftap_common::sort;

use crate::kernel::explain::Attempt;
use crate::kernel::{Attr, Kernel, attr, page_bytes};
use crate::perf::event_ring::{EventRing, RingFailure, RingKind};
use crate::perf::ring_sizes::{self, Demand};
use crate::proc::pending_exec;

/// The events that each thread gets.
#[derive(Clone)]
pub struct ThreadEvents {
    pub tracker: Attr,
    /// On a hybrid CPU, a hardware event has a sampler for each kind of core.
    pub samplers: Vec<(RingKind, Attr)>,
    /// Whether switch records are of any use once some have been lost.
    pub keeps_switch_records: bool,
    /// The event to blame when the kernel refuses one of them.
    pub sampled_code: EventCode,
}

impl ThreadEvents {
    pub fn demand(&self) -> Demand {
        let stacks = self.samplers.iter().map(|(_, attr)| attr.sample_stack_user as usize);
        Demand {
            page_bytes: page_bytes(),
            sample_rings: self.samplers.len(),
            stack_bytes: stacks.max().unwrap_or(0),
            has_switch_records: self.tracker.context_switch() != 0,
        }
    }
}

/// The thread that events are opened on.
#[derive(Clone, Copy)]
pub struct Subject {
    pub tid: Tid,
    /// This stands for the thread in [`Opener::take_ended`].
    pub key: u64,
    /// Whether each of its samples is to wake some other thread than the drain thread.
    pub is_prompt: bool,
}

/// A sampling event with its ring.
pub struct Sampler {
    pub ring: EventRing,
    /// The kernel's id of the event.
    pub id: Option<u64>,
}

/// Opens events, and learns through one descriptor when any of their rings fills or its thread ends.
pub struct Opener {
    pub kernel: &'static dyn Kernel,
    events: ThreadEvents,
    /// An event stays registered here for as long as it is mapped, even if its descriptor is closed.
    wakeups: Epoll,
    /// Whether new events are to be enabled by their thread's next `exec`.
    pub begins_at_exec: bool,
}

impl Opener {
    pub fn new(kernel: &'static dyn Kernel, events: ThreadEvents) -> Result<Self, RingFailure> {
        match Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC) {
            Ok(wakeups) => Ok(Self { kernel, events, wakeups, begins_at_exec: false }),
            Err(errno) => Err(RingFailure::of_event(kernel, errno, EventCode::DUMMY, Attempt::JobThread)),
        }
    }

    pub fn wakeup_descriptor(&self) -> BorrowedFd<'_> {
        self.wakeups.0.as_fd()
    }

    /// Whether new trackers write switch records.
    pub fn has_switch_records(&self) -> bool {
        self.events.tracker.context_switch() != 0
    }

    /// Leaves switch records out of new trackers, unless they are still of use.
    pub fn give_up_switch_records(&mut self) {
        if !self.events.keeps_switch_records {
            self.events.tracker.set_context_switch(0);
        }
    }

    pub fn open_tracker(&self, thread: Subject, bytes: usize) -> Result<EventRing, RingFailure> {
        let mut attr = self.events.tracker;
        attr.set_context_switch((self.has_switch_records() || thread.is_prompt).into());
        let mut ring = self.open(RingKind::Tracker, attr, thread, bytes)?;
        // A tracker is never disabled, so it needs no descriptor.
        ring.close_descriptor();
        Ok(ring)
    }

    /// Opens all of a thread's samplers or none. They copy only as much stack as rings of `bytes` allow.
    pub fn open_samplers(&self, thread: Subject, bytes: usize) -> Result<Vec<Sampler>, RingFailure> {
        let mut samplers = Vec::new();
        for &(kind, mut attr) in &self.events.samplers {
            attr.sample_stack_user = attr.sample_stack_user.min(ring_sizes::stack_bytes_for(bytes) as u32);
            let ring = self.open(kind, attr, thread, bytes)?;
            let id = ring.descriptor().and_then(|event| self.kernel.event_id(event.as_raw_fd()));
            samplers.push(Sampler { ring, id });
        }
        Ok(samplers)
    }

    fn open(
        &self,
        kind: RingKind,
        mut attr: Attr,
        thread: Subject,
        bytes: usize,
    ) -> Result<EventRing, RingFailure> {
        let kernel = self.kernel;
        attr.set_inherit(0);
        attr.sample_type |= u64::from(sys::PERF_SAMPLE_CPU);
        attr.set_watermark(1);
        attr.__bindgen_anon_2.wakeup_watermark = ring_sizes::wakeup_bytes(bytes) as u32;
        let is_prompt = thread.is_prompt && kind == RingKind::Samples;
        if is_prompt {
            attr::with_wakeup_for_each_sample(&mut attr);
        }
        if self.begins_at_exec {
            pending_exec::enable_on_exec(&mut attr);
        }
        let refused = |errno| self.refusal(errno);
        let event = kernel.open_event(&attr, thread.tid, None).map_err(refused)?;
        let ring = kernel.map_ring(event, bytes).map_err(|errno| match errno {
            // Newer kernels refuse to map an event whose thread has just exited.
            Errno::ENODEV => refused(Errno::ESRCH),
            _ => RingFailure::of_mapping(kernel, errno),
        })?;
        // The event of a thread that has ended is ready for ever, so only its edge is reported.
        let interest = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, thread.key);
        if !is_prompt {
            self.wakeups.add(&ring, interest).map_err(refused)?;
        }
        Ok(EventRing::new(kind, None, ring, &attr))
    }

    pub fn refusal(&self, errno: Errno) -> RingFailure {
        RingFailure::of_event(self.kernel, errno, self.events.sampled_code, Attempt::JobThread)
    }

    /// Returns the keys of the threads that have ended since the last call, in order.
    pub fn take_ended(&self) -> Vec<u64> {
        let mut ended = Vec::new();
        let mut ready = [EpollEvent::empty(); 256];
        loop {
            let count = self.wakeups.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
            for event in &ready[..count] {
                if event.events().contains(EpollFlags::EPOLLHUP) {
                    ended.push(event.data());
                }
            }
            if count < ready.len() {
                sort::ascending(&mut ended);
                return ended;
            }
        }
    }
}
