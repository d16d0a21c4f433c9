//! What the tests and the benchmarks share: the built product, a place to run it, and jobs.

mod cluster;
mod footprint;
mod job;
mod lab;
pub mod programs;
mod python;
mod stage;
mod window;

use std::io::Write;
use std::time::{Duration, Instant};

pub use cluster::{Cluster, solver};
pub use footprint::Footprint;
pub use job::{Job, is_running, signal};
pub use lab::{Lab, Ran, each_user};
pub use python::{python, tools};
pub use stage::{compile, host, linked_host, repository, staged};
pub use window::Window;

/// Reached only when a test is about to fail.
const PATIENCE: Duration = Duration::from_secs(60);

/// Waits for a condition, never for a guessed time.
#[track_caller]
pub fn until<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    until(what, || holds().then_some(()));
}

/// Says why a test did not run, past the capture of its output.
pub fn say_skipped(why: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
}

/// Whether `what` is there. CI must have everything but a PMU.
pub fn have(is_there: bool, what: &str) -> bool {
    if !is_there {
        assert!(std::env::var_os("CI").is_none(), "CI lacks {what}");
        say_skipped(&format!("needs {what}; tests/run installs what it can"));
    }
    is_there
}

pub fn have_root() -> bool {
    have(nix::unistd::geteuid().is_root(), "root")
}

pub fn have_program(name: &str) -> bool {
    have(which::which_in(name, Some(lab::path()), "/").is_ok(), name)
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
