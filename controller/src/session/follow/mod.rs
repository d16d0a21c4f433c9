//! Follows a recording that is still being written, as `export --follow` does.
//!
//! `windows` yields each window once it has closed, and `records` feeds a plugin from open windows too. Both ask
//! `writers` what the sessions on this machine are doing.

mod records;
mod windows;
mod writers;

pub use records::RecordFollower;
pub use windows::{Backlog, WindowFollower};
