//! Reads the stack of a goroutine that has called C.
//!
//! A sample copies only the stack on which the C code runs, and the kernel's chain gets from there to the
//! goroutine's only if that code keeps frame pointers. Otherwise the goroutine's stack is read some
//! milliseconds after the sample, and is used if it still holds a call of the same C function at the same
//! depth. That may be a later call, so its callers are a guess.

use super::lookup::CodeLookup;
use super::step::Step;
use super::x86_64::{Effect, decode};
use crate::proc::Address;

const STACK_BYTES: u64 = 16 * 1024;

/// The C function is an argument of `runtime.asmcgocall`. Its place depends on Go's version, but is within
/// this distance of the frame record.
const ARGUMENT_DISTANCE: u64 = 48;

/// The function that cgo writes around a C function loads the arguments within this many bytes.
const WRAPPER_BYTES: u64 = 256;
/// A wrapper can jump to a PLT stub, and the library's function to another.
const MAX_TAIL_CALLS: usize = 4;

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

/// Whether `address` is the start of `function`, or of a C function that ends in a tail call of it.
fn leads_to(mut address: u64, function: u64, code: &mut impl CodeLookup) -> bool {
    if !code.look_up(Address(address)).is_some_and(|point| matches!(point.step, Step::Rule(_))) {
        return false;
    }
    for _ in 0..MAX_TAIL_CALLS {
        if address == function {
            break;
        }
        let Some(target) = tail_call_from(address, code) else { break };
        address = target;
    }
    address == function
}

/// Returns where the straight code at `start` jumps to.
fn tail_call_from(start: u64, code: &mut impl CodeLookup) -> Option<u64> {
    let bytes = code.read(Address(start), WRAPPER_BYTES)?;
    let mut position = 0;
    loop {
        let instruction = decode(&bytes[position..])?;
        position += instruction.length;
        let at = |distance: i32| start.wrapping_add(position as u64).wrapping_add_signed(distance.into());
        match instruction.effect {
            Effect::Jump(distance) => return Some(at(distance)),
            Effect::StubJump(distance) => {
                return code.read(Address(at(distance)), 8)?.first_chunk().copied().map(u64::from_ne_bytes);
            }
            Effect::Call | Effect::Return | Effect::IndirectJump => return None,
            _ => {}
        }
    }
}
