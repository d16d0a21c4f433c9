//! Fuzzes the reader of the kernel's symbols.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap::fuzz::kallsyms(bytes));
