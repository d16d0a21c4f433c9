//! The source of what GPUs run.
//!
//! No thread of the agent may call a vendor's library, so each process that uses a GPU has a *tracer* of its own, from
//! the crate `perftap-gpu`. The agent copies what the tracers have encoded into the recording, and adds the stacks.
//!
//! | module | job |
//! |---|---|
//! | `tracers` | Hands out trace buffers, and starts and stops their traces |
//! | `source` | Moves the tracers' messages into recording frames |
//! | `call_stacks` | Unwinds the stacks that the launching threads have copied |
//! | `probes` | Reads the stacks that those threads are blocked in, to explain why a device is idle |
//! | `hooks` | What a tracer calls in this library, on the job's side |

mod call_stacks;
#[cfg(feature = "preload")]
pub mod hooks;
mod probes;
mod source;
mod tracers;

pub use source::arm;
pub use tracers::SharedTracers;
