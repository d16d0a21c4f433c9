//! Searches a blocked thread's stack for a frame record, where only the unknown frame pointer leads to a caller.
//!
//! The dead parts of a frame hold the return addresses of earlier calls. So a result is only a guess, even though
//! the walk accepts it only if it leads to the thread's root.

use super::arch::Arch;
use super::caller::Thread;
use super::frame::Frame;
use super::lookup::CodeLookup;
use super::{inferences, tail_calls};
use crate::proc::Address;

const MAX_CANDIDATES: usize = 64;

/// A prologue's size may include this much of pushed arguments, which later calls do not have.
const ARGUMENT_BYTES: u64 = 64;

/// Returns the callers that `frame` may have, the likeliest first.
pub fn possible_callers(thread: &Thread<'_>, frame: &Frame, code: &mut impl CodeLookup) -> Vec<Frame> {
    let is_x86_64 = thread.arch == Arch::X86_64;
    let size = if is_x86_64 && !frame.is_interrupted {
        inferences::frame_size(thread.pid, frame, code)
    } else {
        None
    };
    let mut record =
        frame.stack_floor.saturating_add(size.map_or(0, |size| size.bytes.saturating_sub(ARGUMENT_BYTES)));
    let (mut callers, mut direct_callers) = (Vec::new(), 0);
    while callers.len() < MAX_CANDIDATES && thread.stack.read(record.saturating_add(8)).is_some() {
        if let Some(caller) =
            thread.by_record_at(frame, record, code).filter(|caller| follows_call(thread, caller, code))
        {
            let is_direct = is_x86_64 && calls_directly(&caller, frame, code);
            callers.insert(
                if is_direct { direct_callers } else { callers.len() },
                Frame { is_guessed: true, ..caller },
            );
            direct_callers += usize::from(is_direct);
        }
        record += 8;
    }
    callers
}

fn follows_call(thread: &Thread<'_>, caller: &Frame, code: &mut impl CodeLookup) -> bool {
    if thread.arch == Arch::X86_64 {
        return inferences::is_return_address(thread.pid, caller, code);
    }
    let bytes = code.read(Address(caller.address.0 & !3), 4).unwrap_or_default();
    // These are `bl`, and `blr` with or without pointer authentication.
    let is_call = |word: u32| word & 0xfc00_0000 == 0x9400_0000 || word & 0xfeff_f000 == 0xd63f_0000;
    bytes.first_chunk().copied().map(u32::from_le_bytes).is_some_and(is_call)
}

fn calls_directly(caller: &Frame, callee: &Frame, code: &mut impl CodeLookup) -> bool {
    let target = tail_calls::target_of_call(caller.address.0.wrapping_add(1), code);
    target
        .zip(callee.function_start())
        .is_some_and(|(target, function)| tail_calls::leads_to(target, function, code))
}
