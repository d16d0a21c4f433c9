//! Fuzzes host lists, job ids and the output of `squeue`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| perftap::fuzz::slurm(bytes));
