//! The interface between the collector and a source of data.
//!
//! A source goes through these steps. All run under one lock, on the control thread or the drain thread.
//!
//! 1. **Arm.** The source's own `arm` function, which `list.rs` calls, does all the slow preparation.
//! 2. **Start.** [`ArmedSource::start`] turns it into a [`RunningSource`]. The user is waiting for this.
//! 3. **Poll.** After each pass over the rings, [`RunningSource::poll`] does the source's periodic work.
//! 4. **Checkpoint.** About once a second, [`RunningSource::checkpoint`] reports what is new.
//! 5. **Stop.** After the last checkpoint, [`RunningSource::stop`] undoes what the start did to the job.
//!
//! A source does not know whether its frames go to a window file or to the flight recorder.

use std::time::Duration;

use perftap_common::clock;
use perftap_common::recording::frame::{Counter, Counts, Frame, Missing, Reading, Row, Scope};

use super::context::Context;
use super::context::late_thread::LateThread;
use super::context::stage::StackStage;
use crate::perf::descriptor_pool::CounterReading;
use crate::perf::plan::Plan;
use crate::perf::record::{PerfRecord, Task};
use crate::perf::rings::ItemOrigin;

/// A source that is ready to start. It may be dropped without ever starting.
pub trait ArmedSource: Send {
    /// Returns a stage that is to run on every stack after unwinding. It is called once.
    fn stack_stage(&mut self) -> Option<Box<dyn StackStage>> {
        None
    }

    /// Follows the job until the start.
    fn observe(&mut self, _event: &Event<'_>) {}

    /// Says that the start will not come at once, so that there is time to make it faster.
    fn hold(&mut self, _context: &Context) {}

    /// Says that the job has changed during the hold, and that `context` has been read again.
    fn reload(&mut self, _context: &Context) {}

    /// Starts measuring. It must be quick: see [`RunningSource::finish_start`].
    fn start(self: Box<Self>, context: &mut Context, start: &mut Start) -> Box<dyn RunningSource>;
}

/// A source that is measuring.
pub trait RunningSource: Send {
    /// Does the part of the start that can wait until the controller has its answer. It may be called
    /// more than once.
    fn finish_start(&mut self, _context: &Context) {}

    /// Looks at records that the coming pass over the rings is about to deliver, or that follow those.
    fn look_ahead(&mut self, _context: &mut Context) {}

    /// Handles one event. This runs for every sample. The rings are being read, so `context` has none.
    fn observe(&mut self, _context: &mut Context, _event: &Event<'_>) {}

    /// Does periodic work, after each pass over the rings and just before each checkpoint. Returns the
    /// longest delay until the next call, if the source needs one even while the rings are quiet.
    ///
    /// A measurement with no rings has no drain thread, and polls only before checkpoints.
    fn poll(&mut self, _context: &mut Context) -> Option<Duration> {
        None
    }

    /// Takes any readings that must not be later than the time of the coming checkpoint.
    fn prepare_checkpoint(&mut self) {}

    /// Adds what is new since the last checkpoint. All records up to its time have been observed.
    fn checkpoint(&mut self, context: &mut Context, checkpoint: &mut Checkpoint);

    /// Returns what the source has failed to see so far. These are written once, at the end of a file.
    fn caveats(&self, _context: &Context) -> Vec<String> {
        Vec::new()
    }

    /// Ends the measurement. It is called once, just before the source is dropped.
    fn stop(&mut self) {}
}

/// Returns the delay with which [`RunningSource::poll`] is not called again before `time_ns`.
pub fn delay_until(time_ns: u64) -> Duration {
    // The poller's timeout is in whole milliseconds, and is rounded down.
    Duration::from_nanos(time_ns.saturating_sub(clock::monotonic_ns())) + Duration::from_millis(1)
}

/// Something that the dispatcher has learned from the rings.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// A perf record about the job. Records come in order of time.
    Record { record: &'a PerfRecord<'a>, origin: &'a ItemOrigin, is_in_window: bool },
    /// The thread of the switch record before this event has left the same CPU `count` more times in the window.
    /// This stands for those records unless off-CPU time or a displacement needs each of them.
    MoreSwitches { task: Task, count: u64 },
    /// A tracker's ring was full, so fork, exit, comm, mmap and switch records may be missing.
    TrackerGap,
    /// A thread that inherited the events of row `row` has turned out to be another agent's. Its fork may
    /// already have been reported as the job's.
    AgentThread { task: Task, row: usize },
    /// The switch record before this event was of a thread in row `row` that one of the agent's own threads has
    /// preempted, for `length_ns`.
    Displaced { task: Task, row: usize, length_ns: u64 },
    /// A new thread that inherited no tracker has got one. Its fork has been reported.
    Late { thread: &'a LateThread, is_born_in_window: bool },
    /// A new thread that inherited no tracker has ended without one, within `life_ns`. Its exit follows.
    Unseen { task: Task, life_ns: u64, is_born_in_window: bool },
}

/// The start of a measurement.
pub struct Start {
    /// The time of the start, on the monotonic clock.
    pub time_ns: u64,
    /// The perf counters as they were at that time.
    pub perf_counts: Vec<CounterReading>,
    /// The counters of the recording: first those of the plan, and then any that sources append. A
    /// counter's index here is its number in [`Checkpoint::add_row`].
    pub counters: Vec<Counter>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckpointKind {
    /// A periodic checkpoint of a window file.
    Flush,
    /// The checkpoint that completes a window file. Others still follow if that was for an `exec` that
    /// failed.
    Last,
    /// A checkpoint of the flight recorder. Earlier ones may expire, so a peak must cover only the time
    /// since the previous one. With `ends_tables`, all thread and stack numbers are invalid afterwards.
    Retained { ends_tables: bool },
}

/// What the sources report at one checkpoint.
pub struct Checkpoint {
    pub kind: CheckpointKind,
    /// The time of the checkpoint, on the monotonic clock.
    pub time_ns: u64,
    /// The perf counters as they were at that time.
    pub perf_counts: Vec<CounterReading>,
    /// The `Counts` frame, which all sources share.
    pub counts: Counts,
    /// The sources' own frames. They are written after the table entries that they refer to.
    pub frames: Vec<Frame>,
}

impl Checkpoint {
    /// Reports a counter's total since the start. The collector leaves out rows that have not changed.
    pub fn add_row(&mut self, scope: Scope, counter: usize, reading: Reading) {
        self.counts.rows.push(Row { scope, counter: counter as u32, reading });
    }

    /// Marks one of the plan's counters as missing, there and in the recording.
    pub fn withdraw(&mut self, plan: &mut Plan, counter: usize, missing: Missing) {
        plan.counters[counter].counter.source = Err(missing.clone());
        self.counts.withdrawn.push((counter as u32, missing));
    }

    pub fn is_last(&self) -> bool {
        self.kind == CheckpointKind::Last
    }
}
