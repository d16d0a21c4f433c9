//! Fuzzes labels, and the selection of windows.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap::fuzz::selection(bytes));
