//! Fuzzes the counter file of `-i`, in each of its formats.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap::fuzz::counter_file(bytes));
