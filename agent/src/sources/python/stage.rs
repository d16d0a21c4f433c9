//! Adds to each sample of a Python thread either its Python frames, or a mark that says they were not read.

use std::sync::Arc;

use parking_lot::Mutex;
use perftap_common::process::Tid;

use super::insert::{self, LocationCache};
use super::interpreters::Interpreters;
use super::reading::Reading;
use crate::perf::record::Task;
use crate::perf::rings::RingKind;
use crate::runtime::QuickMap;
use crate::sources::context::stage::{StackStage, UnwoundStack};

/// What the stage and its source share. Both run under the dispatcher's lock.
pub struct StageState {
    pub interpreters: Interpreters,
    /// The held readings, by the thread and the time of their samples.
    pub held: QuickMap<(Tid, u64), Reading>,
    /// The threads whose latest samples had no held reading, with the CPUs of those samples, the last one last.
    pub unread: Vec<(Task, u32)>,
}

impl StageState {
    pub fn note_unread(&mut self, task: Task, cpu: u32) {
        self.unread.retain(|other| *other != (task, cpu));
        self.unread.push((task, cpu));
    }
}

pub struct PythonStage {
    stage_state: Arc<Mutex<StageState>>,
    locations: LocationCache,
}

impl PythonStage {
    pub fn new(stage_state: Arc<Mutex<StageState>>) -> Self {
        Self { stage_state, locations: QuickMap::default() }
    }
}

impl StackStage for PythonStage {
    fn amend(&mut self, stack: &mut UnwoundStack<'_>) {
        if stack.origin.kind != RingKind::Samples {
            return;
        }
        let task = stack.task;
        let mut stage_state = self.stage_state.lock();
        let Some(interpreter) = stage_state.interpreters.of(task.pid, stack.code) else { return };
        let reading = stage_state.held.remove(&(task.tid, stack.origin.time_ns));
        let python = reading
            .filter(|reading| reading.interpreter.as_ref() == Some(&interpreter))
            .and_then(|reading| reading.stack);
        if let Some(python) = python.as_ref().filter(|python| !python.frames.is_empty()) {
            drop(stage_state);
            return insert::add_frames(stack, python, &interpreter, &mut self.locations);
        }

        let native = stack.user_frames;
        let innermost_in =
            |code: &std::ops::Range<u64>| native.iter().position(|frame| code.contains(&frame.address.0));
        let innermost_loop = innermost_in(&interpreter.eval);
        // A thread that has no reading may be running Python if it is anywhere in the interpreter.
        let position =
            innermost_loop.or_else(|| innermost_in(&interpreter.image).filter(|_| python.is_none()));
        // A cut stack may lack the interpreter's frames, so a main thread is always taken to run Python.
        let is_cut_main = python.is_none() && !*stack.is_whole && task.tid == task.pid.main_thread();
        let Some(position) = position.map(|index| index + 1).or(is_cut_main.then_some(native.len())) else {
            return;
        };
        stage_state.note_unread(task, stack.origin.cpu);
        insert::mark_unread(stack, position, &interpreter);
    }

    fn forget_locations(&mut self) {
        self.locations.clear();
    }
}
