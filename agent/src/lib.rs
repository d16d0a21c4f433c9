//! The thread inside a job that opens and closes perftap's measured windows.
//!
//! `perftap run` puts this agent into any program without recompiling it. A Rust program can also
//! carry it, and is then ready for `perftap start` and `perftap stop` however it is launched:
//!
//! ```
//! use perftap_agent::Agent;
//!
//! # let name = format!("doc-{}", std::process::id());
//! # let name = name.as_str();
//! let agent = Agent::start(name)?;
//! // The program's work. Meanwhile, in another terminal: perftap record -s NAME --for 5s
//! drop(agent);
//! # Ok::<(), perftap_agent::Error>(())
//! ```
//!
//! The agent installs no signal handler, holds none of the program's descriptor numbers, and never
//! calls its logger. Set `PERFTAP_LOG` to a file to see what it does.
#![warn(missing_docs)]

mod collect;
mod coverage;
mod cpu_claim;
mod diagnostics;
mod embedded;
mod guest;
mod handover;
mod kernel;
mod launch;
mod mailbox;
mod output;
#[cfg(feature = "preload")]
mod preload;
mod seat;
mod watch;
mod window;

#[cfg(test)]
mod properties;

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
#[doc(hidden)]
pub mod outside;
#[doc(hidden)]
pub mod probe;

pub use embedded::{Agent, Builder, Error};
