//! The source of Python frames, for any CPython that is already running.
//!
//! Python's frames are on the heap, so a sample's copy of the stack lacks them, and a moment later they have
//! changed. So each sample wakes a *reader* on its own CPU, which preempts the thread and copies its frames.
//! Nothing of this runs, and no sample wakes anything, until the job turns out to run Python.
//!
//! | module | job |
//! |---|---|
//! | `interpreters` | Knows which processes run CPython |
//! | `readers`, `reader` | The threads that samples wake |
//! | `cpython` | Reads the interpreter's structures |
//! | `reading` | Checks whether a thread had stayed as it was sampled |
//! | `stage`, `insert`, `interleave` | Add the frames to the sample's stack |
//! | `direct` | Reads a thread with no reader, for dumps and blocked stacks |
//! | `own`, `copied` | The frames that a thread copies for itself as it calls a GPU runtime |

mod copied;
mod cpython;
mod direct;
mod insert;
mod interleave;
mod interpreters;
#[cfg(feature = "preload")]
pub mod own;
mod reader;
mod readers;
mod reading;
mod stage;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use perftap_common::process::Tid;

use super::context::Context;
use super::context::stage::StackStage;
use super::source::{ArmedSource, Checkpoint, Event, RunningSource, Start};
use crate::kernel::explain;
use crate::perf::record::{PerfRecord, Task};
use crate::runtime::QuickMap;
pub use direct::DirectReader;
use interpreters::{Interpreters, changed_process};
use reader::ReaderSetup;
use readers::Readers;
use reading::{Reading, ReadingValidator};
use stage::{PythonStage, StageState};

/// A reader wakes the drain thread when its ring is filling. One that cannot get its CPU does not, so the rings are
/// also drained after this many sampling periods.
const PERIODS_PER_PASS: u64 = 12;
const MIN_PASS_INTERVAL: Duration = Duration::from_millis(2);

/// A per-CPU window has no such source, because it would read the memory of every user's processes.
pub fn arm(context: &Context) -> Option<Box<dyn ArmedSource>> {
    let plan = &context.events.plan;
    if plan.sampler.is_none() || context.is_per_cpu() {
        return None;
    }
    let interpreters = Interpreters::new(context.kernel, !context.python.is_forbidden);
    let stage_state = StageState { interpreters, held: QuickMap::default(), unread: Vec::new() };
    Some(Box::new(Python {
        stage_state: Arc::new(Mutex::new(stage_state)),
        readers: None,
        validator: ReadingValidator::default(),
        looks_at_initial_threads: plan.is_prompt,
    }))
}

/// The armed and the running source are one type, because all its work begins after the start.
struct Python {
    stage_state: Arc<Mutex<StageState>>,
    /// This is `None` until some thread runs Python.
    readers: Option<Readers>,
    validator: ReadingValidator,
    /// Whether the next poll is to look for interpreters, without waiting for their samples.
    looks_at_initial_threads: bool,
}

impl ArmedSource for Python {
    fn stack_stage(&mut self) -> Option<Box<dyn StackStage>> {
        Some(Box::new(PythonStage::new(Arc::clone(&self.stage_state))))
    }

    fn start(self: Box<Self>, _context: &mut Context, _start: &mut Start) -> Box<dyn RunningSource> {
        self
    }
}

impl RunningSource for Python {
    /// Validates the new readings. Their switch records come after their samples, so those are read ahead.
    fn look_ahead(&mut self, context: &mut Context) {
        let Some(readers) = &self.readers else { return };
        let mut by_thread: QuickMap<Tid, Vec<Reading>> = QuickMap::default();
        for reading in readers.take_readings() {
            by_thread.entry(reading.task.tid).or_default().push(reading);
        }
        if by_thread.is_empty() {
            return;
        }
        context.events.rings.peek_at_trackers(&mut |record, time_ns| {
            if let PerfRecord::Switch { task, out, is_preempted } = *record {
                for reading in by_thread.get_mut(&task.tid).into_iter().flatten() {
                    reading.note_switch(time_ns, out, is_preempted);
                }
            }
        });
        let held = &mut self.stage_state.lock().held;
        for reading in by_thread.into_values().flatten() {
            let (tid, verdict) = (reading.task.tid, self.validator.validate(&reading));
            if let Some(displacement) = verdict.displacement {
                context.displacements.insert((tid, displacement.from_ns), displacement.length_ns);
            }
            if verdict.is_held {
                held.insert((tid, reading.sample_ns), reading);
            }
        }
    }

    fn observe(&mut self, context: &mut Context, event: &Event<'_>) {
        match *event {
            Event::Record { record: PerfRecord::Sample(sample), origin, .. } => {
                self.note_sample(context, sample.task, origin.cpu)
            }
            _ => {
                if let Some(pid) = changed_process(event) {
                    self.stage_state.lock().interpreters.forget(pid);
                }
            }
        }
    }

    fn poll(&mut self, context: &mut Context) -> Option<Duration> {
        let unread = self.take_unread_threads(context);
        if !unread.is_empty() && self.readers.is_none() {
            self.readers = self.prepare_readers(context);
            context.events.make_cpu_samplers_prompt();
        }
        let drained_until_ns = context.drained_until_ns;
        let readers = self.readers.as_mut()?;
        self.stage_state.lock().held.retain(|(_, sample_ns), _| *sample_ns > drained_until_ns);
        context.displacements.retain(|(_, from_ns), _| *from_ns > drained_until_ns);

        let has_work =
            unread.iter().any(|(_, cpu)| !readers.is_settled(*cpu)) && !context.events.has_new_filter();
        if has_work {
            for (task, cpu) in unread {
                readers.serve(task, cpu, &mut context.events.rings);
            }
            context.threads.agent_threads.append(&mut readers.new_threads);
        }
        // The source of samples is polled before this one, and may now have samplers to replace.
        if has_work && context.events.has_outdated_samplers {
            return Some(Duration::ZERO);
        }
        let period_ns = context.events.plan.rough_period_ns();
        Some(Duration::from_nanos(PERIODS_PER_PASS * period_ns).max(MIN_PASS_INTERVAL))
    }

    /// The frames themselves are in the context's tables, which the collector writes.
    fn checkpoint(&mut self, _context: &mut Context, _checkpoint: &mut Checkpoint) {}

    fn caveats(&self, context: &Context) -> Vec<String> {
        let mut caveats = self.stage_state.lock().interpreters.caveats.clone();
        let Some(readers) = &self.readers else { return caveats };
        if context.events.has_new_filter() {
            caveats.push(explain::READERS_UNDER_SECCOMP.into());
        } else if context.events.has_outdated_samplers {
            caveats.push(
                "Python began during the window, too late for its frames to be read; open a window while it runs".into(),
            );
        } else if !readers.unserved_cpus.is_empty() {
            caveats.push(
                "Python's frames were not read on the CPUs where the agent could start no thread; raise the job's \
                 limit on threads, or give the agent the job's cpuset, as `perftap run` does"
                    .into(),
            );
        }
        caveats
    }

    fn stop(&mut self) {
        self.readers = None;
    }
}

impl Python {
    /// Asks for a reader on any CPU whose ring has prompt samples, even of other programs than Python. Otherwise
    /// each would wake the drain thread, whose context switches cannot be told from the job's.
    fn note_sample(&mut self, context: &Context, task: Task, cpu: u32) {
        let has_prompt_cpu_rings = context.events.plan.is_prompt && context.threads.follower.is_none();
        if has_prompt_cpu_rings && self.readers.as_ref().is_none_or(|readers| !readers.is_settled(cpu)) {
            self.stage_state.lock().note_unread(task, cpu);
        }
    }

    /// Returns the threads that run Python and may lack a reader, each with its latest CPU.
    fn take_unread_threads(&mut self, context: &Context) -> Vec<(Task, u32)> {
        let stage_state = &mut *self.stage_state.lock();
        if let Some(stacks) = &context.stacks
            && std::mem::take(&mut self.looks_at_initial_threads)
        {
            for thread in &context.threads.initial {
                let (pid, tid) = (thread.pid, thread.tid);
                if tid == pid.main_thread() && stage_state.interpreters.of(pid, stacks.code()).is_some() {
                    stage_state.unread.push((Task { pid, tid }, thread.stat.last_cpu));
                }
            }
        }
        std::mem::take(&mut stage_state.unread)
    }

    fn prepare_readers(&self, context: &Context) -> Option<Readers> {
        Some(Readers::new(ReaderSetup {
            kernel: context.kernel,
            registry: Arc::clone(&self.stage_state.lock().interpreters.registry),
            drain_thread: context.drain_thread.clone()?,
            filters: Arc::clone(&context.events.filters),
        }))
    }
}
