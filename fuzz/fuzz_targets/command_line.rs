//! Fuzzes the arguments of the `perftap` command.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap::fuzz::command_line(bytes));
