//! Adds to each sample of a Python thread either its Python frames, or a mark that says they were not read.

use std::sync::Arc;

use parking_lot::Mutex;
use perftap_common::process::Tid;
use perftap_common::recording::frame::{Location, Mark};

use super::cpython::{Interpreter, PythonStack};
use super::interleave;
use super::interpreters::Interpreters;
use super::reading::Reading;
use crate::perf::record::Task;
use crate::perf::rings::RingKind;
use crate::runtime::QuickMap;
use crate::sources::context::stage::{StackStage, UnwoundStack};
use crate::unwind::{CodeLookup, Step};

/// The cache of locations is emptied when it has this many.
const MAX_LOCATIONS: usize = 50_000;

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
    /// The numbers of locations, by the id of their code and their offset in it.
    locations: QuickMap<(u64, u32), u32>,
}

impl PythonStage {
    pub fn new(stage_state: Arc<Mutex<StageState>>) -> Self {
        Self { stage_state, locations: QuickMap::default() }
    }

    fn add_frames(&mut self, stack: &mut UnwoundStack<'_>, python: &PythonStack, interpreter: &Interpreter) {
        if self.locations.len() >= MAX_LOCATIONS {
            self.locations.clear();
        }
        let native = stack.user_frames;
        let positions = interleave::positions(native, *stack.is_whole, &python.frames, interpreter);
        stack.locations.truncate(stack.locations.len() - native.len());
        let mut python_frames = python.frames.iter().zip(positions).peekable();
        for position in 0..=native.len() {
            while let Some((frame, _)) = python_frames.next_if(|(_, own)| *own == position) {
                let intern = || {
                    stack.tables.intern_location(Location::Python(Box::new(frame.code.line_at(frame.offset))))
                };
                let location = *self.locations.entry((frame.code.id, frame.offset)).or_insert_with(intern);
                stack.locations.push(location);
            }
            if position < native.len() && !is_trampoline(stack, position, interpreter) {
                stack.locations.push(native[position].location);
            }
        }
        if python.is_too_deep {
            stack.locations.push(stack.tables.intern_location(Location::Mark(Mark::UnreadPython)));
        }
        stack.thread_name.clone_from(&python.thread_name);
    }
}

impl StackStage for PythonStage {
    fn amend(&mut self, stack: &mut UnwoundStack<'_>) {
        if stack.origin.kind != RingKind::Samples {
            return;
        }
        let task = stack.sample.task;
        let mut stage_state = self.stage_state.lock();
        let Some(interpreter) = stage_state.interpreters.of(task.pid, stack.code) else { return };
        let reading = stage_state.held.remove(&(task.tid, stack.origin.time_ns));
        let python = reading
            .filter(|reading| reading.interpreter.as_ref() == Some(&interpreter))
            .and_then(|reading| reading.stack);
        if let Some(python) = python.as_ref().filter(|python| !python.frames.is_empty()) {
            drop(stage_state);
            return self.add_frames(stack, python, &interpreter);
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
        // Under `-X perf` the trampolines name the functions anyway.
        if position == native.len() || !is_trampoline(stack, position, &interpreter) {
            let mark = stack.tables.intern_location(Location::Mark(Mark::UnreadPython));
            stack.locations.insert(stack.locations.len() - native.len() + position, mark);
        }
    }

    fn forget_locations(&mut self) {
        self.locations.clear();
    }
}

/// Whether a native frame is one of the trampolines of `-X perf`: generated code that calls the interpreter's loop.
fn is_trampoline(stack: &mut UnwoundStack<'_>, index: usize, interpreter: &Interpreter) -> bool {
    let is_in_interpreter = |index: usize| interpreter.image.contains(&stack.user_frames[index].address.0);
    if interpreter.layout.minor < 12
        || is_in_interpreter(index)
        || (index > 0 && !is_in_interpreter(index - 1))
    {
        return false;
    }
    let mut code = stack.code.process_code(stack.sample.task.pid, stack.origin.time_ns, stack.tables);
    let point = code.look_up(stack.user_frames[index].address);
    point.is_some_and(|point| matches!(point.step, Step::ReturnAddressAt(_) | Step::InLinkRegister))
}
