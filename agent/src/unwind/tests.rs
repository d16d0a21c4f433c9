//! Builds stacks whose frames are known, and walks them.

use perftap_common::process::{Pid, Tid};
use proptest::collection::vec;
use proptest::prelude::*;

use super::rule::{Cfa, Saved};
use super::*;
use crate::api::sampler::Words;
use crate::perf::record::Task;
use crate::testing::properties::seeded;

const STACK_START: u64 = 0x7000_0000;
const RBX: usize = 3;

/// The ways in which a function can lay out its frame, each with so many words of locals.
#[derive(Clone, Copy, Debug)]
enum Layout {
    ByStackPointer(u64),
    /// As the dynamic linker's resolver does.
    ByRbx(u64),
    ByFramePointer(u64),
    /// As JIT code does.
    WithoutRules(u64),
    PythonStub,
}

/// Function `n` is at `n * 0x100`, counted from 1 at the innermost; the root comes after the last.
struct Program(Vec<Step>);

impl Code for Program {
    fn place(&mut self, address: Address) -> Option<Place> {
        let location = u32::try_from(address.0 / 0x100).ok()?;
        Some(Place { location, step: self.0.get(location.checked_sub(1)? as usize)?.clone() })
    }

    fn unknown(&mut self) -> u32 {
        0
    }
}

struct Scene {
    program: Program,
    stack: Vec<u64>,
    registers: [u64; REGISTER_COUNT],
}

fn rule(register: usize, by: u64, pushed: Option<usize>) -> Step {
    let saved =
        [(PROGRAM_COUNTER, Saved::AtCfa(-8))].into_iter().chain(pushed.map(|at| (at, Saved::AtCfa(-16))));
    let cfa = Cfa::Offset { register, by: by as i64 };
    Step::Rule(Arc::new(Rule {
        cfa,
        saved: saved.collect(),
        return_address: PROGRAM_COUNTER,
        is_signal_frame: false,
    }))
}

/// Plays the calls, from the root inwards, on a stack that ends at [`STACK_START`].
fn play(layouts: &[Layout]) -> Scene {
    let words = |layout: &Layout| match layout {
        Layout::ByStackPointer(locals) => locals + 1,
        Layout::ByRbx(locals) | Layout::ByFramePointer(locals) | Layout::WithoutRules(locals) => locals + 2,
        Layout::PythonStub => 2,
    };
    let mut sp = STACK_START + 8 * layouts.iter().map(words).sum::<u64>();
    let (mut stack, mut steps, mut registers) = (Vec::new(), vec![Step::Root], [1; REGISTER_COUNT]);
    for (index, layout) in layouts.iter().enumerate().rev() {
        let top = sp;
        sp -= 8 * words(layout);
        stack.push((index as u64 + 2) * 0x100 + 0x10);
        let mut point_at_frame =
            |register: usize| stack.push(std::mem::replace(&mut registers[register], top - 16));
        steps.push(match layout {
            Layout::ByStackPointer(_) => rule(STACK_POINTER, top - sp, None),
            Layout::ByRbx(_) => {
                point_at_frame(RBX);
                rule(RBX, 16, Some(RBX))
            }
            Layout::ByFramePointer(_) => {
                point_at_frame(FRAME_POINTER);
                rule(FRAME_POINTER, 16, Some(FRAME_POINTER))
            }
            Layout::WithoutRules(_) => {
                point_at_frame(FRAME_POINTER);
                Step::frame_pointer()
            }
            Layout::PythonStub => Step::python_stub(5, 11),
        });
        stack.resize(layouts[index..].iter().map(words).sum::<u64>() as usize, 0xdead_0000);
    }
    stack.reverse();
    steps.reverse();
    (registers[STACK_POINTER], registers[PROGRAM_COUNTER]) = (sp, 0x110);
    Scene { program: Program(steps), stack, registers }
}

impl Scene {
    /// Unwinds from a copy of `copied` words, and the chain that the kernel would have walked.
    fn unwind(&mut self, copied: usize) -> (Vec<u32>, bool) {
        let word = |address: u64| self.stack.get((address.checked_sub(STACK_START)? / 8) as usize).copied();
        let records = std::iter::successors(Some(self.registers[FRAME_POINTER]), |fp| word(*fp)).take(127);
        let returns = records.map_while(|fp| word(fp.wrapping_add(8)));
        let bytes = |words: &mut dyn Iterator<Item = u64>| words.map(u64::to_ne_bytes).collect::<Vec<_>>();
        let chain = bytes(&mut [self.registers[PROGRAM_COUNTER]].into_iter().chain(returns));
        let registers = bytes(&mut arch::SAMPLED_ORDER.into_iter().map(|at| self.registers[at]));
        let stack = bytes(&mut self.stack.iter().copied().take(copied));
        let sample = Sample {
            task: Task { pid: Pid(1), tid: Tid(1) },
            period: 0,
            event: None,
            kernel_chain: Words::default(),
            user_chain: Words(&chain),
            registers: Words(&registers),
            stack: stack.as_flattened(),
        };
        let mut frames = Vec::new();
        let is_whole = unwind(&sample, &mut self.program, &mut frames);
        (frames, is_whole)
    }
}

fn truth(layouts: &[Layout]) -> Vec<u32> {
    (1..=layouts.len() as u32 + 1).collect()
}

fn framed() -> impl Strategy<Value = Layout> {
    prop_oneof![(0..6_u64).prop_map(Layout::ByFramePointer), (0..6_u64).prop_map(Layout::WithoutRules)]
}

fn any_layout() -> impl Strategy<Value = Layout> {
    prop_oneof![
        framed(),
        (0..6_u64).prop_map(Layout::ByStackPointer),
        (0..6_u64).prop_map(Layout::ByRbx),
        Just(Layout::PythonStub)
    ]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn finds_every_frame_of_a_whole_copy(mut layouts in vec(any_layout(), 0..30)) {
        // Code without rules does not say where it has put its caller's rbx.
        let first_without = layouts.iter().position(|layout| matches!(layout, Layout::WithoutRules(_)));
        let outer = layouts.split_off(first_without.unwrap_or(layouts.len()));
        layouts.extend(outer.into_iter().filter(|layout| !matches!(layout, Layout::ByRbx(_))));
        prop_assert_eq!(play(&layouts).unwind(usize::MAX), (truth(&layouts), true));
    }

    #[test]
    fn a_short_copy_gives_the_true_innermost_frames_and_says_if_it_is_cut(layouts in vec(any_layout(), 0..30), copied in 0..150_usize) {
        let (frames, is_whole) = play(&layouts).unwind(copied);
        prop_assert!(truth(&layouts).starts_with(&frames), "{frames:?}");
        prop_assert_eq!(is_whole, frames == truth(&layouts));
    }

    #[test]
    fn the_kernels_chain_completes_frames_that_all_keep_a_frame_pointer(layouts in vec(framed(), 0..30), copied in 0..150_usize) {
        prop_assert_eq!(play(&layouts).unwind(copied), (truth(&layouts), true));
    }

    #[test]
    fn a_scrambled_stack_is_survived(
        layouts in vec(any_layout(), 1..30),
        damage in vec((any::<prop::sample::Index>(), prop_oneof![any::<u64>(), STACK_START..STACK_START + 400, 0..0x2000_u64]), 1..12),
    ) {
        let mut scene = play(&layouts);
        for (at, word) in damage {
            *at.get_mut(&mut scene.stack) = word;
        }
        prop_assert!(scene.unwind(usize::MAX).0.len() <= scene.stack.len() + 128);
    }
}
