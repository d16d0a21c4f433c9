//! The contracts between perftap's agent and its controller.
//!
//! | modules | job |
//! |---|---|
//! | `control` | The protocol by which controllers command agents through shared memory |
//! | `recording` | The format of a recording on disk |
//! | `gpu` | What an agent shares with the tracer of a GPU runtime, and with the monitor of a node's GPUs |
//! | `jit` | The perf maps and jitdumps in which runtimes list the code that they generate |
//! | `settings` | The environment variables that configure an agent |
//! | `spec`, `event`, `cpus` | What a window measures |
//! | `metric`, `condition`, `formula` | Values and comparisons that are derived from counters |
//! | `process`, `rank` | The identity of a process, and its rank in a parallel job |
//! | `python` | The names of CPython's files |
//! | `cgroup` | The processes of a cgroup |
//! | `name`, `private`, `clock` | Names of sessions, files that others cannot tamper with, and the shared clocks |
//! | `sort`, `random` | A sort and a generator that add little code to a job |
//!
//! This crate serves `perftap`, `perftap-agent` and `perftap-gpu`, which pin its exact version. It has no API of
//! its own that other programs may rely on.
#![doc(hidden)]

pub mod cgroup;
pub mod clock;
pub mod condition;
pub mod control;
pub mod cpus;
pub mod event;
pub mod formula;
pub mod gpu;
pub mod jit;
pub mod metric;
pub mod name;
pub mod private;
pub mod process;
pub mod python;
pub mod random;
pub mod rank;
pub mod recording;
pub mod settings;
pub mod sort;
pub mod spec;
