//! The source and the instructions of a function, with their samples.
