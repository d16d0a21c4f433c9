//! A running Python's functions and lines are read, in every version, and are right.
