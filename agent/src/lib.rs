//! Measures a running Rust program with perftap, from inside the program.
//!
//! ```
//! use perftap_agent::Agent;
//!
//! # let name = format!("doc-{}", std::process::id());
//! # let name = name.as_str();
//! let agent = Agent::start(name)?;
//! // The program does its work here. Meanwhile, in another terminal: perftap record -s NAME --for 5s
//! drop(agent);
//! # Ok::<(), perftap_agent::Error>(())
//! ```
//!
//! An *agent* is a thread that waits for perftap's commands. When it is told to, it opens a *window*, which
//! is a period in which it counts events and samples stacks. A *session* is a named group of agents that
//! open their windows together.
//!
//! `perftap run` puts an agent into any program without recompiling it. A program that starts its own, as
//! above, is ready for `perftap start` and `perftap stop` however it is launched.
//!
//! | to | use |
//! |---|---|
//! | Start an agent | [`Agent`] |
//! | Open and close windows from inside the program | [`window()`], or [`start`] and [`stop`] |
//! | See which part of the program did what in each window | [`region`] |
//! | Count events with no agent | [`Counters`], [`instruction_counter`] |
//! | Take samples with no agent | [`Sampler`] |
//!
//! The agent installs no signal handler, uses none of the program's descriptor numbers, and never calls
//! the program's logger. To see what it does, set `PERFTAP_LOG` to the path of a file.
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
#[doc(hidden)]
pub use api::{dump, load, outside, probe};
pub use api::{instruction_counter, sampler};
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub use testing::fuzz;
