//! Checks the rules that are inferred from x86-64's instructions.
//!
//! Each line of a listing has an instruction's bytes, its text and the expected rule. A rule is written as its
//! CFA, followed by each saved register with its offset from the CFA. A rule that is not proved ends in `?`.

use std::fmt::Write;

use proptest::collection::vec;
use proptest::prelude::*;

use crate::testing::properties::seeded;
use crate::unwind::Arch;
use crate::unwind::rule::{Cfa, Saved};
use crate::unwind::state::{FrameRegisters, StackCopy};
use crate::unwind::x86_64::{Inference, MAX_INSTRUCTIONS, decode, ends_with_call, infer};

const NAMES: [&str; 16] = [
    "rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
    "r15",
];

fn from_hex(digits: &str) -> Vec<u8> {
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

fn infer_at(code: &[u8], offset: usize) -> Option<Inference> {
    let mut read = |address: u64, length: u64| {
        let rest = code.get(address as usize..)?;
        Some(rest[..rest.len().min(length as usize)].to_vec())
    };
    infer(&mut read, offset as u64, false, &mut { MAX_INSTRUCTIONS })
}

fn describe(inference: Option<Inference>) -> String {
    let Some(Inference { rule, is_proved }) = inference else { return "none".into() };
    let mut text = match rule.cfa {
        Cfa::Offset { register, offset } => format!("{}+{offset}", NAMES[register]),
        Cfa::Expression(_) => "expression".into(),
    };
    for (register, saved) in &rule.saved[1..] {
        match saved {
            Saved::AtCfa(offset) => write!(text, " {}{offset}", NAMES[*register]).unwrap(),
            Saved::Unknown => write!(text, " {}=lost", NAMES[*register]).unwrap(),
            other => panic!("{other:?}"),
        }
    }
    text + if is_proved { "" } else { "?" }
}

/// Checks each line's length and rule, and returns the code.
#[track_caller]
fn check(listing: &str) -> Vec<u8> {
    let lines: Vec<Vec<&str>> =
        listing.trim().lines().map(|line| line.split('|').map(str::trim).collect()).collect();
    let code: Vec<u8> = lines.iter().flat_map(|line| from_hex(line[0])).collect();
    let mut offset = 0;
    for line in &lines {
        assert!(
            decode(&code[offset..]).is_none_or(|instruction| 2 * instruction.length == line[0].len()),
            "{line:?}"
        );
        assert_eq!(describe(infer_at(&code, offset)), line[2], "at {}", line[1]);
        offset += line[0].len() / 2;
    }
    code
}

#[test]
fn a_kernel_that_uses_the_frame_pointer_as_a_counter_gives_it_back() {
    check(
        "4883ec40       | sub $0x40, %rsp                  | rsp+8
         48891c24       | mov %rbx, (%rsp)                 | rsp+72
         48896c2408     | mov %rbp, 8(%rsp)                | rsp+72 rbx-72
         4889fd         | mov %rdi, %rbp                   | rsp+72 rbx-72 rbp-64
         62f27548b84601 | vfmadd231ps 64(%rsi), %zmm1, ... | rsp+72 rbx-72 rbp-64
         b401           | mov $1, %ah                      | rsp+72 rbx-72 rbp-64
         c4e37d19e401   | vextractf128 $1, %ymm4, %xmm4    | rsp+72 rbx-72 rbp-64
         48ffcd         | dec %rbp                         | rsp+72 rbx-72 rbp-64
         75ec           | jne to the vfmadd231ps           | rsp+72 rbx-72 rbp-64
         488b1c24       | mov (%rsp), %rbx                 | rsp+72 rbx-72 rbp-64
         488b6c2408     | mov 8(%rsp), %rbp                | rsp+72 rbp-64
         4883c440       | add $0x40, %rsp                  | rsp+72
         c5f877         | vzeroupper                       | rsp+8
         c3             | ret                              | rsp+8",
    );
}

#[test]
fn a_realigned_stack_is_found_through_the_register_that_keeps_it() {
    check(
        "53       | push %rbx        | rsp+8
         4889e3   | mov %rsp, %rbx   | rsp+16 rbx-16
         4883e4c0 | and $-64, %rsp   | rbx+16 rbx-16
         4889dc   | mov %rbx, %rsp   | rbx+16 rbx-16
         5b       | pop %rbx         | rsp+16 rbx-16
         c3       | ret              | rsp+8",
    );
}

#[test]
fn a_realigned_stack_is_found_through_the_word_that_keeps_it() {
    let code = check(
        "55         | push %rbp         | rsp+8
         4889e0     | mov %rsp, %rax    | rsp+16 rbp-16
         4883e4c0   | and $-64, %rsp    | rax+16 rbp-16
         4889442408 | mov %rax, 8(%rsp) | rax+16 rbp-16
         488b642408 | mov 8(%rsp), %rsp | expression rbp-16
         5d         | pop %rbp          | rsp+16 rbp-16
         c3         | ret               | rsp+8",
    );
    let words: Vec<u8> = [0, 0x1018, 0, 77, 0x400_u64].into_iter().flat_map(u64::to_ne_bytes).collect();
    let mut registers = FrameRegisters::default();
    registers.set(7, Some(0x1000));
    let rule = infer_at(&code, 13).unwrap().rule;
    let caller = rule.apply(Arch::X86_64, &registers, &StackCopy::new(0x1000, &words)).unwrap();
    assert_eq!([6, 7, 16].map(|register| caller.get(register)), [Some(77), Some(0x1028), Some(0x400)]);
}

#[test]
fn a_register_that_is_kept_below_the_stack_pointer_or_in_a_vector_is_lost() {
    check(
        "488b5c24f8 | mov -8(%rsp), %rbx | rsp+8 rbx=lost rbp=lost
         c4e1f97ec5 | vmovq %xmm0, %rbp  | rsp+8 rbp=lost
         c3         | ret                | rsp+8",
    );
}

#[test]
fn a_call_that_never_returns_does_not_lead_to_the_next_functions_rule() {
    check(
        "7402       | je to the call    | rsp+16 rbx-16
         5b         | pop %rbx          | rsp+16 rbx-16
         c3         | ret               | rsp+8
         e800100000 | call abort        | none
         55         | push %rbp         | rsp+8?
         ffd0       | call *%rax        | rsp+16 rbp-16?
         5d         | pop %rbp          | rsp+16 rbp-16
         c3         | ret               | rsp+8",
    );
}

#[test]
fn an_indirect_jump_gives_a_guess_and_a_stack_pointer_that_is_computed_gives_nothing() {
    check(
        "ffe0   | jmp *%rax      | rsp+16 r12-16?
         415c   | pop %r12       | rsp+16 r12-16
         c3     | ret            | rsp+8
         4801c4 | add %rax, %rsp | none
         c3     | ret            | rsp+8
         50     | push %rax      | none
         c3     | ret            | rsp+8
         ebfe   | jmp to itself  | none",
    );
}

#[test]
fn knows_each_form_of_a_call() {
    for call in ["e812345678", "ffd0", "41ffd3", "ff5008", "ff1512345678", "41ff94c412345678"] {
        assert!(ends_with_call(&from_hex(&format!("90{call}"))), "{call}");
        assert!(!ends_with_call(&from_hex(&format!("{call}90"))), "{call}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_code_makes_the_search_panic(code in vec(prop_oneof![any::<u8>(), 0x48..0x60_u8, Just(0xc3)], 0..200)) {
        for offset in 0..code.len() {
            infer_at(&code, offset);
        }
    }
}
