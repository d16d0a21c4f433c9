//! The Rust library's `Session`: triggers, snapshots and clusters.
