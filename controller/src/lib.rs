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
//! A [`Schedule`] has the agents open windows by themselves, or run a flight recorder. A [`Cluster`] reaches
//! a session on every node of a Slurm job, or on a list of hosts. [`dump`] and [`Session::dump`] say where the
//! threads of a job are now.
//!
//! The library prints nothing, and sends its warnings to the `log` crate. What goes inside a job, such as
//! regions, is in the `perftap-agent` crate.
#![warn(missing_docs)]

mod analysis;
mod api;
mod cli;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod launch;
mod load;
mod output;
mod recording;
mod session;
mod support;

pub use api::{Cluster, Error, Options, Recording, Schedule, Session, dump};
#[doc(hidden)]
pub use cli::command_line;
pub use output::records;
