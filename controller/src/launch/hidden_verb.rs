//! Runs one of perftap's hidden verbs in a new process.

use std::os::unix::process::CommandExt;
use std::process::Command;

/// Returns the command for `verb`. It runs this very program, even if an upgrade has replaced its file.
pub fn command(verb: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("perftap").arg(verb);
    command
}
