//! The readers of /proc/PID/maps, perf maps and CPU lists.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap_agent::fuzz::text(bytes));
