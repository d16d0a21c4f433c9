//! The agent's threads and memory, and what keeps them out of the job's way.

pub mod diagnostics;
pub mod forks;
pub mod isolation;
pub mod mailbox;
pub mod memory;
pub mod panics;
pub mod poller;
pub mod threads;

/// A map for what is looked up at every sample. Its seed is fixed, because a `fork` could interrupt the making of a random one.
pub type QuickMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
