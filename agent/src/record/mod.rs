//! Turns what the sources measure into the files of a recording.

pub mod flight_recorder;
pub mod measurement;
pub mod window;
pub mod writer;
