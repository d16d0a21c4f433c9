//! Takes a set of sources through one measurement, and joins what they report into recording frames.
//!
//! An [`ArmedCollector`] can only wait or start, and only the [`Collector`] that it becomes has checkpoints.
//! Dropping a collector stops its sources and closes its events.

use std::collections::HashMap;
use std::time::Duration;

use perftap_common::clock;
use perftap_common::process::Tid;
use perftap_common::recording::dump::Dump;
use perftap_common::recording::frame::{Counter, Counts, Frame, Module, Reading, Scope};

use super::context::{Context, Target};
use super::dispatcher::{Dispatcher, SharedDispatcher};
use super::dump::{self, DumpSettings};
use super::source::{ArmedSource, Checkpoint, CheckpointKind, Start};
use crate::code::held_file::HeldFile;

/// After a start at an agreed instant, the agent sleeps for this long. The other agents on the host need
/// the CPUs to read their own baselines at that same instant.
const YIELD_DELAY: Duration = Duration::from_millis(2);

/// While the agent waits for an agreed instant, it empties the rings of samples this often.
const DISCARD_INTERVAL: Duration = Duration::from_millis(2);

/// Sources whose events are open, and that have not started.
pub struct ArmedCollector {
    dispatcher: SharedDispatcher,
    is_held: bool,
}

impl ArmedCollector {
    pub fn new(mut context: Context, mut sources: Vec<Box<dyn ArmedSource>>) -> Self {
        if let Some(stacks) = &mut context.stacks {
            stacks.stages.extend(sources.iter_mut().filter_map(|source| source.stack_stage()));
        }
        Self { dispatcher: SharedDispatcher::new(Dispatcher::new(sources, context)), is_held: false }
    }

    /// Keeps the CPU time and I/O of one of the agent's own threads out of the job's counts.
    pub fn exclude_thread(&self, tid: Tid) {
        self.dispatcher.lock().context.threads.agent_threads.push(tid);
    }

    pub fn dump(&self, settings: DumpSettings) -> Option<Dump> {
        dump_target(&self.dispatcher, settings)
    }

    /// Prepares for a wait before the start. Nothing is sampled until then.
    pub fn hold(&mut self) {
        if std::mem::replace(&mut self.is_held, true) {
            return;
        }
        let Dispatcher { armed, context, .. } = &mut *self.dispatcher.lock();
        context.events.set_samplers_enabled(false);
        context.threads.are_stats_stale = true;
        for source in armed {
            source.hold(context);
        }
    }

    /// Catches up with a job that has changed during the wait. Returns false if its threads are no longer
    /// those that the events were opened on.
    pub fn refresh(&mut self) -> bool {
        refresh(&mut self.dispatcher.lock())
    }

    /// Starts now, or at `at_ns` on the monotonic clock, which must be moments away.
    ///
    /// The counters are already running, because enabling or resetting inherited events races with new
    /// threads. A count is therefore the difference from the baseline that is read here, and samples are
    /// cut by their time.
    pub fn start(self, at_ns: Option<u64>) -> Collector {
        let mut dispatcher = self.dispatcher.lock();
        if self.is_held {
            refresh(&mut dispatcher);
            dispatcher.context.events.set_samplers_enabled(true);
        }
        let events = &mut dispatcher.context.events;
        // This thread holds the lock, so the drain thread cannot keep the rings from filling.
        while let Some(left_ns) = at_ns.and_then(|at_ns| at_ns.checked_sub(clock::monotonic_ns())) {
            std::thread::sleep(Duration::from_nanos(left_ns).min(DISCARD_INTERVAL));
            events.rings.discard_samples();
        }
        events.rings.discard_samples();
        let (unix_ns, time_ns) = (clock::unix_ns(), clock::monotonic_ns());
        let perf_counts = events.pool.read_counters();
        let span_ns = clock::monotonic_ns() - time_ns;
        if at_ns.is_some() {
            std::thread::sleep(YIELD_DELAY);
        }

        let counters = events.plan.counters.iter().map(|planned| planned.counter.clone()).collect();
        let mut start = Start { time_ns, perf_counts, counters };
        dispatcher.context.start_ns = time_ns;
        let agent_cpu_before_ns = dispatcher.context.threads.agent_cpu_ns();
        dispatcher.start_sources(&mut start);
        drop(dispatcher);
        Collector {
            dispatcher: self.dispatcher,
            start: StartTime { monotonic_ns: time_ns, unix_ns, span_ns },
            counters: start.counters,
            written_rows: HashMap::new(),
            agent_cpu_before_ns,
        }
    }
}

fn refresh(dispatcher: &mut Dispatcher) -> bool {
    dispatcher.drain(clock::monotonic_ns());
    let Dispatcher { armed, context, .. } = dispatcher;
    if !context.may_be_out_of_date() {
        return true;
    }
    let has_same_threads = context.reload();
    for source in armed {
        source.reload(context);
    }
    has_same_threads
}

/// Takes a dump of the measured processes, unless whole CPUs are measured. The rings are drained meanwhile.
fn dump_target(dispatcher: &SharedDispatcher, settings: DumpSettings) -> Option<Dump> {
    let tree = match &dispatcher.lock().context.target {
        Target::Tree(tree) => tree.clone(),
        Target::Cpus(_) => return None,
    };
    Some(dump::take(&tree.list(settings.kernel, &tree.roots(settings.kernel)).processes, settings))
}

/// When a measurement started.
#[derive(Clone, Copy)]
pub struct StartTime {
    pub monotonic_ns: u64,
    pub unix_ns: u64,
    /// How long it took to read the baselines of all counters.
    pub span_ns: u64,
}

/// Sources that are measuring.
pub struct Collector {
    dispatcher: SharedDispatcher,
    start: StartTime,
    counters: Vec<Counter>,
    /// The last reading that was written for each scope and counter.
    written_rows: HashMap<(Scope, u32), Reading>,
    agent_cpu_before_ns: u64,
}

impl Collector {
    pub fn start_time(&self) -> StartTime {
        self.start
    }

    /// Returns the counters as they were at the start.
    pub fn counters(&self) -> &[Counter] {
        &self.counters
    }

    /// Keeps the CPU time and I/O of one of the agent's own threads out of the job's counts.
    pub fn exclude_thread(&self, tid: Tid) {
        self.dispatcher.lock().context.threads.agent_threads.push(tid);
    }

    /// Does the part of the start that the controller need not wait for. It may be called more than once.
    pub fn finish_start(&self) {
        {
            let Dispatcher { running, context, .. } = &mut *self.dispatcher.lock();
            for source in running {
                source.finish_start(context);
            }
            context.threads.finish_start(context.kernel);
        }
        // The drain thread may be asleep with no timeout, and a source may now want to be polled.
        self.dispatcher.wake();
    }

    /// Tells the sources that the agent's own process is about to exit.
    pub fn announce_exit(&self) {
        self.dispatcher.lock().context.is_exiting = true;
    }

    /// Returns the table entries, samples and caveats that have not been returned before.
    pub fn take_pending_frames(&self) -> Vec<Frame> {
        self.dispatcher.lock().context.take_pending_frames()
    }

    /// Returns the frames that bring a recording up to now.
    pub fn checkpoint(&mut self, kind: CheckpointKind) -> Vec<Frame> {
        let dispatcher = &mut *self.dispatcher.lock();
        for source in &mut dispatcher.running {
            source.prepare_checkpoint();
        }
        let time_ns = clock::monotonic_ns();
        let perf_counts = dispatcher.context.events.pool.read_counters();
        let span_ns = clock::monotonic_ns() - time_ns;
        let counts = Counts { elapsed_ns: time_ns - self.start.monotonic_ns, span_ns, ..Counts::default() };
        let mut checkpoint = Checkpoint { kind, time_ns, perf_counts, counts, frames: Vec::new() };
        dispatcher.fill(&mut checkpoint);

        let context = &mut dispatcher.context;
        let mut counts = checkpoint.counts;
        counts.rows.retain(|row| {
            self.written_rows.insert((row.scope, row.counter), row.reading) != Some(row.reading)
        });
        counts.agent_cpu_ns = context.threads.agent_cpu_ns().saturating_sub(self.agent_cpu_before_ns);
        let mut frames = context.take_pending_frames();
        if let Some(stacks) = &mut context.stacks {
            frames.extend(stacks.take_jit_names(kind == CheckpointKind::Last).map(Frame::JitNames));
        }
        frames.push(Frame::Counts(counts));
        frames.extend(context.threads.take_changed_births().map(Frame::Births));
        frames.extend(checkpoint.frames);
        if let (CheckpointKind::Retained { ends_tables: true }, Some(stacks)) = (kind, &mut context.stacks) {
            stacks.start_new_tables();
        }
        frames
    }

    pub fn dump(&self, settings: DumpSettings) -> Option<Dump> {
        dump_target(&self.dispatcher, settings)
    }

    /// Returns what the measurement has failed to see so far.
    pub fn caveats(&self) -> Vec<String> {
        let Dispatcher { running, context, .. } = &*self.dispatcher.lock();
        let mut caveats: Vec<String> = running.iter().flat_map(|source| source.caveats(context)).collect();
        caveats.extend(context.caveats());
        caveats
    }

    /// Returns the file of a sampled module, if it is still open. Its path may name another file by now.
    pub fn module_file(&self, module: &Module) -> Option<HeldFile> {
        self.dispatcher.lock().context.stacks.as_ref()?.module_file(module)
    }

    #[cfg(test)]
    pub fn inspect<T>(&self, read: impl FnOnce(&Context) -> T) -> T {
        read(&self.dispatcher.lock().context)
    }
}
