//! Attaching to a cgroup.
