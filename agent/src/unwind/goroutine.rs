//! Reads the stack of a goroutine that has called C.
//!
//! A sample copies only the stack on which the C code runs, and the kernel's chain gets from there to the
//! goroutine's only if that code keeps frame pointers. Otherwise the goroutine's stack is read some
//! milliseconds after the sample, and is used if it still holds a call of the same C function at the same
//! depth. That may be a later call, so its callers are a guess.

use super::lookup::CodeLookup;
use super::step::Step;
use super::tail_calls::leads_to;
use crate::proc::Address;

const STACK_BYTES: u64 = 16 * 1024;

/// The C function is an argument of `runtime.asmcgocall`. Its place depends on Go's version, but is within
/// this distance of the frame record.
const ARGUMENT_DISTANCE: u64 = 48;

pub struct GoroutineStack {
    /// The address of the first byte.
    pub start: u64,
    pub bytes: Vec<u8>,
}

impl GoroutineStack {
    /// Reads the stack around and above the frame record at `record`. Returns `None` unless that frame calls
    /// the C function that contains `callee`.
    pub fn read(record: u64, callee: Address, code: &mut impl CodeLookup) -> Option<Self> {
        let Step::Rule(rule) = code.look_up(callee)?.step else { return None };
        let function = callee.0.checked_sub(rule.offset_in_function?.into())?;
        let start = record.checked_sub(ARGUMENT_DISTANCE)?;
        let bytes = code.read(Address(start), STACK_BYTES)?;
        let (arguments, _) = bytes.get(..2 * ARGUMENT_DISTANCE as usize)?.as_chunks();
        let is_called = arguments.iter().any(|word| leads_to(u64::from_ne_bytes(*word), function, code));
        is_called.then_some(Self { start, bytes })
    }
}
