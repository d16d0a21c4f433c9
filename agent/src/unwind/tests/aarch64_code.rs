//! Checks the step at each instruction of some aarch64 code.
//!
//! Each line of a listing has an instruction's encoding, its text and the expected step. A rule is written as
//! its CFA, followed by each saved register with its offset from the CFA.

use std::fmt::Write;

use perftap_common::recording::frame::FileOffset;

use crate::unwind::image::{Image, ImageSource};
use crate::unwind::rule::{Cfa, Saved};
use crate::unwind::{Arch, IndexedImage, Step};

const CFI_ADDRESS: u32 = 0x100;
const CODE_ADDRESS: u32 = 0x200;

/// Returns an ELF file with the listing's code. It has an FDE for all of that, unless `cfi` is empty.
fn elf_file(listing: &str, cfi: &[u8]) -> Vec<u8> {
    let encodings = listing.trim().lines().map(|line| u32::from_str_radix(&line.trim()[..8], 16).unwrap());
    let code: Vec<u8> = encodings.flat_map(u32::to_le_bytes).collect();
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
    let segment =
        |kind, start, length| words(&[kind, 5, start, 0, start, 0, start, 0, length, 0, length, 0, 4, 0]);

    let segment_count = if cfi.is_empty() { 1 } else { 2 };
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    file.extend(words(&[0x00b7_0003, 1, 0, 0, 64, 0, 0, 0, 0, 0x0038_0040, segment_count, 0]));
    file.extend(segment(object::elf::PT_LOAD.0, 0, CODE_ADDRESS + code.len() as u32));
    file.extend(segment(object::elf::PT_GNU_EH_FRAME.0, CFI_ADDRESS, 20));
    file.resize(CFI_ADDRESS as usize, 0);

    // These are `.eh_frame_hdr` with one row, a CIE that sets the CFA to sp, and the FDE.
    file.extend(words(&[0x3b03_1b01, 16, 1, CODE_ADDRESS - CFI_ADDRESS, 40]));
    file.extend(words(&[16, 0]));
    file.extend(b"\x01zR\0\x04\x78\x1e\x01\x1b\x0c\x1f\0");
    file.extend(words(&[13 + cfi.len() as u32, 24, CODE_ADDRESS - (CFI_ADDRESS + 48), code.len() as u32]));
    file.push(0);
    file.extend(cfi);
    file.resize(CODE_ADDRESS as usize, 0);
    file.extend(code);
    file
}

/// Returns the step at `offset` bytes into the listing's code.
pub fn step_at(listing: &str, cfi: &[u8], offset: u64) -> Step {
    let module = IndexedImage::new(Image::open(ImageSource::Bytes(elf_file(listing, cfi))).unwrap());
    Step::in_module(Arch::Aarch64, &module, FileOffset(u64::from(CODE_ADDRESS) + offset))
}

fn describe(step: &Step) -> String {
    let rule = match step {
        Step::Rule(rule) if rule.is_signal_frame => return "signal frame".into(),
        Step::Rule(rule) => rule,
        Step::FramePointer { if_interrupted, .. } => return format!("record {if_interrupted:?}"),
        other => return format!("{other:?}"),
    };
    let Cfa::Offset { register, offset } = rule.cfa else { panic!("{rule:?}") };
    let mut text = if register == 31 { format!("sp+{offset}") } else { format!("x{register}+{offset}") };
    let mut saved: Vec<_> = rule.saved.iter().collect();
    saved.sort_by_key(|(register, _)| register);
    for (register, location) in saved {
        match location {
            Saved::AtCfa(offset) => write!(text, " x{register}{offset}").unwrap(),
            other => write!(text, " x{register}={other:?}").unwrap(),
        }
    }
    text
}

#[track_caller]
fn assert_steps(listing: &str, cfi: &[u8]) {
    for (index, line) in listing.trim().lines().enumerate() {
        if let Some((_, expected)) = line.split_once(" => ") {
            assert_eq!(describe(&step_at(listing, cfi, 4 * index as u64)), expected, "at {line}");
        }
    }
}

const SIGNED_FUNCTION: &str = "
    d503233f  paciasp                   => sp+0
    a9be7bfd  stp x29, x30, [sp, #-32]! => sp+0
    910003fd  mov x29, sp               => sp+32 x29-32 x30-24
    f9000bf3  str x19, [sp, #16]        => sp+32 x29-32 x30-24
    aa0003f3  mov x19, x0               => sp+32 x19-16 x29-32 x30-24
    94000040  bl .+256                  => sp+32 x19-16 x29-32 x30-24
    f1000673  subs x19, x19, #1         => sp+32 x19-16 x29-32 x30-24
    54ffffc1  b.ne .-8                  => sp+32 x19-16 x29-32 x30-24
    f9400bf3  ldr x19, [sp, #16]        => sp+32 x19-16 x29-32 x30-24
    a8c27bfd  ldp x29, x30, [sp], #32   => sp+32 x29-32 x30-24
    d65f0bff  retaa                     => sp+0";

#[test]
fn infers_a_prologue_a_body_and_an_epilogue() {
    assert_steps(SIGNED_FUNCTION, &[]);
}

#[test]
fn reads_cfi_that_marks_the_return_address_as_signed() {
    // The CFI gives another frame size than the code has, which shows that it was used. Like that of an
    // old LLVM, it ignores the epilogue.
    let cfi = [0x41, 0x2d, 0x41, 0x0e, 48, 0x80 + 29, 6, 0x80 + 30, 5];
    let steps = [4, 8, 40].map(|offset| describe(&step_at(SIGNED_FUNCTION, &cfi, offset)));
    assert_eq!(steps, ["sp+0", "sp+48 x29-48 x30-40", "sp+0"]);
}

#[test]
fn the_resolvers_frame_includes_what_the_plt_has_pushed() {
    let resolver = "
        d503201f  nop                      => sp+16
        a9b327e8  stp x8, x9, [sp, #-208]! => sp+16 x30-8
        94000040  bl .+256                 => sp+224 x8-224 x30-8
        a8cd27e8  ldp x8, x9, [sp], #208   => sp+224 x8-224 x30-8
        a8c17bf1  ldp x17, x30, [sp], #16  => sp+16 x8-224 x30-8
        d61f0200  br x16                   => sp+0
        d503201f  nop
        d503201f  nop";
    // As in glibc, the return address is at CFA + 8, and the CFA is the stack pointer at the entry.
    let cfi = [0x41, 0x11, 30, 0x7f, 0x41, 0x0e, 0xd0, 1, 0x80 + 8, 26, 0x42, 0x0e, 0];
    assert_steps(resolver, &cfi);
}

#[test]
fn an_undefined_link_register_marks_the_root() {
    assert_steps("94000040  bl .+256 => Root", &[0x07, 30]);
}

#[test]
fn infers_a_numerical_kernel_that_moves_the_stack_pointer_but_makes_no_record() {
    let listing = "
        d100c3ff  sub sp, sp, #48            => sp+0
        6d0027e8  stp d8, d9, [sp]           => sp+48
        a90153f3  stp x19, x20, [sp, #16]    => sp+48
        4e60cfbe  fmla v30.2d, v29.2d, v0.2d => sp+48 x19-32 x20-24
        3cc1043d  ldr q29, [x1], #16         => sp+48 x19-32 x20-24
        b5ffffc2  cbnz x2, .-8               => sp+48 x19-32 x20-24
        a94153f3  ldp x19, x20, [sp, #16]    => sp+48 x19-32 x20-24
        6cc127e8  ldp d8, d9, [sp], #16      => sp+48
        910083ff  add sp, sp, #32            => sp+32
        d65f03c0  ret                        => sp+0";
    assert_steps(listing, &[]);
}

#[test]
fn infers_a_frame_of_variable_size() {
    let listing = "
        a9bf7bfd  stp x29, x30, [sp, #-16]! => sp+0
        910003fd  mov x29, sp               => sp+16 x29-16 x30-8
        cb2063ff  sub sp, sp, x0            => x29+16 x29-16 x30-8
        d63f0020  blr x1                    => x29+16 x29-16 x30-8
        910003bf  mov sp, x29               => x29+16 x29-16 x30-8
        a8c17bfd  ldp x29, x30, [sp], #16   => sp+16 x29-16 x30-8
        14000002  b .+8                     => sp+0
        00000000  udf #0                    => record Uncertain
        d65f03c0  ret                       => sp+0";
    assert_steps(listing, &[]);
}

#[test]
fn infers_a_go_function_although_its_first_branch_leads_to_morestack() {
    let listing = "
        54000129  b.ls .+36              => sp+0
        f81e0ffe  str x30, [sp, #-32]!   => sp+0
        f81f83fd  stur x29, [sp, #-8]    => sp+32 x30-32
        d10023fd  sub x29, sp, #8        => sp+32 x29-40 x30-32
        94000040  bl .+256               => sp+32 x29-40 x30-32
        36000020  tbz w0, #0, .+4        => sp+32 x29-40 x30-32
        a97ffbfd  ldp x29, x30, [sp, #-8] => sp+32 x29-40 x30-32
        910083ff  add sp, sp, #32        => sp+32
        d65f03c0  ret                    => sp+0
        aa1e03e3  mov x3, x30
        94000040  bl .+256
        17fffff5  b .-44                 => sp+0";
    assert_steps(listing, &[]);
}

#[test]
fn knows_the_header_and_the_stubs_of_a_plt() {
    let listing = "
        a9bf7bf0  stp x16, x30, [sp, #-16]! => sp+0
        90000010  adrp x16, .               => sp+16
        f9400611  ldr x17, [x16, #8]        => sp+16
        91002210  add x16, x16, #8          => sp+16
        d61f0220  br x17                    => sp+16
        d503201f  nop
        d503201f  nop
        d503201f  nop
        90000010  adrp x16, .               => sp+0
        f9400611  ldr x17, [x16, #8]        => sp+0
        91002210  add x16, x16, #8          => sp+0
        d61f0220  br x17                    => sp+0";
    assert_steps(listing, &[]);
}

#[test]
fn infers_no_rule_from_the_next_function_a_switch_or_an_endless_loop() {
    let listing = "
        94000040  bl abort             => record InPlace
        f81f0ffe  str x30, [sp, #-16]! => sp+0
        94000040  bl .+256             => sp+16 x30-16
        f84107fe  ldr x30, [sp], #16   => sp+16 x30-16
        d65f03c0  ret                  => sp+0
        d61f0060  br x3                => record Uncertain
        14000000  b .                  => record Uncertain";
    assert_steps(listing, &[]);
}

pub const SIGNAL_TRAMPOLINE: &str = "
    d503201f  nop
    d2801168  mov x8, #139 => signal frame
    d4000001  svc #0       => signal frame
    d503201f  nop          => signal frame";

#[test]
fn knows_the_signal_trampoline_with_any_cfi() {
    for cfi in [&[][..], &[0x0c, 29, 0]] {
        assert_steps(SIGNAL_TRAMPOLINE, cfi);
        assert_eq!(describe(&step_at(SIGNAL_TRAMPOLINE, cfi, 3)), "signal frame");
    }
}
