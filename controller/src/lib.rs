//! perftap's controller as a library: open and close windows on running jobs, and read recordings.
//!
//! ```
//! use std::time::Duration;
//! use perftap::{Options, Recording, Session};
//!
//! # let name = format!("doc-{}", std::process::id());
//! # let output = std::env::temp_dir().join(format!("perftap-{name}"));
//! # let _job = perftap_agent::Agent::builder().session(&name).output(&output).start().unwrap();
//! // A job that was launched with `perftap run -s NAME`.
//! let mut session = Session::open(&name)?;
//! let window = session.record(Duration::from_millis(50), &Options::new().label("warm"))?;
//! for function in window.functions.iter().take(5) {
//!     println!("{:5.1}% {}", 100.0 * function.self_share, function.name);
//! }
//!
//! let recording = Recording::open(session.output())?;
//! assert_eq!(recording.windows[0].label.as_deref(), Some("warm"));
//! # std::fs::remove_dir_all(output).unwrap();
//! # Ok::<(), perftap::Error>(())
//! ```
//!
//! What goes inside a job, such as regions, is in the `perftap-agent` crate.
#![warn(missing_docs)]

mod analysis;
mod api;
mod cache;
mod cli;
mod cluster;
mod commands;
mod console;
mod export;
mod failure;
mod files;
mod filter;
mod gate;
mod launch;
mod library;
mod loading;
mod merge;
mod page;
mod program;
mod reading;
mod relay;
mod render;
mod sessions;
mod symbols;
mod table;
mod top;
mod units;
mod vendor;
mod view;
mod what;
mod when;

pub use api::{Error, Options, Recording, Session, records};
use clap::Parser;

/// The whole of the `perftap` command, and no API for others.
#[doc(hidden)]
pub fn command_line() -> u8 {
    console::prepare();
    let outcome = std::panic::catch_unwind(|| commands::dispatch(cli::Cli::parse().command));
    outcome.map_or(101, |outcome| outcome.unwrap_or_else(|error| failure::report(&error)))
}
