//! Shows that a new source, with a stage of its own, needs nothing but an entry in the list of sources to
//! reach both a window file and the flight recorder.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use perftap_common::control::{Begins, Slot, Snapshot, WindowOrder};
use perftap_common::process::{Pid, Stat, Tid};
use perftap_common::recording::frame::{
    Counter, Ending, Frame, Location, Reading, Scope, Source, Unit, Wait,
};
use perftap_common::recording::window_file::WindowFile;
use perftap_common::recording::{WindowNumber, directory};
use perftap_common::spec::Spec;

use super::flight_recorder::FlightRecorder;
use super::measurement::{ArmedMeasurement, Measurement, Owner};
use super::window::OpenWindow;
use super::writer::ModuleCopier;
use crate::kernel::Linux;
use crate::perf::record::{PerfSample, Task};
use crate::perf::rings::{ItemOrigin, RingKind};
use crate::proc::tree::ProcessTree;
use crate::sources::context::Context;
use crate::sources::context::stage::{StackStage, UnwoundStack};
use crate::sources::dump::DumpPolicy;
use crate::sources::list::arm_all;
use crate::sources::source::{ArmedSource, Checkpoint, RunningSource, Start};

const WINDOW: WindowNumber = WindowNumber(1);

/// The thread that the source reports. It does not exist, so no real source reports it too.
const DEVICE: Task = Task { pid: Pid(u32::MAX), tid: Tid(u32::MAX) };

/// A stage that makes a script's function the outermost stack frame of every stack.
struct ScriptStage;

impl StackStage for ScriptStage {
    fn amend(&mut self, stack: &mut UnwoundStack<'_>) {
        stack.locations.push(stack.tables.intern_location(Location::Jit("train_step".into())));
    }
}

struct ArmedDevice {
    is_stopped: Arc<AtomicBool>,
}

impl ArmedSource for ArmedDevice {
    fn stack_stage(&mut self) -> Option<Box<dyn StackStage>> {
        Some(Box::new(ScriptStage))
    }

    fn start(self: Box<Self>, _context: &mut Context, start: &mut Start) -> Box<dyn RunningSource> {
        let counter = start.counters.len();
        start.counters.push(Counter {
            name: "launches".into(),
            unit: Unit::Events,
            source: Ok(Source::Perf),
        });
        Box::new(RunningDevice { counter, checkpoints: 0, is_stopped: self.is_stopped })
    }
}

/// A source that at its Nth checkpoint has counted 10 more launches, and reports one wait of N nanoseconds.
struct RunningDevice {
    counter: usize,
    checkpoints: u64,
    is_stopped: Arc<AtomicBool>,
}

impl RunningSource for RunningDevice {
    fn checkpoint(&mut self, context: &mut Context, checkpoint: &mut Checkpoint) {
        self.checkpoints += 1;
        checkpoint.add_row(Scope::Process(DEVICE.pid), self.counter, Reading::exact(10 * self.checkpoints));
        let sample = PerfSample {
            task: DEVICE,
            period: 0,
            event_id: None,
            kernel_chain: Default::default(),
            user_chain: Default::default(),
            registers: Default::default(),
            stack: &[],
        };
        let origin =
            ItemOrigin { kind: RingKind::Samples, cpu: 0, time_ns: checkpoint.time_ns, max_stack_bytes: 0 };
        let stack = context.stacks.as_mut().unwrap().intern_stack(&sample, &origin).unwrap();
        let wait = Wait {
            thread: stack.thread,
            node: stack.node,
            whole: true,
            times: 1,
            blocked_ns: self.checkpoints,
        };
        checkpoint.frames.push(Frame::Waits(vec![wait]));
    }

    fn caveats(&self, _context: &Context) -> Vec<String> {
        vec!["the device is imaginary".into()]
    }

    fn stop(&mut self) {
        self.is_stopped.store(true, SeqCst);
    }
}

/// Off-CPU time makes the plan take stacks, whatever this user is allowed to measure.
fn spec() -> Spec {
    Spec { counters: Vec::new(), rate: None, off_cpu: true, ..Spec::default() }
}

/// Measures a child process with all real sources and the new one.
fn start_measuring(is_stopped: &Arc<AtomicBool>) -> Measurement {
    let mut job = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let process = Stat::read(Pid(job.id())).unwrap().id;
    let (session, slot) = ("new-source".parse().unwrap(), Slot::new(process, true));
    let owner = Owner {
        python: Default::default(),
        kernel: &Linux,
        session: &session,
        slot: &slot,
        helper: None,
        agents_on_node: 1,
        rings: Default::default(),
    };
    let list = |context: &Context| {
        let mut sources = arm_all(context, &spec(), None);
        sources.push(Box::new(ArmedDevice { is_stopped: Arc::clone(is_stopped) }));
        sources
    };
    let armed =
        ArmedMeasurement::arm_sources(&owner, ProcessTree::new(process, None), &spec(), false, list).unwrap();
    let measurement = armed.start(None);
    // `wait` closes the job's input first, which ends it.
    job.wait().unwrap();
    measurement
}

/// Checks that the window file is sound and has the new source's data, and returns its launches and waits.
fn read_device_data(output: &Path) -> (u64, Vec<u64>) {
    let path = directory::window_files(output, WINDOW).unwrap().remove(0);
    let file = WindowFile::read(&std::fs::read(path).unwrap()).unwrap();
    assert_eq!((file.flaw, file.ending), (None, Some(Ending::Stopped)));
    assert!(file.caveats.contains(&"the device is imaginary".into()));

    let mut waits_ns = Vec::new();
    for wait in file
        .waits
        .iter()
        .flat_map(|checkpoint| &checkpoint.waits)
        .filter(|wait| file.profile.threads[wait.thread as usize].tid == DEVICE.tid)
    {
        let outermost = file.profile.stack(wait.node).last().unwrap();
        assert_eq!(file.profile.locations[outermost as usize], Location::Jit("train_step".into()));
        waits_ns.push(wait.blocked_ns);
    }
    let counter = file.begin.counters.iter().position(|counter| counter.name == "launches").unwrap();
    (file.readings[&(Scope::Process(DEVICE.pid), counter as u32)].value, waits_ns)
}

#[test]
fn a_new_source_and_its_stage_reach_a_window_file() {
    let (output, is_stopped) = (tempfile::tempdir().unwrap(), Arc::default());
    let order = WindowOrder {
        id: 1,
        window: WINDOW,
        label: None,
        spec: spec(),
        duration_ns: None,
        begins: Begins::Now(0),
        is_partial: false,
        clock: None,
        cause: None,
    };
    let mut window =
        OpenWindow::open(start_measuring(&is_stopped), &order, output.path(), false, None, None).unwrap();
    window.flush(None).unwrap();
    window.flush(None).unwrap();
    window.end(Ending::Stopped, None, None).unwrap();
    assert_eq!(read_device_data(output.path()), (30, vec![1, 2, 3]));

    assert!(!is_stopped.load(SeqCst));
    drop(window);
    assert!(is_stopped.load(SeqCst));
}

#[test]
fn a_new_source_and_its_stage_reach_the_flight_recorder() {
    let output = tempfile::tempdir().unwrap();
    // With a length of 1 ns, only the last checkpoint is retained.
    let (mut recorder, mut measurement) = (FlightRecorder::new(1), start_measuring(&Arc::default()));
    recorder.begin_part(&measurement, Vec::new());
    for _ in 0..3 {
        recorder.checkpoint(&mut measurement);
    }
    assert!(recorder.tested_history().unwrap().latest("launches").unwrap() > 0.0);

    let snapshot = Snapshot { id: 1, window: WINDOW, label: None, cause: None };
    let dump_settings = DumpPolicy { harmless_filters: None, is_reading_forbidden: false }.settings();
    let copier = &mut ModuleCopier::default();
    recorder.save(Some(&measurement), &snapshot, None, output.path(), copier, dump_settings).unwrap();
    assert_eq!(read_device_data(output.path()), (10, vec![3]));
}
