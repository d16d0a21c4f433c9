//! Fuzzes the agent's reader of ring buffers, and its decoder of perf's records.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap_agent::fuzz::ring(bytes));
