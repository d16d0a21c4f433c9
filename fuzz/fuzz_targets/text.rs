//! Fuzzes the agent's readers of `/proc/PID/maps` and of perf maps.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap_agent::fuzz::text(bytes));
