//! Decides where Python frames stand among the native ones. This file does no I/O.
//!
//! One call of the interpreter's loop runs one or more Python frames. They stand on the caller's side of that
//! call's native frame, so that a stack's leaf stays native.

use super::cpython::Interpreter;
use crate::unwind::UserFrame;

/// How a Python frame is tied to the native stack.
pub struct FrameAnchor {
    /// Whether the frame is the outermost of one call of the interpreter's loop.
    pub is_entry: bool,
    /// An address in the native frame of that call.
    pub entry_address: Option<u64>,
}

/// Returns, for each of the Python frames, the number of native frames that are inward of it.
pub fn positions(
    native: &[UserFrame],
    is_whole: bool,
    anchors: &[FrameAnchor],
    interpreter: &Interpreter,
) -> Vec<usize> {
    let calls: Vec<Call> = anchors
        .split_inclusive(|frame| frame.is_entry)
        .map(|frames| Call {
            frames: frames.len(),
            address: frames.last().and_then(|frame| frame.entry_address),
        })
        .collect();
    positions_of_calls(native, is_whole, &calls, interpreter)
}

/// One call of the interpreter's loop.
struct Call {
    frames: usize,
    /// An address in its native frame.
    address: Option<u64>,
}

fn positions_of_calls(
    native: &[UserFrame],
    is_whole: bool,
    calls: &[Call],
    interpreter: &Interpreter,
) -> Vec<usize> {
    let is_loop = |index: &usize| interpreter.eval.contains(&native[*index].address.0);
    let loops: Vec<usize> = (0..native.len()).filter(is_loop).collect();
    let mut positions = Vec::new();
    for (number, call) in calls.iter().enumerate() {
        let by_address =
            call.address.map(|address| native.partition_point(|frame| frame.stack_pointer <= address));
        let by_address = by_address.filter(|position| match position.checked_sub(1) {
            Some(_) if *position == native.len() => !is_whole,
            Some(index) => interpreter.image.contains(&native[index].address.0),
            None => false,
        });
        // The innermost call may be just beginning or ending, so a whole stack is matched from its root.
        let loop_number = if is_whole { (number + loops.len()).saturating_sub(calls.len()) } else { number };
        let position = by_address.or(loops.get(loop_number).map(|index| index + 1)).unwrap_or(native.len());
        let position = position.max(positions.last().copied().unwrap_or(0));
        positions.resize(positions.len() + call.frames, position);
    }
    positions
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proc::Address;

    /// `e` is the interpreter's loop, `p` its other code, and `c` some other module's. Frames are 100 bytes long.
    fn place(native: &str, is_whole: bool, calls: &[(usize, Option<u64>)]) -> Vec<usize> {
        let frame = |(index, kind)| UserFrame {
            location: 0,
            address: Address(match kind {
                'e' => 15,
                'p' => 50,
                _ => 500,
            }),
            stack_pointer: 100 * index as u64,
        };
        let native: Vec<UserFrame> = native.chars().enumerate().map(frame).collect();
        let calls: Vec<Call> = calls.iter().map(|&(frames, address)| Call { frames, address }).collect();
        positions_of_calls(
            &native,
            is_whole,
            &calls,
            &Interpreter { eval: 10..20, image: 0..100, ..Interpreter::example() },
        )
    }

    #[test]
    fn an_address_picks_its_native_frame_even_in_a_part_of_the_loop_that_has_no_symbol() {
        assert_eq!(place("cpcepc", true, &[(2, Some(150)), (1, Some(399))]), [2, 2, 4]);
    }

    #[test]
    fn with_no_addresses_a_whole_stack_is_matched_from_its_root_and_a_cut_one_from_its_leaf() {
        assert_eq!(place("epepec", true, &[(1, None), (1, None)]), [3, 5]);
        assert_eq!(place("cepc", false, &[(1, None), (1, None)]), [2, 4]);
    }

    #[test]
    fn the_frames_beyond_a_cut_follow_the_native_ones() {
        assert_eq!(place("cc", false, &[(2, Some(5000)), (1, Some(6000))]), [2, 2, 2]);
    }
}
