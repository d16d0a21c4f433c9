//! Gets debug files by build id from the servers in `DEBUGINFOD_URLS`, as gdb and perf do.
//!
//! `config` reads elfutils' variables, `cache` keeps the files where elfutils does, `transfer` downloads one,
//! and `client` decides which server to ask for what.

mod cache;
mod client;
mod config;
mod transfer;

pub use cache::Artifact;
pub use client::{Client, Downloads};
