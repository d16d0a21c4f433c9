//! The `perftap` command of the first release, built from git's history.

use std::process::Command;

use crate::{BUILD_TIMEOUT, Ran, have, repository};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Build {
    /// This is for tests. `tests/install-tools` makes it ahead of time.
    Quick,
    /// This is for benchmarks. It takes minutes when it is first asked for.
    Optimized,
}

/// Returns the command's path, which any user can run; `None`, with the test skipped, if it cannot be built.
pub fn first_release(build: Build) -> Option<String> {
    let mut script = Command::new(repository().join("tests/build-first-release"));
    if build == Build::Optimized {
        script.arg("--optimized");
    }
    let ran = Ran::of(&mut script, BUILD_TIMEOUT);
    have(ran.status == 0, &format!("the first release ({})", ran.err.trim())).then(|| ran.out.trim().into())
}
