//! What the agent does for regions. It trusts nothing that it reads from a buffer.
//!
//! | module | job |
//! |---|---|
//! | [`server`] | Answers the requests of the job's threads |
//! | [`registry`] | Holds all buffers, the open window's aggregator and the entry trigger |
//! | `registered_buffer` | One buffer, and the process that has it |
//! | `aggregator` | Merges the buffers into one window's recording frames |
//! | `tree`, `totals` | The window's tree of regions, and each region's sums |
//! | [`counter_layout`] | Says which events the threads count, and opens them |
//! | `pmu_sharing`, `occupancy` | Divide the PMU between the window and regions, by trying what fits |
//! | `thread_counters` | The open counters of a thread that has regions |
//! | `suspensions` | Reads a process's suspension table |
//! | `timelines`, `spans` | Find the region of each sample, and single calls, from the transition logs |

mod aggregator;
pub mod counter_layout;
mod occupancy;
mod pmu_sharing;
mod registered_buffer;
pub mod registry;
pub mod server;
mod spans;
mod suspensions;
#[cfg(test)]
mod tests;
mod thread_counters;
mod timelines;
mod totals;
mod tree;
