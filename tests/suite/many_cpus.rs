//! Jobs on a node with many CPUs.
