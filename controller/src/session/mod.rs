//! Finds running sessions and commands them, on this node or across a cluster.

pub mod cluster;
pub mod find;
pub mod libpfm;
pub mod measure_options;
pub mod schedule_options;
pub mod status;
