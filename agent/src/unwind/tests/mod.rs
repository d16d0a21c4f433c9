//! Builds stacks whose frames are known, and checks that the unwinder finds those frames. The tests of
//! every architecture run on any machine.

mod aarch64;
mod aarch64_code;
mod tables;
mod x86_64;
mod x86_64_code;
#[cfg(all(target_arch = "x86_64", target_env = "gnu"))]
mod x86_64_libc;

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::Mark;

use super::arch::{Arch, MAX_REGISTERS};
use super::{CodeLookup, CodePoint, Inferences, PlainPoint, Step, unwind};
use crate::perf::record::{PerfSample, Task};
use crate::perf::ring_bytes::Words;
use crate::proc::Address;

const STACK_START: u64 = 0x7000_0000;
const MARK: u32 = u32::MAX;

/// The step of each function. Function `n` is at `n * 0x100`; the innermost is 1, and the root is the last.
struct Program {
    steps: Vec<Step>,
    inferences: Inferences,
    /// The marks that the unwinder has asked for.
    marks: Vec<Mark>,
    allows_plain_walk: bool,
}

impl Program {
    fn new(steps: Vec<Step>) -> Self {
        Self { steps, inferences: Inferences::default(), marks: Vec::new(), allows_plain_walk: true }
    }
}

impl CodeLookup for Program {
    fn look_up(&mut self, address: Address) -> Option<CodePoint> {
        let location = u32::try_from(address.0 / 0x100).ok()?;
        Some(CodePoint { location, step: self.steps.get(location.checked_sub(1)? as usize)?.clone() })
    }

    fn look_up_plain(&mut self, arch: Arch, address: Address) -> Option<PlainPoint> {
        let CodePoint { location, step } = self.look_up(address).filter(|_| self.allows_plain_walk)?;
        PlainPoint::of(arch, location, &step)
    }

    fn unknown_location(&mut self) -> u32 {
        0
    }

    fn mark(&mut self, mark: Mark) -> u32 {
        self.marks.push(mark);
        MARK
    }

    /// Every address follows a `call *%rax`, and leads to no return.
    fn read(&mut self, _address: Address, _length: u64) -> Option<Vec<u8>> {
        Some(vec![0xcc, 0xcc, 0xcc, 0xcc, 0xcc, 0xcc, 0xff, 0xd0])
    }

    fn inferences(&mut self) -> &mut Inferences {
        &mut self.inferences
    }
}

struct SimulatedThread {
    arch: Arch,
    program: Program,
    stack: Vec<u64>,
    registers: [u64; MAX_REGISTERS],
}

impl SimulatedThread {
    /// Unwinds from a copy of `copied` words, and the chain that the kernel would have walked. Returns the
    /// locations without the marks, and whether they are whole.
    fn unwind(&mut self, copied: usize) -> (Vec<u32>, bool) {
        self.unwind_with(self.arch.sampled_order(), copied)
    }

    fn unwind_with(&mut self, sampled_registers: &[usize], copied: usize) -> (Vec<u32>, bool) {
        let roles = self.arch.roles();
        let word = |address: u64| self.stack.get((address.checked_sub(STACK_START)? / 8) as usize).copied();
        let records = std::iter::successors(Some(self.registers[roles.frame_pointer]), |fp| word(*fp));
        let returns = records.take(127).map_while(|fp| word(fp.wrapping_add(8)));
        let bytes = |words: &mut dyn Iterator<Item = u64>| words.map(u64::to_ne_bytes).collect::<Vec<_>>();
        let chain = bytes(&mut [self.registers[roles.program_counter]].into_iter().chain(returns));
        let registers = bytes(&mut sampled_registers.iter().map(|register| self.registers[*register]));
        let stack = bytes(&mut self.stack.iter().copied().take(copied));
        let sample = PerfSample {
            task: Task { pid: Pid(1), tid: Tid(1) },
            period: 0,
            event_id: None,
            kernel_chain: Words::default(),
            user_chain: Words(&chain),
            registers: Words(&registers),
            stack: stack.as_flattened(),
        };
        let [(general, _), (frames, is_whole)] = [false, true].map(|allows_plain_walk| {
            let mut frames = Vec::new();
            self.program.marks.clear();
            self.program.allows_plain_walk = allows_plain_walk;
            let is_whole = unwind(self.arch, &sample, &mut self.program, &mut frames).is_ok();
            (frames, is_whole)
        });
        assert_eq!(frames, general, "the plain walk differs from the general one");
        assert_eq!(matches!(self.program.marks.last(), Some(Mark::Cut(_))), !is_whole);
        assert!(frames.is_sorted_by_key(|frame| frame.stack_pointer));
        (frames.iter().map(|frame| frame.location).filter(|location| *location != MARK).collect(), is_whole)
    }
}
