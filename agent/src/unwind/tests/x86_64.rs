//! Unwinds stacks that are laid out as on x86-64.

use std::sync::Arc;

use perftap_common::recording::frame::{CutCause, Mark};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{Program, STACK_START, SimulatedThread};
use crate::testing::properties::seeded;
use crate::unwind::Step;
use crate::unwind::arch::{Arch, MAX_REGISTERS, X86_64};
use crate::unwind::rule::{Cfa, Rule, Saved};

const FRAME_POINTER: usize = X86_64.frame_pointer;
const STACK_POINTER: usize = X86_64.stack_pointer;
const PROGRAM_COUNTER: usize = X86_64.program_counter;
const RBX: usize = 3;

/// The ways in which a function can lay out its frame. Each number is the words of local variables.
#[derive(Clone, Copy, Debug)]
enum FrameLayout {
    ByStackPointer(u64),
    /// The CFA is relative to `rbx`, as in the dynamic linker's resolver.
    ByRbx(u64),
    ByFramePointer(u64),
    /// There is a frame pointer but no CFI, as in JIT code.
    WithoutRules(u64),
    PythonTrampoline,
    Go(u64),
}

/// Returns a rule whose CFA is `register + offset`, for a function that may have pushed one register.
fn rule(register: usize, offset: u64, pushed: Option<usize>) -> Step {
    let saved = [(PROGRAM_COUNTER, Saved::AtCfa(-8))]
        .into_iter()
        .chain(pushed.map(|register| (register, Saved::AtCfa(-16))));
    let cfa = Cfa::Offset { register, offset: offset as i64 };
    Step::Rule(Arc::new(Rule::new(cfa, saved.collect(), PROGRAM_COUNTER)))
}

/// Simulates the calls from the root inwards, so that the stack pointer ends up at [`STACK_START`].
fn simulate_calls(layouts: &[FrameLayout]) -> SimulatedThread {
    let words = |layout: &FrameLayout| match layout {
        FrameLayout::ByStackPointer(locals) => locals + 1,
        FrameLayout::ByRbx(locals)
        | FrameLayout::ByFramePointer(locals)
        | FrameLayout::Go(locals)
        | FrameLayout::WithoutRules(locals) => locals + 2,
        FrameLayout::PythonTrampoline => 2,
    };
    let mut sp = STACK_START + 8 * layouts.iter().map(words).sum::<u64>();
    let (mut stack, mut steps, mut registers) = (Vec::new(), vec![Step::Root], [1; MAX_REGISTERS]);
    for (index, layout) in layouts.iter().enumerate().rev() {
        let top = sp;
        sp -= 8 * words(layout);
        stack.push((index as u64 + 2) * 0x100 + 0x10);
        let mut point_at_frame =
            |register: usize| stack.push(std::mem::replace(&mut registers[register], top - 16));
        steps.push(match layout {
            FrameLayout::ByStackPointer(_) => rule(STACK_POINTER, top - sp, None),
            FrameLayout::ByRbx(_) => {
                point_at_frame(RBX);
                rule(RBX, 16, Some(RBX))
            }
            FrameLayout::ByFramePointer(_) => {
                point_at_frame(FRAME_POINTER);
                rule(FRAME_POINTER, 16, Some(FRAME_POINTER))
            }
            FrameLayout::WithoutRules(_) => {
                point_at_frame(FRAME_POINTER);
                Step::frame_pointer()
            }
            FrameLayout::Go(_) => {
                point_at_frame(FRAME_POINTER);
                Step::GoFrame(top - sp - 8)
            }
            FrameLayout::PythonTrampoline => Step::in_python_trampoline(Arch::X86_64, 5, 11),
        });
        stack.resize(layouts[index..].iter().map(words).sum::<u64>() as usize, 0xdead_0000);
    }
    stack.reverse();
    steps.reverse();
    (registers[STACK_POINTER], registers[PROGRAM_COUNTER]) = (sp, 0x110);
    SimulatedThread { arch: Arch::X86_64, program: Program::new(steps), stack, registers }
}

fn expected_frames(layouts: &[FrameLayout]) -> Vec<u32> {
    (1..=layouts.len() as u32 + 1).collect()
}

fn frame_pointer_layout() -> impl Strategy<Value = FrameLayout> {
    prop_oneof![
        (0..6_u64).prop_map(FrameLayout::ByFramePointer),
        (0..6_u64).prop_map(FrameLayout::Go),
        (0..6_u64).prop_map(FrameLayout::WithoutRules)
    ]
}

fn any_layout() -> impl Strategy<Value = FrameLayout> {
    prop_oneof![
        frame_pointer_layout(),
        (0..6_u64).prop_map(FrameLayout::ByStackPointer),
        (0..6_u64).prop_map(FrameLayout::ByRbx),
        Just(FrameLayout::PythonTrampoline)
    ]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn finds_every_frame_of_a_whole_copy(mut layouts in vec(any_layout(), 0..30)) {
        // Code without CFI does not say where it has saved its caller's rbx.
        let first_without = layouts.iter().position(|layout| matches!(layout, FrameLayout::WithoutRules(_)));
        let outer = layouts.split_off(first_without.unwrap_or(layouts.len()));
        layouts.extend(outer.into_iter().filter(|layout| !matches!(layout, FrameLayout::ByRbx(_))));
        prop_assert_eq!(simulate_calls(&layouts).unwind(usize::MAX), (expected_frames(&layouts), true));
    }

    #[test]
    fn a_short_copy_gives_the_true_innermost_frames_and_says_if_it_is_truncated(layouts in vec(any_layout(), 0..30), copied in 0..150_usize) {
        let (frames, is_whole) = simulate_calls(&layouts).unwind(copied);
        prop_assert!(expected_frames(&layouts).starts_with(&frames), "{frames:?}");
        prop_assert_eq!(is_whole, frames == expected_frames(&layouts));
    }

    #[test]
    fn the_kernels_chain_completes_frames_that_all_keep_a_frame_pointer(layouts in vec(frame_pointer_layout(), 0..30), copied in 0..150_usize) {
        prop_assert_eq!(simulate_calls(&layouts).unwind(copied), (expected_frames(&layouts), true));
    }

    #[test]
    fn unwinding_a_scrambled_stack_ends_without_a_panic(
        layouts in vec(any_layout(), 1..30),
        damage in vec((any::<prop::sample::Index>(), prop_oneof![any::<u64>(), STACK_START..STACK_START + 400, 0..0x2000_u64]), 1..12),
    ) {
        let mut thread = simulate_calls(&layouts);
        for (index, word) in damage {
            *index.get_mut(&mut thread.stack) = word;
        }
        prop_assert!(thread.unwind(usize::MAX).0.len() <= thread.stack.len() + 128);
    }
}

#[test]
fn a_cut_stack_ends_in_its_cause() {
    let marks = |layouts: &[FrameLayout], copied, damage: fn(&mut SimulatedThread)| {
        let mut thread = simulate_calls(layouts);
        damage(&mut thread);
        thread.unwind(copied);
        thread.program.marks
    };
    let with_rules = [FrameLayout::ByStackPointer(0), FrameLayout::ByStackPointer(4)];
    assert_eq!(marks(&with_rules, 6, |_| {}), []);
    assert_eq!(marks(&with_rules, 5, |_| {}), [Mark::Cut(CutCause::StackCopy)]);
    assert_eq!(marks(&with_rules, 6, |thread| thread.stack[5] = 0), [Mark::Cut(CutCause::BadRule)]);
    let without = [FrameLayout::WithoutRules(1), FrameLayout::ByStackPointer(4)];
    assert_eq!(marks(&without, 8, |_| {}), [Mark::Guessed]);
    assert_eq!(
        marks(&without, 8, |thread| thread.registers[FRAME_POINTER] = 8),
        [Mark::Cut(CutCause::NoRule)]
    );
}
