//! What the agent needs to run inside another program without disturbing it: threads, memory, a log,
//! and the handling of panics and forks. Nothing here knows what is measured.

pub mod affinity;
pub mod channel;
pub mod diagnostics;
pub mod forks;
pub mod isolation;
pub mod mailbox;
pub mod mapping;
pub mod memory;
pub mod panics;
pub mod poller;
pub mod prefetch;
pub mod threads;

/// A hash map for lookups that happen at every sample. Its seed is fixed, because a `fork` could
/// interrupt the initialization of a random one.
pub type QuickMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
