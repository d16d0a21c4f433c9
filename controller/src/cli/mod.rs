//! The `perftap` command: its arguments and its verbs.

pub mod arguments;
pub mod commands;
pub mod top;
mod value_enums;

use clap::Parser;

use crate::support::{console, failure};

/// Runs the `perftap` command and returns its exit status. It is no API for other programs.
pub fn command_line() -> u8 {
    console::prepare();
    let outcome = std::panic::catch_unwind(|| commands::dispatch(arguments::Cli::parse().command));
    outcome.map_or(101, |outcome| outcome.unwrap_or_else(|error| failure::report(&error)))
}
