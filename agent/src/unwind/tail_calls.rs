//! Follows PLT stubs and other tail calls on x86-64, to tell which function a call ends up in.

use super::lookup::CodeLookup;
use super::step::Step;
use super::x86_64::{Effect, decode};
use crate::proc::Address;

/// A wrapper, such as the one that cgo writes around a C function, loads the arguments within this many bytes.
const WRAPPER_BYTES: u64 = 256;
/// A wrapper can jump to a PLT stub, and the library's function to another.
const MAX_TAIL_CALLS: usize = 4;

/// Returns the target of the call that returns to `return_address`, unless a register holds that.
pub fn target_of_call(return_address: u64, code: &mut impl CodeLookup) -> Option<u64> {
    let [first, second, distance @ ..]: [u8; 6] =
        code.read(Address(return_address.wrapping_sub(6)), 6)?.try_into().ok()?;
    let address = return_address.wrapping_add_signed(i32::from_le_bytes(distance).into());
    match [first, second] {
        [_, 0xe8] => Some(address),
        [0xff, 0x15] => read_pointer(address, code),
        _ => None,
    }
}

fn read_pointer(address: u64, code: &mut impl CodeLookup) -> Option<u64> {
    code.read(Address(address), 8)?.first_chunk().copied().map(u64::from_ne_bytes)
}

/// Whether `address` is the start of `function`, or of a C function that ends in a tail call of it.
pub fn leads_to(mut address: u64, function: u64, code: &mut impl CodeLookup) -> bool {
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
            Effect::StubJump(distance) => return read_pointer(at(distance), code),
            Effect::Call | Effect::Return | Effect::IndirectJump => return None,
            _ => {}
        }
    }
}
