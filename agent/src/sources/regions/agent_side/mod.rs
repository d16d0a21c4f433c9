//! What the agent does for regions. It trusts nothing that it reads from a buffer.
//!
//! | module | job |
//! |---|---|
//! | [`server`] | Answers the requests of the job's threads |
//! | [`registry`] | Holds all buffers, the open window's aggregator and the entry trigger |
//! | `registered_buffer` | One buffer, and the process that has it |
//! | `aggregator` | Merges the buffers into one window's recording frames |
//! | `tree`, `totals` | The window's tree of regions, and each region's sums |
//! | `thread_counters` | Opens the counters of a thread that has regions |
//! | `suspensions` | Reads a process's suspension table |
//! | `timelines`, `spans` | Find the region of each sample, and single calls, from the transition logs |

mod aggregator;
mod registered_buffer;
pub mod registry;
pub mod server;
mod spans;
mod suspensions;
mod thread_counters;
mod timelines;
mod totals;
mod tree;
