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
//! The two sides do not import each other.

mod agent_side;
pub mod job_side;
mod shared;
pub mod source;

pub use agent_side::registry::SharedRegistry;
pub use agent_side::server::RegionServer;
#[cfg(feature = "preload")]
pub use shared::name::MAX_NAME_BYTES;

// SHIM: use SharedRegistry and RegionServer
pub mod server {
    pub use super::agent_side::registry::BufferRegistry as Register;
    pub use super::agent_side::registry::SharedRegistry as Shared;
    pub use super::agent_side::server::RegionServer as Desk;
}
// SHIM
pub mod aggregator {
    pub use super::agent_side::registry::Panel;
}
