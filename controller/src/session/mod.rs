//! Finds running sessions and commands them, on this node or across a cluster.
//!
//! The command and the library share this layer. It takes plain option structs, returns data, and prints
//! no results. [`connect`] is the way in: it returns a [`verbs::Verbs`], which [`local`] implements for
//! this node and [`cluster`] for a Slurm job or a list of hosts.

pub mod cluster;
pub mod connect;
pub mod dump;
mod elsewhere;
pub mod event_catalog;
pub mod find;
pub mod follow;
pub mod inventory;
pub mod job_processes;
pub mod libpfm;
pub mod local;
pub mod options;
pub mod recording_directory;
pub mod status;
pub mod toggle;
pub mod verbs;
