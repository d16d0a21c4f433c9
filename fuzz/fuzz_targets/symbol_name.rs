//! Fuzzes the controller's demanglers.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap::fuzz::symbol_name(bytes));
