//! The public types of the library. They call the same code as the command's verbs, and print nothing:
//! notices go to the `log` crate.

mod cluster;
mod dump;
mod error;
mod options;
mod recording;
mod schedule;
mod session;

pub use cluster::Cluster;
pub use dump::dump;
pub use error::Error;
pub use options::Options;
pub use recording::Recording;
pub use schedule::Schedule;
pub use session::Session;
