//! Reads the global interpreter lock (GIL) of the main interpreter.

use std::ops::Range;

use super::binary::Interpreter;
use super::layout::GilPlace;
use super::memory::Memory;

/// The size of `_gil_runtime_state`, which ends with two condition variables and two mutexes.
const GIL_BYTES: u64 =
    32 + 2 * (size_of::<libc::pthread_cond_t>() + size_of::<libc::pthread_mutex_t>()) as u64;
const LAST_HOLDER: u64 = 8;
const LOCKED: u64 = 16;

/// A list that is being changed may form a cycle.
const MAX_INTERPRETERS: usize = 64;

pub struct Gil {
    /// A thread that waits for the lock is blocked on a futex at one of these addresses.
    pub addresses: Range<u64>,
    /// The address of the thread state that holds the lock.
    pub holder: Option<u64>,
}

pub fn read(memory: &mut Memory, interpreter: &Interpreter) -> Option<Gil> {
    let address = match interpreter.layout.gil? {
        GilPlace::InRuntime(offset) => interpreter.runtime.wrapping_add(offset),
        GilPlace::BehindInterpreter(offset) => {
            let states = &interpreter.layout.states;
            let mut main = memory.word(interpreter.runtime, states.interpreters_head)?;
            // The main interpreter is the last of the list.
            for _ in 0..MAX_INTERPRETERS {
                match memory.word(main, states.interpreter_next)? {
                    0 => break,
                    next => main = next,
                }
            }
            memory.word(main, offset)?
        }
    };
    let holder = match memory.u32(address, LOCKED)? {
        0 => None,
        1 => Some(memory.word(address, LAST_HOLDER)?),
        _ => return None,
    };
    Some(Gil { addresses: address..address.checked_add(GIL_BYTES)?, holder })
}
