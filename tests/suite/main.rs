//! Black-box tests of the built product, by feature. `tests/run` installs what they need.

mod attach;
mod bad_input;
mod control;
mod counting;
mod examples;
mod footprint;
mod harmless;
mod kills;
mod locked_down;
mod mishaps;
mod names;
mod others;
mod real_programs;
mod recording;
mod sampling;
