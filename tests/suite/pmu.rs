//! Windows on a hardware PMU.
