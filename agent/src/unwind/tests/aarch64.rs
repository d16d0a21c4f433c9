//! Unwinds stacks that are laid out as on aarch64.

use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;

use super::aarch64_code::{SIGNAL_TRAMPOLINE, step_at};
use super::{Program, STACK_START, SimulatedThread};
use crate::testing::properties::seeded;
use crate::unwind::Step;
use crate::unwind::arch::{Arch, MAX_REGISTERS};
use crate::unwind::rule::{Cfa, Rule, Saved};

const FP: usize = 29;
const LR: usize = 30;
const SP: usize = 31;
const PC: usize = 32;

/// Every return address that is saved carries this signature.
const SIGNATURE: u64 = 0x005a << 48;

/// The ways in which a function can lay out its frame. Each number is the words of local variables.
#[derive(Clone, Copy, Debug, PartialEq)]
enum FrameLayout {
    /// The frame record is at the bottom, and the CFA is relative to the stack pointer, as from GCC.
    RecordAtBottom(u64),
    /// The frame record is at the top, and the CFA is relative to it, as from LLVM.
    RecordAtTop(u64),
    /// Only the link register is saved, as with `-fomit-frame-pointer`.
    NoRecord(u64),
    /// There is a frame record at the bottom, but no CFI, as in JIT code.
    WithoutRules(u64),
    PythonTrampoline,
    /// The kernel's signal frame. The function after it was interrupted.
    Signal,
    /// Only a function that was interrupted can have one of the last two layouts.
    Leaf(u64),
    LeafWithoutRules,
}
use FrameLayout::*;

/// The kernel's registers begin at this word of a signal frame.
const SIGNAL_REGISTERS_WORD: u64 = 39;

impl FrameLayout {
    fn words(self) -> u64 {
        match self {
            RecordAtBottom(locals) | RecordAtTop(locals) | WithoutRules(locals) => locals + 2,
            NoRecord(locals) => locals + 1,
            PythonTrampoline => 2,
            Signal => SIGNAL_REGISTERS_WORD + MAX_REGISTERS as u64 + 2,
            Leaf(locals) => locals,
            LeafWithoutRules => 0,
        }
    }

    fn step(self) -> Step {
        let bytes = 8 * self.words() as i64;
        let rule = |register, offset, saved| {
            let cfa = Cfa::Offset { register, offset };
            Step::Rule(Arc::new(Rule::new(cfa, saved, LR)))
        };
        let record_at = |offset| vec![(FP, Saved::AtCfa(offset)), (LR, Saved::AtCfa(offset + 8))];
        match self {
            RecordAtBottom(_) => rule(SP, bytes, record_at(-bytes)),
            RecordAtTop(_) => rule(FP, 16, record_at(-16)),
            NoRecord(_) => rule(SP, bytes, vec![(LR, Saved::AtCfa(-bytes))]),
            WithoutRules(_) | LeafWithoutRules => Step::frame_pointer(),
            PythonTrampoline => Step::in_python_trampoline(Arch::Aarch64, 11, 20),
            Signal => step_at(SIGNAL_TRAMPOLINE, &[], 3),
            Leaf(_) => rule(SP, bytes, Vec::new()),
        }
    }
}

/// Simulates the calls from the root inwards, so that the stack pointer ends up at [`STACK_START`].
fn simulate_calls(layouts: &[FrameLayout]) -> SimulatedThread {
    let mut stack = vec![0xdead_0000; layouts.iter().map(|layout| layout.words() as usize).sum()];
    let mut registers = [0; MAX_REGISTERS];
    registers[SP] = STACK_START + 8 * stack.len() as u64;
    registers[PC] = (layouts.len() as u64 + 1) * 0x100 + 0x10;
    for (index, layout) in layouts.iter().enumerate().rev() {
        let caller = registers;
        let (top, bottom) = (caller[SP], caller[SP] - 8 * layout.words());
        let mut store = |address: u64, words: &[u64]| {
            stack[(address - STACK_START) as usize / 8..][..words.len()].copy_from_slice(words);
        };
        (registers[SP], registers[PC]) = (bottom, (index as u64 + 1) * 0x100 + 0x10);
        // A function that has saved its link register is taken to have made a call since.
        registers[LR] = registers[PC] - 4;
        let return_address = caller[PC] | SIGNATURE;
        match layout {
            RecordAtBottom(_) | WithoutRules(_) | PythonTrampoline => {
                store(bottom, &[caller[FP], return_address]);
                registers[FP] = bottom;
            }
            RecordAtTop(_) => {
                store(top - 16, &[caller[FP], return_address]);
                registers[FP] = top - 16;
            }
            NoRecord(_) => store(bottom, &[return_address]),
            Signal => {
                store(bottom + 8 * SIGNAL_REGISTERS_WORD, &caller);
                store(top - 16, &[caller[FP], caller[LR]]);
                registers[FP] = top - 16;
            }
            Leaf(_) | LeafWithoutRules => registers[LR] = return_address,
        }
    }
    let steps = layouts.iter().map(|layout| layout.step()).chain([Step::Root]).collect();
    SimulatedThread { arch: Arch::Aarch64, program: Program::new(steps), stack, registers }
}

fn whole_stack(layouts: &[FrameLayout]) -> (Vec<u32>, bool) {
    ((1..=layouts.len() as u32 + 1).collect(), true)
}

fn layout_with_record() -> impl Strategy<Value = FrameLayout> {
    prop_oneof![
        (0..6_u64).prop_map(RecordAtBottom),
        (0..6_u64).prop_map(RecordAtTop),
        (0..6_u64).prop_map(WithoutRules)
    ]
}

fn layout_with_rule() -> impl Strategy<Value = FrameLayout> {
    prop_oneof![
        (0..6_u64).prop_map(RecordAtBottom),
        (0..6_u64).prop_map(RecordAtTop),
        (0..6_u64).prop_map(NoRecord),
        Just(PythonTrampoline)
    ]
}

fn any_leaf() -> impl Strategy<Value = FrameLayout> {
    prop_oneof![(0..3_u64).prop_map(Leaf), Just(LeafWithoutRules)]
}

/// Returns the frames of a thread that was interrupted in a leaf, or in its innermost caller.
fn interrupted(
    leaf: impl Strategy<Value = FrameLayout>,
    callers: impl Strategy<Value = FrameLayout>,
) -> impl Strategy<Value = Vec<FrameLayout>> {
    (prop::option::of(leaf), vec(callers, 1..20))
        .prop_map(|(leaf, callers)| leaf.into_iter().chain(callers).collect())
}

fn frames_with_rules() -> impl Strategy<Value = Vec<FrameLayout>> {
    interrupted((0..3_u64).prop_map(Leaf), layout_with_rule())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn finds_every_frame_that_has_a_rule_across_signals(stretches in vec(frames_with_rules(), 1..4)) {
        let layouts = stretches.join(&Signal);
        prop_assert_eq!(simulate_calls(&layouts).unwind(usize::MAX), whole_stack(&layouts));
    }

    #[test]
    fn frame_records_and_the_link_register_give_every_frame_with_any_copy(
        layouts in interrupted(any_leaf(), layout_with_record()),
        copied in 0..100_usize,
    ) {
        prop_assert_eq!(simulate_calls(&layouts).unwind(copied), whole_stack(&layouts));
    }

    #[test]
    fn a_stack_is_true_as_far_as_it_goes_and_whole_only_if_it_is(
        stretches in vec(interrupted(any_leaf(), prop_oneof![layout_with_rule(), layout_with_record()]), 1..3),
        copied in 0..300_usize,
    ) {
        let layouts = stretches.join(&Signal);
        let (frames, is_whole) = simulate_calls(&layouts).unwind(copied);
        let (expected, _) = whole_stack(&layouts);
        prop_assert!(expected.starts_with(&frames), "{frames:?}");
        prop_assert_eq!(is_whole, frames == expected);
    }

    #[test]
    fn unwinding_a_scrambled_stack_ends_without_a_panic(
        stretches in vec(interrupted(any_leaf(), prop_oneof![layout_with_rule(), layout_with_record()]), 1..3),
        damage in vec((any::<prop::sample::Index>(), prop_oneof![any::<u64>(), STACK_START..STACK_START + 400, 0..0x2000_u64]), 1..12),
    ) {
        let mut thread = simulate_calls(&stretches.join(&Signal));
        for (index, word) in damage {
            *index.get_mut(&mut thread.stack) = word;
        }
        prop_assert!(thread.unwind(usize::MAX).0.len() <= 4096 + 128);
    }
}

#[test]
fn the_kernels_chain_alone_is_not_whole_if_it_has_skipped_the_caller_of_a_leaf() {
    let framed = [RecordAtBottom(1), RecordAtBottom(2)];
    assert_eq!(simulate_calls(&framed).unwind_with(&[], 0), whole_stack(&framed));
    let with_leaf = [Leaf(0), RecordAtBottom(1), RecordAtBottom(2)];
    assert_eq!(simulate_calls(&with_leaf).unwind_with(&[], 0), (vec![1, 3, 4], false));
}

#[test]
fn a_python_trampoline_has_its_record_from_after_the_push_until_the_pop() {
    let records = |length: u32| -> Vec<bool> {
        let step = |offset| Step::in_python_trampoline(Arch::Aarch64, offset, length);
        (0..length.into()).step_by(4).map(|offset| matches!(step(offset), Step::ReturnAddressAt(8))).collect()
    };
    assert_eq!(records(20), [false, true, true, true, false]);
    assert_eq!(records(28), [false, false, true, true, true, false, false]);
}
