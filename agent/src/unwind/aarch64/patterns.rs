//! The sequences of instructions whose rule is known, whatever their CFI says.

use super::decode::{Effect, INSTRUCTION_BYTES, LINK_REGISTER, decode};
use crate::unwind::arch::{AARCH64, MAX_REGISTERS};
use crate::unwind::image::{Image, LinkAddress};
use crate::unwind::rule::{Cfa, Rule, Saved};

/// These are `mov x8, #__NR_rt_sigreturn` and `svc #0`, to which a signal handler returns.
const SIGRETURN: [u32; 2] = [0xd280_1168, 0xd400_0001];

/// The offset of x0 in the kernel's `rt_sigframe`. The `siginfo` takes 128 bytes, the `ucontext` has 176
/// before its `sigcontext`, and that begins with the fault address. The other registers follow in DWARF's
/// order.
const SIGNAL_REGISTERS_OFFSET: i64 = 128 + 176 + 8;

/// This is `stp x16, x30, [sp, #-16]!`. The PLT's header makes it for the dynamic linker's resolver, to
/// which it jumps four instructions later.
const PLT_HEADER_PUSH: u32 = 0xa9bf_7bf0;

/// glibc's resolver begins with `nop` or `bti c`, and then `stp x8, x9, [sp, #-208]!`.
const RESOLVER_BEGINNINGS: [[u32; 2]; 2] = [[0xd503_201f, 0xa9b3_27e8], [0xd503_245f, 0xa9b3_27e8]];

/// These are `ldp x17, x30, [sp], #16` and `br x16`, with which it pops what the PLT's header has pushed and leaves.
const RESOLVER_END: [u32; 2] = [0xa8c1_7bf1, 0xd61f_0200];

/// The patterns lie within this many instructions before the address, and two after it.
const INSTRUCTIONS_BEFORE: usize = 4;

/// Returns the rule for `address` if it is in one of the known sequences. An address that is not aligned is
/// one less than a return address.
pub fn known_rule(image: &Image, address: LinkAddress) -> Option<Rule> {
    const COUNT: usize = INSTRUCTIONS_BEFORE + 3;
    let within = address.0 % INSTRUCTION_BYTES;
    let first = (address.0 - within).checked_sub(INSTRUCTIONS_BEFORE as u64 * INSTRUCTION_BYTES)?;
    let bytes = image.read(LinkAddress(first), COUNT as u64 * INSTRUCTION_BYTES)?;
    let mut instructions = [0; COUNT];
    for (instruction, bytes) in instructions.iter_mut().zip(bytes.as_chunks().0) {
        *instruction = u32::from_le_bytes(*bytes);
    }
    let (before, from_here) = instructions.split_at(INSTRUCTIONS_BEFORE);

    // The vDSO's trampoline has no CFI, or in old kernels CFI for only two registers.
    if within != 0 {
        return from_here.ends_with(&SIGRETURN).then(signal_frame_rule);
    }
    if instructions[INSTRUCTIONS_BEFORE - 2..][..4].windows(2).any(|pair| pair == SIGRETURN) {
        return Some(signal_frame_rule());
    }
    // Before version 15, LLVM's CFI ignores epilogues.
    let is_return = decode(from_here[0]) == Effect::Return(LINK_REGISTER);
    let is_end_of_resolver = instructions[INSTRUCTIONS_BEFORE - 1..].starts_with(&RESOLVER_END);
    if is_return || is_end_of_resolver || from_here[0] == PLT_HEADER_PUSH {
        return Some(link_register_rule(0));
    }
    let begins_resolver = RESOLVER_BEGINNINGS.iter().any(|beginning| from_here.starts_with(beginning));
    (begins_resolver || before.contains(&PLT_HEADER_PUSH)).then(|| link_register_rule(16))
}

/// Corrects a rule of glibc's resolver, whose CFA leaves out the 16 bytes that the PLT's header has pushed. The sign
/// of that is a return address above the CFA, which would be in the caller's frame.
pub fn correct_resolver_rule(rule: &mut Rule) {
    let Cfa::Offset { offset, .. } = &mut rule.cfa else { return };
    if rule.is_signal_frame || !rule.saved.contains(&(LINK_REGISTER, Saved::AtCfa(8))) {
        return;
    }
    *offset = offset.saturating_add(16);
    for (_, saved) in &mut rule.saved {
        if let Saved::AtCfa(offset) = saved {
            *offset = offset.saturating_sub(16);
        }
    }
}

/// Returns the rule of a frame of `frame_bytes` whose return address is still in the link register.
fn link_register_rule(frame_bytes: i64) -> Rule {
    let cfa = Cfa::Offset { register: AARCH64.stack_pointer, offset: frame_bytes };
    Rule::new(cfa, Vec::new(), LINK_REGISTER)
}

fn signal_frame_rule() -> Rule {
    let saved_at = |register| (register, Saved::AtCfa(SIGNAL_REGISTERS_OFFSET + 8 * register as i64));
    let cfa = Cfa::Offset { register: AARCH64.stack_pointer, offset: 0 };
    let saved = (0..MAX_REGISTERS).map(saved_at).collect();
    Rule { is_signal_frame: true, ..Rule::new(cfa, saved, AARCH64.program_counter) }
}

/// Whether a frame record is on top of the stack, `offset` bytes into one of CPython's perf trampolines.
///
/// A trampoline pushes the record, points x29 at it, makes one call, pops the record and returns. With branch
/// protection it is longer, and one instruction comes before the push.
pub fn has_frame_record_in_trampoline(offset: u64, length: u32) -> bool {
    let push = u64::from(u64::from(length) > 5 * INSTRUCTION_BYTES);
    (push + 1..=push + 3).contains(&(offset / INSTRUCTION_BYTES))
}
