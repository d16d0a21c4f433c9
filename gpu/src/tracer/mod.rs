//! The part of a tracer that is the same for every vendor.
//!
//! | module | runs on | job |
//! |---|---|---|
//! | `process` | The job's threads | Starts a runtime's tracer, and ends it at exit or forgets it in a forked child |
//! | `control` | The tracer's thread | Carries out the agent's requests |
//! | `trace` | The tracer's thread | Makes the batches of one trace |
//! | `launches`, `tables` | The tracer's thread | Remember the calls that await their work; number names and sites |
//! | `calls` | The job's threads | Records each call of the runtime |
//! | `stacks` | The job's threads | Chooses calls within a budget, and copies their stacks |
//! | `recorder` | Both | Holds what the two sides share |
//! | `backend`, `roles` | | What a back end provides; what a runtime's function does |

mod backend;
mod calls;
mod control;
mod launches;
mod process;
mod recorder;
mod roles;
mod stacks;
mod tables;
mod trace;

pub use backend::{Backend, Collected, CounterReading, DeviceWork, Kind, LaunchTimes, Names, Progress};
pub use calls::{Ended, begin_call, end_call};
pub use control::Tracer;
pub use process::{Runtime, end_tracers, end_tracers_first_at_exit};
pub use roles::{Function, Role};
