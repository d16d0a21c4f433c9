//! Boots a guest with an old system for `release/test`, and runs the program `suite` of a directory there.

use std::path::Path;
use std::process::ExitCode;

use perftap_tests::{Guest, System};

fn usage() -> ! {
    eprintln!("usage: old-system x86_64|aarch64 old-debian|oldest-glibc DIRECTORY");
    std::process::exit(2);
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [architecture, system, directory] = arguments.as_slice() else { usage() };
    let guest = match architecture.as_str() {
        "x86_64" => Guest::x86_64().oldest_kernel(),
        "aarch64" => Guest::aarch64(),
        _ => usage(),
    };
    let system = match system.as_str() {
        "old-debian" => System::OldDebian,
        "oldest-glibc" => System::OldestGlibc,
        _ => usage(),
    };
    // The guest's clock counts instructions, so that perftap's timeouts do not depend on this machine's load.
    match guest.icount().run_directory(system, Path::new(directory)) {
        Ok(0) => return ExitCode::SUCCESS,
        Ok(status) => eprintln!("the guest's program has ended with status {status}"),
        Err(error) => eprintln!("{error}"),
    }
    ExitCode::FAILURE
}
