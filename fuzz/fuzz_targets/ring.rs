//! The ring reader and the decoder of the kernel's records.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap_agent::fuzz::ring(bytes));
