//! A thread that stays on one CPU, and reads the Python frames of whichever thread was just sampled there.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;
use perftap_common::clock;
use perftap_common::process::{Pid, Tid};

use super::cpython::FrameReader;
use super::interpreters::InterpreterRegistry;
use super::reading::Reading;
use crate::kernel::seccomp::FilterWatch;
use crate::kernel::{Kernel, current_tid};
use crate::perf::peek::SamplePeeker;
use crate::runtime::channel::channel;
use crate::runtime::poller::Waker;
use crate::runtime::threads::{self, AgentThread};
use crate::runtime::{QuickMap, isolation};

/// The drain thread waits this long at most for a reader that is at work.
const LOCK_TIMEOUT: Duration = Duration::from_millis(2);

/// The key of the event that ends the thread. A ring's key is its descriptor.
const END: u64 = u64::MAX;

/// What all readers of a measurement share.
#[derive(Clone)]
pub struct ReaderSetup {
    pub kernel: &'static dyn Kernel,
    pub registry: Arc<Mutex<InterpreterRegistry>>,
    pub drain_thread: Arc<Waker>,
    /// The seccomp filters under which the readers' system calls are known to be safe.
    pub filters: Arc<FilterWatch>,
}

#[derive(Default)]
struct State {
    cpu: u32,
    rings: QuickMap<RawFd, SamplePeeker>,
    readings: Vec<Reading>,
}

struct Shared {
    wakeups: Epoll,
    end: EventFd,
    /// The thread holds this lock from its wake-up until its reading is in the state.
    state: Mutex<State>,
}

/// A running reader. Dropping this ends the thread and joins it.
pub struct Reader {
    pub tid: Tid,
    pub cpu: u32,
    process: Pid,
    filters: Arc<FilterWatch>,
    shared: Arc<Shared>,
    thread: Option<AgentThread>,
}

impl Reader {
    /// Starts a reader that has no CPU and no rings yet.
    pub fn start(setup: ReaderSetup) -> io::Result<Self> {
        let wakeups = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let end = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
        wakeups.add(&end, EpollEvent::new(EpollFlags::EPOLLIN, END))?;
        let shared = Arc::new(Shared { wakeups, end, state: Mutex::default() });
        let (thread_shared, (report, started)) = (Arc::clone(&shared), channel());
        let filters = Arc::clone(&setup.filters);
        let thread = threads::spawn(move || {
            isolation::request_wakeup_preemption();
            let _ = report.send(current_tid());
            serve(&thread_shared, &setup);
        })?;
        let tid = started.recv().map_err(io::Error::other)?;
        Ok(Self { tid, cpu: u32::MAX, process: Pid::current(), filters, shared, thread: Some(thread) })
    }

    /// Moves the thread to `cpu` for good. That fails for a CPU outside the agent's cpuset.
    pub fn pin(&mut self, cpu: u32) -> nix::Result<()> {
        isolation::pin_thread(self.tid, cpu)?;
        self.cpu = cpu;
        self.shared.state.lock().cpu = cpu;
        Ok(())
    }

    /// Has each sample in a ring wake this reader. No other thread may poll the ring, since only one of them
    /// would learn of each wake-up.
    pub fn add_ring(&self, ring: BorrowedFd<'_>, peeker: SamplePeeker) -> nix::Result<()> {
        self.shared.state.lock().rings.insert(ring.as_raw_fd(), peeker);
        // The event of a thread that has ended is ready for ever, so only its edge is reported.
        let interest = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, ring.as_raw_fd() as u64);
        self.shared.wakeups.add(ring, interest)
    }

    pub fn remove_ring(&self, ring: BorrowedFd<'_>) {
        let _ = self.shared.wakeups.delete(ring);
        self.shared.state.lock().rings.remove(&ring.as_raw_fd());
    }

    /// Whether the reader has the open ring with this descriptor.
    pub fn has_ring(&self, ring: BorrowedFd<'_>) -> bool {
        self.shared.state.lock().rings.get(&ring.as_raw_fd()).is_some_and(|peeker| peeker.ring.is_open())
    }

    pub fn is_idle(&self) -> bool {
        !self.shared.state.lock().rings.values().any(|peeker| peeker.ring.is_open())
    }

    /// Moves the finished readings to `readings`. Returns whether the reader has yet to see some sample.
    pub fn take_readings(&self, readings: &mut Vec<Reading>) -> bool {
        let Some(mut state) = self.shared.state.try_lock_for(LOCK_TIMEOUT) else { return false };
        readings.append(&mut state.readings);
        state.rings.values().any(|peeker| peeker.ring.has_news())
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // A forked child has no such thread.
        let Some(thread) = self.thread.take().filter(|_| self.process == Pid::current()) else { return };
        // A real-time job may never let the thread run on its own CPU, whereas the caller's is about to be free.
        if self.filters.are_unchanged()
            && let Ok(cpu) = nix::sched::sched_getcpu()
        {
            let _ = isolation::pin_thread(self.tid, cpu as u32);
        }
        if self.shared.end.write(1).is_ok() {
            thread.join();
        }
    }
}

fn serve(shared: &Shared, setup: &ReaderSetup) {
    let mut frames = FrameReader::new(setup.kernel);
    let filters = setup.filters.for_this_thread();
    let mut ready = [EpollEvent::empty(); 16];
    loop {
        let count = match shared.wakeups.wait(&mut ready, EpollTimeout::NONE) {
            Ok(count) => count,
            Err(Errno::EINTR) => continue,
            Err(_) => return,
        };
        let woke_ns = clock::monotonic_ns();
        let mut needs_drain = false;
        let mut state = shared.state.lock();
        let State { cpu, rings, readings } = &mut *state;
        for event in &ready[..count] {
            if event.data() == END {
                return;
            }
            let Some(peeker) = rings.get_mut(&(event.data() as RawFd)) else { continue };
            needs_drain |= peeker.ring.is_filling();
            let Some(sample) = peeker.newest_sample() else { continue };
            let (is_known, interpreter) = {
                let registry = setup.registry.lock();
                (registry.knows(sample.task.pid), registry.presumed_for(sample.task.pid))
            };
            // The drain thread looks at a new process, and hands a thread that has moved to another reader.
            let has_moved = sample.cpu.is_some_and(|sampled| sampled != *cpu);
            needs_drain |= has_moved || !is_known;
            if !has_moved {
                // A filter that the job has added since may kill it for a system call that it does not expect.
                let interpreter = interpreter.filter(|_| filters.are_unchanged());
                readings.push(Reading::take(&mut frames, &sample, interpreter, woke_ns));
            }
        }
        drop(state);
        if needs_drain {
            setup.drain_thread.wake();
        }
    }
}
