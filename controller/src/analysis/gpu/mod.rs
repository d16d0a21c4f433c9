//! Answers questions about a window's GPU traces.
//!
//! `places` sums stacks by the job's own code on them. `outlier` finds the device that differs from the others.

pub mod outlier;
pub mod places;
