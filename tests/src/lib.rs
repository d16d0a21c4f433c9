//! What the tests and the benchmarks share.
//!
//! A *host* is a program of `tests/hosts` that an agent is put into. The *stage* is a directory with
//! the built product and the hosts. A [`Lab`] is one test's directory, user and session name, and a
//! [`Job`] is a process that the test has started there. A [`Guest`] is an emulated machine that a test
//! can run in.

mod cgroup;
mod cluster;
mod deadline;
mod dump;
mod first_release;
mod footprint;
mod gpu;
mod guest;
mod job;
mod lab;
mod lock;
pub mod programs;
mod python;
mod python_samples;
mod skip;
mod stage;
mod window;

pub use cgroup::{CgroupLab, Hierarchy};
pub use cluster::{Cluster, simulate_nodes, solver};
pub use deadline::{BUILD_TIMEOUT, COMMAND_TIMEOUT, CONDITION_TIMEOUT, Ran, until, wait_until, within};
pub use dump::{Dump, place_of, stalls, wait_until_blocked};
pub use first_release::{Build, first_release};
pub use footprint::Footprint;
pub use gpu::{Runtime, each_runtime, nvml};
pub use guest::{Guest, GuestError, System, set_sysctl};
pub use job::{Job, is_running, signal, while_suspended};
pub use lab::{Lab, each_user};
pub use lock::Lock;
pub use python::{conda_python, python, tools};
pub use python_samples::{Proof, PythonSample, line_of};
pub use skip::{have, have_program, have_root, say_skipped};
pub use stage::{compile, host, linked_host, repository, staged};
pub use window::Window;

/// Whether this process is a test that runs in a [`Guest`].
pub fn is_in_guest() -> bool {
    std::env::var_os("PERFTAP_TEST_IN_GUEST").is_some()
}

/// Asserts that `measured` is within `share` of `truth`.
#[track_caller]
pub fn assert_near(measured: u64, truth: u64, share: f64) {
    assert!(
        measured.abs_diff(truth) as f64 <= truth as f64 * share,
        "{measured} is not within {share} of {truth}"
    );
}

#[track_caller]
pub fn assert_says(text: &str, phrases: &[&str]) {
    let flowing = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in phrases {
        assert!(flowing.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}
