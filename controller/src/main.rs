//! The `perftap` command.
//!
//! It has a C `main`, because Rust's own would ignore SIGPIPE and reopen closed standard
//! descriptors, and a job that `perftap run` becomes must find both as its parent left them.
#![cfg_attr(not(test), no_main)]

mod analysis;
mod cli;
mod client;
mod commands;
mod console;
mod failure;
mod launch;
mod library;
mod program;
mod reading;
mod render;
mod sessions;
mod symbols;
mod vendor;
mod what;

use clap::Parser;

#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> std::ffi::c_int {
    console::prepare();
    let outcome = std::panic::catch_unwind(|| commands::dispatch(cli::Cli::parse().command));
    outcome.map_or(101, |outcome| outcome.unwrap_or_else(|error| failure::report(&error))).into()
}
