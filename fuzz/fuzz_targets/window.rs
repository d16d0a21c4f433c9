//! Fuzzes a window's files, through to its reports, its exports and a diff.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap::fuzz::window(bytes));
