//! Measures regions, which are the parts of a program that the program itself names.
//!
//! A thread keeps its open regions in a *region buffer*: memory that it shares with its agent, which
//! may be in another process. During a window the thread also reads its own counters whenever it
//! enters or leaves a region, and keeps the totals in that buffer. So a thread never writes a file, and
//! its totals survive however it ends.
//!
//! A *path* is a region's name together with the names of the regions around it. Totals are kept by path.
//!
//! | folder | runs on | job |
//! |---|---|---|
//! | [`job_side`] | The job's threads | Enters and leaves regions, and keeps each thread's totals |
//! | [`shared`] | Both | Defines the buffer, and the protocol by which a thread gets it and its counters |
//! | [`agent_side`] | The agent's threads | Hands out buffers, and merges them into a window's recording frames |
//!
//! The two sides do not import each other. [`source`] connects the agent's side to a measurement.

mod agent_side;
pub mod job_side;
mod shared;
pub mod source;

pub use agent_side::registry::SharedRegistry;
pub use agent_side::server::RegionServer;
#[cfg(feature = "preload")]
pub use shared::name::MAX_NAME_BYTES;
pub use shared::protocol::{RegionClient, ThreadRequest};
