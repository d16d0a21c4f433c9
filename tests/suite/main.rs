//! Black-box tests of the built product, by feature. `tests/run` installs what they need.

mod amdsys;
mod attach;
mod bad_input;
mod cluster;
mod control;
mod counting;
mod events;
mod examples;
mod exports;
mod footprint;
mod harmless;
mod kills;
mod libraries;
mod locked_down;
mod metrics;
mod mishaps;
mod names;
mod others;
mod per_cpu;
mod plugins;
mod real_programs;
mod recording;
mod regions;
mod sampling;
mod triggers;
