//! Begins sessions: launches a job with an agent, or gives a running process one.
//!
//! An agent is either *preloaded*, as a thread inside the job, or *outside*, in a process of its own.

pub mod attach;
pub mod attach_cgroup;
pub mod attach_job;
mod cgroup_path;
pub mod checks;
mod daemon;
mod exec;
pub mod gpu;
mod hidden_verb;
pub mod outside_agent;
pub mod plan;
pub mod program;
pub mod record;
pub mod run;
mod signal_forwarding;
