//! Reads from `/proc` which processes and threads belong to a job, and which agent covers them.
//!
//! This layer opens no perf event, and knows nothing of windows.

mod address;
mod cgroup_members;
pub mod cgroup_watch;
pub mod children;
pub mod coverage;
pub mod cpu_times;
pub mod job_mark;
pub mod machine_time;
pub mod open_files;
pub mod pending_exec;
pub mod ranks;
pub mod scheduling;
pub mod system_call;
pub mod tasks;
pub mod tree;

pub use address::Address;
