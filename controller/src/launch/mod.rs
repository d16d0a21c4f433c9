//! Starts jobs and outside agents.

pub mod job;
pub mod program;
pub mod signal_forwarding;
