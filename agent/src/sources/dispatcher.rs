//! Drains the rings, and passes each record to the context and then to every source.
//!
//! The *drain thread* does this whenever a ring is filling. The control thread does it at each checkpoint.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use nix::poll::PollTimeout;
use parking_lot::{Mutex, MutexGuard};
use perftap_common::clock;
use perftap_common::recording::frame::ThreadEntry;

use super::context::Context;
use super::context::follower::News;
use super::pacing::Pass;
use super::source::{ArmedSource, Checkpoint, Event, RunningSource, Start};
use crate::perf::record::{PerfRecord, Task};
use crate::perf::rings::{ItemOrigin, RingItem, RingKind};
use crate::runtime::poller::{Polled, Poller};

pub struct Dispatcher {
    /// The sources before the start, which moves each of them to `running`.
    pub armed: Vec<Box<dyn ArmedSource>>,
    pub running: Vec<Box<dyn RunningSource>>,
    pub context: Context,
    /// When a new thread's switches were last read from `/proc`.
    last_late_read_ns: u64,
}

impl Dispatcher {
    pub fn new(armed: Vec<Box<dyn ArmedSource>>, context: Context) -> Self {
        Self { running: Vec::with_capacity(armed.len()), armed, context, last_late_read_ns: 0 }
    }

    pub fn start_sources(&mut self, start: &mut Start) {
        for source in self.armed.drain(..) {
            self.running.push(source.start(&mut self.context, start));
        }
    }

    /// Makes one pass over the rings, up to `horizon_ns`, which is a time taken before this call.
    pub fn drain(&mut self, horizon_ns: u64) {
        // A thread takes its name only after its fork, so the names of agents' threads are looked up ahead.
        if let Some(lineage) = &mut self.context.threads.lineage {
            for task in self.context.events.rings.threads_named(ThreadEntry::is_perftaps) {
                if task.tid != task.pid.main_thread() {
                    lineage.mark_agent(task);
                }
            }
        }
        for source in &mut self.running {
            source.look_ahead(&mut self.context);
        }
        let mut rings = std::mem::take(&mut self.context.events.rings);
        rings.drain(horizon_ns, self.sums_switches_from_ns(), |origin, item| match item {
            RingItem::Record(record) => {
                if self.context.follow(&record, &origin) {
                    self.dispatch_record(&record, &origin);
                }
            }
            RingItem::MoreSwitches { task, count } => {
                if !self.context.threads.lineage.as_ref().is_some_and(|lineage| lineage.is_agent(task)) {
                    self.dispatch(&Event::MoreSwitches { task, count });
                }
            }
            RingItem::Gap if origin.kind == RingKind::Tracker => {
                self.context.note_tracker_gap();
                self.dispatch(&Event::TrackerGap);
            }
            RingItem::Gap => {}
        });
        self.context.events.rings = rings;

        for news in self.context.watch_new_threads() {
            self.dispatch_news(&news, horizon_ns);
        }
        for agent in self.context.end_pass(horizon_ns) {
            self.dispatch(&Event::AgentThread { task: agent.task, row: agent.row });
        }
    }

    /// Returns the time from which runs of switch records may be summed. No run may straddle a time at which
    /// counting begins, as it does at the start and after each thread that was read from `/proc`.
    fn sums_switches_from_ns(&self) -> u64 {
        let needs_each_switch = self.context.events.plan.is_off_cpu || !self.context.displacements.is_empty();
        if needs_each_switch {
            return u64::MAX;
        }
        self.context.start_ns.max(self.last_late_read_ns)
    }

    fn dispatch_record(&mut self, record: &PerfRecord<'_>, origin: &ItemOrigin) {
        let is_in_window = origin.time_ns >= self.context.start_ns;
        if self.context.note_record(record, origin, is_in_window) {
            self.dispatch(&Event::Record { record, origin, is_in_window });
        }
        if let PerfRecord::Switch { task, out: true, .. } = *record
            && !self.context.displacements.is_empty()
            && let Some(length_ns) = self.context.displacements.remove(&(task.tid, origin.time_ns))
            && let Some(row) = self.context.threads.lineage.as_ref().and_then(|lineage| lineage.row_of(task))
            && is_in_window
        {
            self.dispatch(&Event::Displaced { task, row, length_ns });
        }
    }

    /// Reports what the follower has read from `/proc`, as far as possible as a tracker would have.
    fn dispatch_news(&mut self, news: &News, now_ns: u64) {
        let at = |time_ns| ItemOrigin { kind: RingKind::Tracker, cpu: 0, time_ns, max_stack_bytes: 0 };
        let start_ns = self.context.start_ns;
        match *news {
            News::Fork { task, creator } => {
                self.dispatch_record(&PerfRecord::Fork { task, creator }, &at(now_ns))
            }
            News::Watched { ref thread, ref name } => {
                self.last_late_read_ns = self.last_late_read_ns.max(thread.read_ns);
                self.dispatch_name(thread.task, name, &at(now_ns));
                self.dispatch(&Event::Late { thread, is_born_in_window: thread.born_ns >= start_ns });
            }
            News::Unseen { task, born_ns } => {
                let life_ns = now_ns.saturating_sub(born_ns);
                self.dispatch(&Event::Unseen { task, life_ns, is_born_in_window: born_ns >= start_ns });
                self.dispatch_record(&PerfRecord::Exit(task), &at(born_ns));
            }
            News::Rewatched { task, ref name } => self.dispatch_name(task, name, &at(now_ns)),
            News::Exit(task) => self.dispatch_record(&PerfRecord::Exit(task), &at(now_ns)),
        }
    }

    fn dispatch_name(&mut self, task: Task, name: &str, origin: &ItemOrigin) {
        if self.context.stacks.as_ref().is_some_and(|stacks| !stacks.has_name(task.tid, name)) {
            self.dispatch_record(&PerfRecord::Comm { task, name: name.as_bytes(), by_exec: false }, origin);
        }
    }

    fn dispatch(&mut self, event: &Event<'_>) {
        for source in &mut self.armed {
            source.observe(event);
        }
        for source in &mut self.running {
            source.observe(&mut self.context, event);
        }
    }

    /// Polls every source, and returns the shortest delay that any of them asks for.
    fn poll(&mut self) -> Option<Duration> {
        let delay = self.running.iter_mut().filter_map(|source| source.poll(&mut self.context)).min();
        self.context.forget_new_samples();
        let stacks = self.context.stacks.as_ref().filter(|_| !self.running.is_empty());
        let mapping_delay = stacks.and_then(|stacks| stacks.mapping_delay());
        delay.into_iter().chain(self.context.following_delay()).chain(mapping_delay).min()
    }

    /// Returns how long the CPUs' rings of samples need not be polled, after a pass that has found `samples` in them.
    fn paced_delay(&self, samples: u64, elapsed_ns: u64) -> Option<Duration> {
        let Context { events, threads, .. } = &self.context;
        let pass = Pass {
            period_ns: events.plan.nominal_period_ns.filter(|_| !events.plan.is_prompt)?,
            samples_per_wakeup: events.rings.samples_per_wakeup_of_cpus()?,
            cpus: events.rings.cpu_rings().filter(|ring| ring.kind == RingKind::Samples).count(),
            // A per-CPU measurement has one timer for each CPU, and no lineage.
            threads: threads.lineage.as_ref().map_or(0, |lineage| lineage.threads().len()),
            samples,
            elapsed_ns,
        };
        pass.delay_in_place_of_wakeups()
    }

    /// Drains the rings up to the checkpoint's time, and has every source add to the checkpoint.
    pub fn fill(&mut self, checkpoint: &mut Checkpoint) {
        self.drain(checkpoint.time_ns);
        // Each source is polled only when its turn comes, so that no poll delays an earlier source's
        // readings.
        for source in &mut self.running {
            source.poll(&mut self.context);
            source.checkpoint(&mut self.context, checkpoint);
        }
        self.context.forget_new_samples();
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        for source in &mut self.running {
            source.stop();
        }
    }
}

/// A dispatcher that the control thread shares with the drain thread.
pub struct SharedDispatcher {
    // This is declared first, so that the thread ends before the rings that it polls are closed.
    drain_thread: Option<Poller>,
    dispatcher: Arc<Mutex<Dispatcher>>,
}

impl SharedDispatcher {
    /// Starts the drain thread, if there are rings. If the thread cannot be started, the rings are drained
    /// only at checkpoints, and the records that this loses are reported.
    pub fn new(dispatcher: Dispatcher) -> Self {
        let dispatcher = Arc::new(Mutex::new(dispatcher));
        Self { drain_thread: start_drain_thread(&dispatcher), dispatcher }
    }

    pub fn lock(&self) -> MutexGuard<'_, Dispatcher> {
        self.dispatcher.lock()
    }

    /// Makes the drain thread poll the sources now.
    pub fn wake(&self) {
        if let Some(thread) = &self.drain_thread {
            thread.waker.wake();
        }
    }
}

fn start_drain_thread(dispatcher: &Arc<Mutex<Dispatcher>>) -> Option<Poller> {
    let rings = dispatcher.lock().context.events.rings.wakeup_descriptors();
    // The tracers of GPUs need polling even where perf is forbidden.
    if rings.is_empty() && !dispatcher.lock().context.events.plan.traces_gpu {
        return None;
    }
    let shared = Arc::clone(dispatcher);
    let drain = move |polled: &mut Polled| {
        let mut dispatcher = shared.lock();
        let (last_pass_ns, now_ns) = (dispatcher.context.drained_until_ns, clock::monotonic_ns());
        let samples = dispatcher.context.events.rings.unread_samples_of_cpus();
        dispatcher.drain(now_ns);
        let mut delay = dispatcher.poll();
        if let Some(paced) = dispatcher.paced_delay(samples, now_ns.saturating_sub(last_pass_ns)) {
            delay = Some(delay.map_or(paced, |delay| delay.min(paced)));
            let rings =
                dispatcher.context.events.rings.cpu_rings().filter(|ring| ring.kind == RingKind::Samples);
            polled.skipped_once.extend(rings.map(|ring| ring.fd.as_raw_fd()));
        }
        for ring in dispatcher.context.events.rings.polled_elsewhere.drain(..) {
            polled.remove(ring);
        }
        delay.and_then(|delay| delay.try_into().ok()).unwrap_or(PollTimeout::NONE)
    };
    // SAFETY: the descriptors are the dispatcher's, which `drain` keeps alive.
    let thread = unsafe { Poller::start(rings, drain) }.ok()?;
    let context = &mut dispatcher.lock().context;
    context.threads.agent_threads.push(thread.tid);
    context.drain_thread = Some(Arc::clone(&thread.waker));
    Some(thread)
}
