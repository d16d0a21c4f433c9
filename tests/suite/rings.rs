//! Sampling with rings for each thread.
