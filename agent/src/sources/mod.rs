//! Measures a process tree or whole CPUs, and turns what it finds into recording frames. It knows
//! nothing of sessions, commands or files.
//!
//! A *source* is one kind of data, such as samples or regions, and has one folder here. The rest is the
//! machinery that all sources share.
//!
//! | module | job |
//! |---|---|
//! | `source` | The interface that every source implements |
//! | `list` | The list of all sources |
//! | `collector` | Takes the sources through their life: arm, start, checkpoint, stop |
//! | `dispatcher` | Drains the rings, passes each record to the sources, and polls them |
//! | `pacing` | Decides when the rings are drained by the clock |
//! | `context` | What sources share: the perf events, the job's threads, and the stack tables |
//! | `counters` | Source: perf counters, and context switches that are counted from records |
//! | `usage` | Source: CPU time, I/O and memory from `/proc`, and the ranks of processes |
//! | `samples` | Source: sampled stacks |
//! | `python` | Source: Python's frames, which it adds to sampled stacks |
//! | `off_cpu` | Source: the time that threads are blocked or wait for a CPU, and where they block |
//! | `blocked` | Reads a blocked thread's stack, for `off_cpu`, `dump` and `gpu` |
//! | `dump` | Says where every thread is now. It needs no measurement |
//! | `regions` | Source: named parts of the program. It also has the side that runs in the job |
//! | `gpu` | Source: what the job's tracers see of GPUs, and what the threads that feed those are doing |
//! | `gpu_figures` | Source: the activity, memory, energy and throttling of whole GPUs |
//! | `registries` | The buffers that `regions` and `gpu` share with the job |

mod blocked;
pub mod collector;
pub mod context;
mod counters;
mod dispatcher;
pub mod dump;
pub mod gpu;
mod gpu_figures;
pub mod list;
mod off_cpu;
mod pacing;
mod python;
pub mod regions;
pub mod registries;
mod samples;
pub mod source;
#[cfg(test)]
mod tests;
pub mod usage;
