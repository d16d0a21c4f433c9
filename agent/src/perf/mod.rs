//! Opens perf events on a job or on whole CPUs, and reads their counts and their rings.
//!
//! Opening takes four steps:
//!
//! 1. `plan` tries each event of a spec, to learn how it can be measured here.
//! 2. `ring_budget` says how much memory ring buffers may lock, and `ring_choice` whom they belong to. On a small
//!    machine `cpu_rings` then maps them.
//! 3. `event_set` lists the events that each thread or CPU gets.
//! 4. `attach` opens them on a process tree, or `per_cpu` on CPUs. The result is a `descriptor_pool`.
//!    On a large machine, `attach` then gives each thread its `thread_rings`, with `ring_sizes`.
//!
//! `rings` holds either kind of `event_ring`, and merges their records.
//!
//! Reading has three levels: `ring_bytes` finds records in a ring, `raw_record` decodes samples as the
//! kernel lays them out, and `record` gives the records in the form that the agent uses. `peek` gives
//! another thread a look at the newest sample, and `switch_run` sums switch records without decoding them.
//!
//! This layer knows nothing of sessions, of unwinding or of files on disk.

pub mod attach;
pub mod cpu_claim;
pub mod cpu_rings;
pub mod descriptor_pool;
pub mod event_ring;
pub mod event_set;
pub mod jitter;
mod open_order;
pub mod peek;
pub mod per_cpu;
pub mod pinned;
pub mod plan;
pub mod raw_record;
pub mod record;
pub mod registers;
pub mod ring_budget;
pub mod ring_bytes;
pub mod ring_choice;
mod ring_sizes;
pub mod rings;
mod switch_run;
pub mod thread_rings;
