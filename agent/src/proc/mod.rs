//! What `/proc` says about a job's processes and threads.

pub mod coverage;
pub mod job_mark;
pub mod machine_time;
pub mod open_files;
pub mod pending_exec;
pub mod ranks;
pub mod tree;
