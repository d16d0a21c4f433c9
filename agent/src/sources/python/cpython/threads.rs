//! Finds the `PyThreadState` of a thread, and that state's innermost frame.

use super::binary::Interpreter;
use super::layout::Layout;
use super::memory::Memory;
use crate::runtime::QuickMap;

/// A search ends after this many states, since a list that is being changed may form a cycle.
const MAX_STATES: u32 = 2048;

/// The offsets of the thread's id in the structure that a `pthread_t` points to, in glibc and in musl. Python
/// keeps no such id before 3.11, and early releases of 3.11 keep the parent's after a `fork`.
const TID_OFFSETS: [u64; 2] = if cfg!(target_arch = "aarch64") { [0xd0, 0x20] } else { [0x2d0, 0x30] };

/// The beginning of a thread's chain of frames.
#[derive(Clone, Copy)]
pub struct Innermost {
    pub frame: u64,
    /// This is 0 in the versions that have no `cframe`.
    pub cframe: u64,
}

/// Returns the innermost frame of the thread state at `state`, if it has one and is that of the thread `tid`.
/// That number is the one in the job's own pid namespace.
pub fn innermost_frame(memory: &mut Memory, layout: &Layout, state: u64, tid: u32) -> Option<Innermost> {
    let states = &layout.states;
    let native_id = states.native_thread_id.and_then(|offset| memory.word(state, offset));
    if native_id != Some(tid.into()) {
        let pthread = memory.word(state, states.thread_id).filter(|_| layout.minor <= 11)?;
        TID_OFFSETS.iter().find(|offset| memory.u32(pthread, **offset) == Some(tid))?;
    }
    let cframe = states.cframe.map_or(Some(0), |cframe| memory.word(state, cframe.in_thread_state))?;
    let holder = if matches!(layout.minor, 11 | 12) { cframe } else { state };
    let frame = memory.word(holder, states.current_frame).filter(|frame| *frame != 0)?;
    Some(Innermost { frame, cframe })
}

/// The outcome of a search for a thread's state.
pub enum Search {
    Found(u64),
    /// None of so many states is the thread's and has a frame.
    Absent {
        states: u32,
        /// This is false if a list could not be read to its end.
        is_certain: bool,
    },
}

/// Searches the states of all interpreters. The newest interpreter comes first, which is the one that runs if
/// the thread has frames in several. `passed` gets the states of the other threads on the way, by their likely ids.
pub fn find_state(
    memory: &mut Memory,
    interpreter: &Interpreter,
    tid: u32,
    passed: &mut QuickMap<u32, u64>,
) -> Search {
    let mut states = 0;
    passed.clear();
    match visit_states(memory, interpreter, tid, &mut states, passed) {
        Some(Some(state)) => Search::Found(state),
        outcome => Search::Absent { states, is_certain: outcome.is_some() },
    }
}

/// Returns `None` if a read fails, and otherwise the state if there is one.
fn visit_states(
    memory: &mut Memory,
    interpreter: &Interpreter,
    tid: u32,
    visited: &mut u32,
    passed: &mut QuickMap<u32, u64>,
) -> Option<Option<u64>> {
    let (layout, states) = (&interpreter.layout, &interpreter.layout.states);
    let mut interpreter_state = memory.word(interpreter.runtime, states.interpreters_head)?;
    while interpreter_state != 0 && *visited < MAX_STATES {
        let mut state = memory.word(interpreter_state, states.threads_head)?;
        while state != 0 && *visited < MAX_STATES {
            if innermost_frame(memory, layout, state, tid).is_some() {
                return Some(Some(state));
            }
            let likely_tid = match states.native_thread_id {
                Some(offset) => memory.u32(state, offset),
                None => memory
                    .word(state, states.thread_id)
                    .and_then(|pthread| memory.u32(pthread, TID_OFFSETS[0])),
            };
            if let Some(other) = likely_tid.filter(|other| !passed.contains_key(other)) {
                passed.insert(other, state);
            }
            state = memory.word(state, states.thread_next)?;
            *visited += 1;
        }
        interpreter_state = memory.word(interpreter_state, states.interpreter_next)?;
        *visited += 1;
    }
    Some(None)
}
