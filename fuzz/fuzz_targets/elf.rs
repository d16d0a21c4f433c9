//! Fuzzes the controller's readers of programs, symbol tables and DWARF.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap::fuzz::elf(bytes));
