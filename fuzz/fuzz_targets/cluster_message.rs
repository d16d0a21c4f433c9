//! Fuzzes the messages between the controller and its helpers.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap::fuzz::cluster_message(bytes));
