//! A session's files in `/dev/shm`. No code outside this folder opens, creates or removes them.

pub mod exited;
pub mod files;
pub mod forward;
pub mod medium;
mod word;
