//! Builds the model of a window from its merged files and their symbols.
//!
//! `window` calls the other modules, each of which builds one part of the model. `merged` makes the files of many
//! windows look like those of one first.

mod cgroup;
mod changes;
mod checks;
mod counters;
mod cross_check;
mod dump;
mod gpu;
mod incomplete_stacks;
mod interruptions;
mod merged;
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
pub use merged::WindowMerger;
pub use window::build_window;
