//! Fuzzes the agent's ELF reader and its unwinder.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap_agent::fuzz::module(bytes));
