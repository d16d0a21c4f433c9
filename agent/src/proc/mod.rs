//! What `/proc` says about a job's processes and threads.

mod address;
pub mod coverage;
pub mod cpu_times;
pub mod job_mark;
pub mod machine_time;
pub mod open_files;
pub mod pending_exec;
pub mod ranks;
pub mod tree;

pub use address::Address;
