//! Puts Python's frames into an unwound stack, or else the mark that says they were not read.

use perftap_common::recording::frame::{Location, Mark};

use super::cpython::{Interpreter, PythonStack};
use super::interleave::{self, FrameAnchor};
use crate::runtime::QuickMap;
use crate::sources::context::stage::UnwoundStack;
use crate::unwind::{CodeLookup, Step};

/// The cache of locations is emptied when it has this many.
const MAX_LOCATIONS: usize = 50_000;

/// The numbers of locations, by the id of their code and their offset in it.
pub type LocationCache = QuickMap<(u64, u32), u32>;

pub fn add_frames(
    stack: &mut UnwoundStack<'_>,
    python: &PythonStack,
    interpreter: &Interpreter,
    locations: &mut LocationCache,
) {
    if locations.len() >= MAX_LOCATIONS {
        locations.clear();
    }
    let (mut lines, mut anchors) = (Vec::new(), Vec::new());
    for frame in &python.frames {
        let intern =
            || stack.tables.intern_location(Location::Python(Box::new(frame.code.line_at(frame.offset))));
        lines.push(*locations.entry((frame.code.id, frame.offset)).or_insert_with(intern));
        anchors.push(FrameAnchor { is_entry: frame.is_entry, entry_address: frame.entry_address });
    }
    add_lines(stack, &lines, &anchors, interpreter);
    if python.is_too_deep {
        stack.locations.push(stack.tables.intern_location(Location::Mark(Mark::UnreadPython)));
    }
    stack.thread_name.clone_from(&python.thread_name);
}

/// Adds the locations of Python's frames, each of which has an anchor.
pub fn add_lines(
    stack: &mut UnwoundStack<'_>,
    lines: &[u32],
    anchors: &[FrameAnchor],
    interpreter: &Interpreter,
) {
    let native = stack.user_frames;
    let positions = interleave::positions(native, *stack.is_whole, anchors, interpreter);
    stack.locations.truncate(stack.locations.len() - native.len());
    let mut lines = lines.iter().zip(positions).peekable();
    for position in 0..=native.len() {
        while let Some((line, _)) = lines.next_if(|(_, own)| *own == position) {
            stack.locations.push(*line);
        }
        if position < native.len() && !is_trampoline(stack, position, interpreter) {
            stack.locations.push(native[position].location);
        }
    }
}

/// Adds the mark if the interpreter's loop is on the stack.
pub fn mark_unread_if_in_loop(stack: &mut UnwoundStack<'_>, interpreter: &Interpreter) {
    if let Some(index) =
        stack.user_frames.iter().position(|frame| interpreter.eval.contains(&frame.address.0))
    {
        mark_unread(stack, index + 1, interpreter);
    }
}

/// Adds the mark after the innermost `position` native frames.
pub fn mark_unread(stack: &mut UnwoundStack<'_>, position: usize, interpreter: &Interpreter) {
    let native_frames = stack.user_frames.len();
    // Under `-X perf` the trampolines name the functions anyway.
    if position == native_frames || !is_trampoline(stack, position, interpreter) {
        let mark = stack.tables.intern_location(Location::Mark(Mark::UnreadPython));
        stack.locations.insert(stack.locations.len() - native_frames + position, mark);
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
    let mut code = stack.code.process_code(stack.task.pid, stack.origin.time_ns, stack.tables);
    let point = code.look_up(stack.user_frames[index].address);
    point.is_some_and(|point| matches!(point.step, Step::ReturnAddressAt(_) | Step::InLinkRegister))
}
