//! Commands a session on many nodes, with no daemon or port of perftap's own.
//!
//! For the length of one verb, the controller runs a *helper*, the hidden verb `perftap node`, on each
//! node. A *link* is the `srun` or `ssh` process that leads to one or more helpers, and carries lines of
//! JSON in both directions.

mod attach;
mod clocks;
mod connection;
mod dump;
pub mod fragments;
pub mod helper;
mod hosts;
mod link;
pub mod message;
mod node_errors;
mod session;
pub mod slurm;
mod watch;

pub use attach::attach;
pub use connection::{NodeList, Nodes, broadcast_once};
pub use dump::dump;
pub use hosts::HostList;
pub use session::ClusterSession;
pub use watch::ClusterWatch;
