//! The `perftap` command.
//!
//! It has a C `main` because Rust's own would ignore SIGPIPE and reopen closed standard descriptors. The
//! job that `perftap run` becomes must find both as its parent left them.
#![no_main]

#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    // SAFETY: The process has just begun, so it has one thread and nothing in it owns a descriptor.
    unsafe { perftap::command_line() }.into()
}
