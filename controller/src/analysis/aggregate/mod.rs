//! Builds the model of a window from its merged files and their symbols.
//!
//! `window` calls the other modules, each of which builds one part of the model.

mod cgroup;
mod counters;
mod cross_check;
mod dump;
mod gpu;
mod incomplete_stacks;
mod interruptions;
mod off_cpu_outliers;
mod outliers;
mod processes;
mod profiles;
mod ranks;
mod regions;
mod shared_code;
mod timelines;
mod unnamed_code;
mod unsampled;
mod warnings;
mod window;

pub use dump::build_dump;
pub use window::build_window;
