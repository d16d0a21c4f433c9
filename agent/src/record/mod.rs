//! Turns what the sources measure into the files of a recording.
//!
//! A *measurement* yields recording frames. A *window* appends them to a window file as they come. The
//! *flight recorder* keeps the latest ones in memory, and writes a window file when it is asked to.
//! Both go on across a *renewal*, which replaces the measurement of a cgroup whose processes have changed.

pub mod flight_recorder;
pub mod measurement;
mod renewal;
#[cfg(test)]
mod tests;
pub mod window;
pub mod writer;
