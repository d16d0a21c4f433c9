//! Names outlive the files that they come from.
