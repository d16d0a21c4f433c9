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
//! | to | use |
//! |---|---|
//! | Open and close windows from inside | [`window()`], or [`start`] and [`stop`] |
//! | Have each window say which part of the program did what | [`region`] |
//! | Count events, with no agent | [`Counters`], [`instruction_counter`] |
//! | Take samples, with no agent | [`Sampler`] |
//!
//! The agent installs no signal handler, holds none of the program's descriptor numbers, and never
//! calls its logger. Set `PERFTAP_LOG` to a file to see what it does.
#![warn(missing_docs)]

mod collect;
mod counters;
mod coverage;
mod cpu_claim;
mod diagnostics;
mod embedded;
mod error;
#[cfg(feature = "preload")]
mod ffi;
mod forks;
mod guest;
mod handover;
mod history;
mod inside;
mod job_mark;
mod kernel;
mod launch;
mod mailbox;
mod main_thread;
mod measurement;
mod memory;
mod output;
mod panics;
mod poller;
#[cfg(feature = "preload")]
mod preload;
mod regions;
mod seat;
mod threads;
mod watch;
mod window;

#[cfg(test)]
mod properties;

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
#[doc(hidden)]
pub mod load;
#[doc(hidden)]
pub mod outside;
#[doc(hidden)]
pub mod probe;

pub mod instruction_counter;
pub mod sampler;

pub use counters::{Count, Counters, Counts};
pub use embedded::{Agent, Builder};
pub use error::Error;
pub use inside::{Window, start, stop, window};
pub use regions::{Region, region};
pub use sampler::Sampler;
