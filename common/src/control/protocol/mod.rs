//! The rules of the control protocol.
//!
//! Nothing in this folder makes a system call or reads a clock. Shared memory, locks, time, the
//! liveness of processes and the recording's directory are all reached through [`medium::Medium`].

pub mod board;
mod coexistence;
pub mod layout;
pub mod medium;
pub mod retention;
pub mod schedule;
pub mod slot;
pub mod state;
pub mod transaction;
pub mod transition;
pub mod trigger;
