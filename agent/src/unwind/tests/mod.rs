//! Builds stacks whose frames are known, and checks that the unwinder finds those frames. The tests of
//! every architecture run on any machine.

mod aarch64;
mod aarch64_code;
mod x86_64;

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::Mark;

use super::arch::{Arch, MAX_REGISTERS};
use super::{CodeLookup, CodePoint, Step, unwind};
use crate::perf::record::{PerfSample, Task};
use crate::perf::ring_bytes::Words;
use crate::proc::Address;

const STACK_START: u64 = 0x7000_0000;

/// The step of each function. Function `n` is at `n * 0x100`; the innermost is 1, and the root is the last.
struct Program(Vec<Step>);

impl CodeLookup for Program {
    fn look_up(&mut self, address: Address) -> Option<CodePoint> {
        let location = u32::try_from(address.0 / 0x100).ok()?;
        Some(CodePoint { location, step: self.0.get(location.checked_sub(1)? as usize)?.clone() })
    }

    fn unknown_location(&mut self) -> u32 {
        0
    }

    fn mark(&mut self, _mark: Mark) -> u32 {
        u32::MAX
    }
}

struct SimulatedThread {
    arch: Arch,
    program: Program,
    stack: Vec<u64>,
    registers: [u64; MAX_REGISTERS],
}

impl SimulatedThread {
    /// Unwinds from a copy of `copied` words, and the chain that the kernel would have walked.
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
        let mut frames = Vec::new();
        let is_whole = unwind(self.arch, &sample, &mut self.program, &mut frames);
        (frames.iter().map(|frame| frame.location).collect(), is_whole)
    }
}
