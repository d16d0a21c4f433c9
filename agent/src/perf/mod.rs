//! Opens perf events, and reads their counts and rings.

pub mod attach;
pub mod cpu_claim;
pub mod descriptor_pool;
pub mod event_set;
pub mod jitter;
pub mod per_cpu;
pub mod plan;
pub mod raw_record;
pub mod record;
pub mod ring_bytes;
pub mod ring_cpus;
pub mod route;
pub mod streams;
