//! A region stack: one buffer, the agent that it belongs to, and the totals of the window that it is in.
//!
//! Each thread that uses regions has one, and so does each open range. A stack starts with a private
//! buffer, and moves to a shared one when it finds an agent.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use perftap_common::clock;

use super::nearest_agent::ask_nearest_agent;
use super::totals::{WindowCounters, WindowTotals};
use crate::kernel::current_tid;
use crate::runtime::forks::PerProcess;
use crate::sources::regions::shared::buffer::{IDLE, NO_AGENT, RegionBuffer, TRIGGER_ONLY};
use crate::sources::regions::shared::mapping::MappedBuffer;
use crate::sources::regions::shared::name;
use crate::sources::regions::shared::protocol::{BufferId, Message, RegionClient, ThreadRequest};

/// How often a process with no agent searches for one, which `perftap attach` may have given it.
const SEARCH_INTERVAL_NS: u64 = 1_000_000_000;

/// The interval is at least this many times as long as the last search took, which bounds the overhead.
const MIN_INTERVAL_PER_SEARCH_TIME: u64 = 100;

/// A stack with no agent that reads the clock more often than this backs off, by skipping more calls.
const CLOCK_CHECK_INTERVAL_NS: u64 = 1_000_000;
const MAX_CALLS_TO_SKIP: u32 = 256;

/// The time at which this process may next search for an agent.
static NEXT_SEARCH_NS: AtomicU64 = AtomicU64::new(0);

/// The stacks whose thread or range has ended. They are reused, so that a job whose threads come and go
/// does not use up its agent's buffers.
#[allow(clippy::vec_box, reason = "they are taken and returned in their boxes")]
static POOL: PerProcess<Vec<Box<RegionStack>>> = PerProcess::new();

/// Ends the wait that follows a search which found no agent.
pub fn allow_search_now() {
    NEXT_SEARCH_NS.store(0, Relaxed);
}

/// The way to the agent that a shared buffer came from.
#[derive(Clone, Copy)]
struct AgentLink {
    client: RegionClient,
    buffer_id: BufferId,
}

impl AgentLink {
    /// Makes a request about the buffer. Returns `None` if the agent does not answer.
    fn ask(&self, request_for: impl FnOnce(BufferId) -> ThreadRequest) -> Option<Message> {
        self.client.request(request_for(self.buffer_id)).ok()
    }
}

pub struct RegionStack {
    buffer: MappedBuffer,
    agent: Option<AgentLink>,
    /// The last generation that the stack has joined or tried to join, or [`IDLE`].
    generation: u64,
    /// This is present while the stack takes part in a window.
    totals: Option<WindowTotals>,
    calls_to_skip: u32,
    last_clock_check_ns: u64,
}

impl RegionStack {
    /// Creates a stack that belongs to no thread.
    pub fn new() -> Option<Self> {
        Some(Self {
            buffer: MappedBuffer::private()?,
            agent: None,
            generation: IDLE,
            totals: None,
            calls_to_skip: 0,
            last_clock_check_ns: 0,
        })
    }

    /// Returns an empty stack for the calling thread, preferably one that this thread has used before.
    pub fn take_from_pool() -> Option<Box<Self>> {
        let tid = current_tid().0;
        let reused = {
            let mut pool = POOL.lock();
            let own = pool.iter().rposition(|stack| stack.buffer.tid.load(Relaxed) == tid);
            own.or(pool.len().checked_sub(1)).map(|index| pool.swap_remove(index))
        };
        let mut stack = reused.or_else(|| Self::new().map(Box::new))?;
        if stack.buffer.tid.load(Relaxed) != tid {
            stack.buffer.assign_to(tid);
            // Its counters count another thread, so it must join the window again.
            stack.generation = IDLE;
        }
        Some(stack)
    }

    pub fn return_to_pool(self: Box<Self>) {
        POOL.lock().push(self);
    }

    pub fn buffer(&self) -> &RegionBuffer {
        &self.buffer
    }

    /// Returns how many calls may take the fast path, with no agent, before the stack reads the clock again.
    pub fn calls_to_skip(&self) -> u32 {
        self.calls_to_skip
    }

    /// Begins a new call of a region, and returns its token. If the region is the trigger's, this first
    /// waits for the agent, so that a window which the entry opens includes it.
    pub fn enter(&mut self, name: &[u8]) -> u64 {
        self.sync_with_agent();
        let name_hash = self.buffer.trigger_hash.load(Relaxed);
        if name_hash != 0
            && name_hash == name::hash(name)
            && let Some(agent) = &self.agent
            && agent.ask(|buffer| ThreadRequest::ReportEntry { buffer, name_hash }).is_none()
        {
            // An agent that does not answer must not hold up every entry.
            self.buffer.trigger_hash.store(0, Relaxed);
        }
        self.push(name, true)
    }

    /// Puts a region on the stack, and returns its token.
    pub fn push(&mut self, name: &[u8], is_new_call: bool) -> u64 {
        self.sync_with_agent();
        self.read_counters();
        let Some(totals) = &mut self.totals else { return self.buffer.push(name) };
        let token = totals.enter(&self.buffer, name, is_new_call);
        if totals.wants_pages() {
            // Only the thread that an event counts can read it in user space.
            let agent = self.agent.filter(|_| self.buffer.tid.load(Relaxed) == current_tid().0);
            let reply = agent.and_then(|agent| agent.ask(ThreadRequest::BorrowMembers));
            totals.map_pages(&self.buffer, reply);
        }
        token
    }

    /// Ends all regions but the outermost `depth`.
    pub fn leave_to(&mut self, depth: usize) {
        if depth < self.buffer.depth() {
            self.sync_with_agent();
            self.read_counters();
            if let Some(totals) = &mut self.totals {
                totals.leave_to(&self.buffer, depth);
            }
            self.buffer.truncate(depth);
        }
    }

    /// Counts a call that was past a limit, so that the window reports it.
    #[cfg(feature = "preload")]
    pub fn count_folded_call(&mut self) {
        self.sync_with_agent();
        self.buffer.count_folded_call();
    }

    /// Takes a reading if the stack is in a window. Afterwards any totals have a fresh one.
    fn read_counters(&mut self) {
        let read_fails =
            |stack: &mut Self| stack.totals.as_mut().is_some_and(|totals| !totals.read_counters());
        if read_fails(self) {
            // Either the window has closed, or the job has closed the descriptors and the agent has copies.
            self.join_window();
            if read_fails(self) {
                self.miss_window();
            }
        }
    }

    /// Looks for an agent, if the stack has none or its agent has released it.
    pub fn ensure_agent(&mut self) {
        if self.buffer.mode.load(Acquire) == NO_AGENT {
            (self.agent, self.totals, self.generation) = (None, None, IDLE);
            self.search_if_due();
        }
    }

    /// Joins a window that has opened, or drops the totals of one that has closed.
    pub fn sync_with_agent(&mut self) {
        self.ensure_agent();
        match self.buffer.mode.load(Acquire) {
            IDLE | NO_AGENT | TRIGGER_ONLY => self.totals = None,
            generation if generation != self.generation => self.join_window(),
            _ => {}
        }
    }

    /// Asks the agent for this thread's counters, and starts or continues the totals with them.
    fn join_window(&mut self) {
        self.generation = self.buffer.mode.load(Acquire);
        if self.buffer.missed_generation.load(Relaxed) == self.generation {
            return self.miss_window();
        }
        // The old descriptors are closed first, because the new ones may get the same numbers.
        if let Some(totals) = &mut self.totals {
            totals.close_counters();
        }
        let reply = self.agent.and_then(|agent| agent.ask(ThreadRequest::JoinWindow));
        let Some(counters) = reply.and_then(WindowCounters::from_reply) else { return self.miss_window() };
        self.generation = counters.generation;
        match &mut self.totals {
            Some(totals) if self.buffer.totals_generation.load(Relaxed) == counters.generation => {
                totals.replace_counters(&self.buffer, counters)
            }
            totals => {
                *totals = Some(WindowTotals::begin(&self.buffer, counters));
                self.buffer.totals_generation.store(self.generation, Release);
            }
        }
    }

    /// Gives up on the open window, and tells the agent that this stack's totals are incomplete.
    fn miss_window(&mut self) {
        self.totals = None;
        self.buffer.missed_generation.store(self.generation, Relaxed);
    }

    fn search_if_due(&mut self) {
        let now_ns = clock::monotonic_ns();
        let is_frequent = now_ns - self.last_clock_check_ns < CLOCK_CHECK_INTERVAL_NS;
        self.last_clock_check_ns = now_ns;
        self.calls_to_skip =
            if is_frequent { (2 * self.calls_to_skip + 1).min(MAX_CALLS_TO_SKIP) } else { 0 };
        if now_ns < NEXT_SEARCH_NS.load(Relaxed) {
            return;
        }
        match request_shared_buffer() {
            Some((buffer, agent)) => {
                buffer.address.store(std::ptr::from_ref::<RegionBuffer>(&buffer).addr() as u64, Relaxed);
                buffer.copy_stack_from(&self.buffer);
                (self.buffer, self.agent, self.calls_to_skip) = (buffer, Some(agent), 0);
            }
            None => {
                let search_ns = clock::monotonic_ns() - now_ns;
                let interval_ns = (MIN_INTERVAL_PER_SEARCH_TIME * search_ns).max(SEARCH_INTERVAL_NS);
                NEXT_SEARCH_NS.store(now_ns + interval_ns, Relaxed);
            }
        }
    }
}

/// Gets a buffer from the nearest agent that measures this process.
fn request_shared_buffer() -> Option<(MappedBuffer, AgentLink)> {
    let (client, reply) = ask_nearest_agent(ThreadRequest::NewBuffer)?;
    let buffer = MappedBuffer::from_file(reply.descriptors.first()?).ok()?;
    Some((buffer, AgentLink { client, buffer_id: BufferId(*reply.words.first()?) }))
}
