//! The `perftap` command. This layer parses the command line and prints results. No other layer uses clap.

pub mod arguments;
mod commands;
mod flags;
mod print;
mod signals;
mod timeouts;
mod times;
mod top;
mod value_enums;

use clap::Parser;

use crate::support::console;
use crate::support::failure::{self, ExitStatus};

/// Runs the `perftap` command and returns its exit status. It is not an API for other programs.
///
/// # Safety
///
/// Some verbs fork, and one closes every descriptor. The process must have only one thread, and nothing in
/// it may own a descriptor above 2.
pub unsafe fn command_line() -> u8 {
    console::init_for_command();
    // SAFETY: The caller gives the same guarantees, and parsing starts no thread and keeps no file open.
    let run_verb = || unsafe { commands::dispatch(arguments::Cli::parse().verb) };
    let status = match std::panic::catch_unwind(run_verb) {
        Ok(Ok(status)) => status,
        Ok(Err(error)) => failure::report(&error),
        Err(_) => ExitStatus::PANICKED,
    };
    status.0
}
