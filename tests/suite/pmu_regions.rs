//! Regions and counters inside a program, on a hardware PMU.
