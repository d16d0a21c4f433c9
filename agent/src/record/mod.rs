//! Turns what the sources measure into the files of a recording.
//!
//! A *measurement* yields recording frames. A *window* appends them to a window file as they come. The
//! *flight recorder* keeps the latest ones in memory, and writes a window file when it is asked to.

pub mod flight_recorder;
pub mod measurement;
#[cfg(test)]
mod tests;
pub mod window;
pub mod writer;
