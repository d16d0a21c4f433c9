//! Skipping a test that lacks something, and saying so.

use std::io::Write;

/// Says why a test did not run, past the harness's capture of the output. In CI it fails the test instead.
pub fn say_skipped(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "no test may be skipped in CI: {why}");
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
}

/// Returns `is_there`. If `what` is missing the test is reported as skipped, or fails in CI.
pub fn have(is_there: bool, what: &str) -> bool {
    if !is_there {
        say_skipped(&format!("needs {what}; tests/run installs what it can"));
    }
    is_there
}

pub fn have_root() -> bool {
    have(nix::unistd::geteuid().is_root(), "root")
}

pub fn have_program(name: &str) -> bool {
    have(which::which_in(name, Some(crate::stage::search_path()), "/").is_ok(), name)
}
