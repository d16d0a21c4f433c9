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

mod api;
#[cfg(feature = "preload")]
mod cdylib;
mod code;
mod kernel;
mod perf;
mod proc;
mod record;
mod runtime;
mod session;
mod sources;
#[cfg(any(test, feature = "fuzzing"))]
mod testing;
mod unwind;

pub use api::agent::{Agent, Builder};
pub use api::counters::{Count, Counters, Counts};
pub use api::error::Error;
pub use api::region::{Region, region};
pub use api::sampler::Sampler;
pub use api::window::{Window, start, stop, window};
pub use api::{instruction_counter, sampler};
#[doc(hidden)]
pub use api::{load, outside, probe};
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub use testing::fuzz;
