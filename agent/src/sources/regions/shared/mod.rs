//! What a thread with regions and its agent both know: the shared memory, and the messages between them.
//!
//! The two can come from different builds of perftap, so these layouts and numbers must not change.

pub mod buffer;
pub mod mapping;
pub mod name;
pub mod protocol;
pub mod suspension;
