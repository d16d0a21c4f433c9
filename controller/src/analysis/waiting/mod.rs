//! Says what a stack is waiting in, and which of the job's own code has asked for that.
//!
//! `libraries` tells a job's own frames from those of its runtimes. `site` finds the call and the caller that matter
//! in one stack, and `calls` sums a profile by those. `parallel` finds the stacks that wait for other ranks.

pub mod calls;
pub mod libraries;
pub mod parallel;
pub mod site;
