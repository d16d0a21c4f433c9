//! The `perftap` command.
//!
//! It has a C `main`, because Rust's own would ignore SIGPIPE and reopen closed standard
//! descriptors, and a job that `perftap run` becomes must find both as its parent left them.
#![no_main]

#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    perftap::command_line().into()
}
