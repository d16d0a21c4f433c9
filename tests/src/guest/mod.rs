//! Running tests in a guest: an emulated machine with a real kernel, which has what this machine may lack.
//!
//! The suite's own binary runs in the guest, as root, on a stage that was built before the boot.

mod disk;
mod machine;
mod sysctl;
mod tsc;
mod verdict;

use std::path::Path;

use crate::stage::{LIBRARY_DIRECTORY, strict_options};
use crate::{have, is_in_guest};
use disk::Host;
pub use machine::System;
use machine::{Architecture, Machine};
pub use sysctl::set_sysctl;
pub use verdict::GuestError;

/// A machine to run tests in, and the programs that they need there.
#[derive(Clone)]
#[must_use]
pub struct Guest {
    machine: Machine,
    hosts: Vec<Host>,
    sysctls: Vec<sysctl::Setting>,
    left_out: Vec<String>,
}

impl Guest {
    fn new(architecture: Architecture) -> Self {
        Self { machine: Machine::new(architecture), hosts: vec![], sysctls: vec![], left_out: vec![] }
    }

    /// An x86-64 machine with one CPU and no PMU.
    pub fn x86_64() -> Self {
        Self::new(Architecture::X86_64)
    }

    /// A Neoverse N1 with one CPU, whose PMU counts only cycles.
    pub fn aarch64() -> Self {
        Self::new(Architecture::Aarch64)
    }

    /// An aarch64 machine whose PMU counts instructions exactly, on six counters beside the cycle counter.
    pub fn pmu() -> Self {
        Self::aarch64().icount()
    }

    pub fn cpus(mut self, count: usize) -> Self {
        self.machine.cpus = count;
        self
    }

    pub fn memory_mib(mut self, size: u32) -> Self {
        self.machine.memory_mib = size;
        self
    }

    /// Advances the clock by 1 ns for each instruction. Only an idle guest follows this machine's clock.
    pub fn icount(mut self) -> Self {
        self.machine.has_icount = true;
        self
    }

    /// Gives an aarch64 guest a CPU that signs return addresses.
    pub fn pointer_authentication(mut self) -> Self {
        self.require(Architecture::Aarch64, "pointer authentication");
        self.machine.has_pointer_authentication = true;
        self
    }

    /// Boots an x86-64 guest with Linux 5.10.
    pub fn oldest_kernel(mut self) -> Self {
        self.require(Architecture::X86_64, "the oldest kernel");
        self.machine.has_oldest_kernel = true;
        self
    }

    /// Sets a sysctl such as `kernel.perf_user_access` for the test that calls [`Self::enter`].
    /// `kernel.perf_event_paranoid` is 2 unless a test sets it.
    pub fn sysctl(mut self, name: &str, value: &str) -> Self {
        self.sysctls.push(sysctl::Setting { name: name.into(), value: value.into() });
        self
    }

    /// Compiles files of `tests/hosts` for the guest, where [`crate::host`] finds them.
    pub fn hosts(mut self, files: &[&str]) -> Self {
        for file in files {
            self = self.compile(program_name(file), file, "-ldl");
        }
        self
    }

    /// Compiles files of `tests/hosts` that use `perftap.h`, for [`crate::linked_host`].
    pub fn linked_hosts(mut self, files: &[&str]) -> Self {
        let at = LIBRARY_DIRECTORY;
        for file in files {
            let flags = format!("{} -I{at} -L{at} -Wl,-rpath,'$ORIGIN/{at}' -lperftap", strict_options(file));
            self = self.compile(program_name(file), file, &flags);
        }
        self
    }

    /// Compiles a file of `tests/hosts` with more flags. In the guest, the program is `staged(name)`.
    pub fn compile(mut self, name: &str, file: &str, flags: &str) -> Self {
        self.hosts.push(Host { name: name.into(), file: file.into(), flags: flags.into() });
        self
    }

    /// Makes [`Self::run`] leave out the tests whose names contain one of `filters`.
    pub fn skip(mut self, filters: &[&str]) -> Self {
        self.left_out.extend(filters.iter().map(|filter| filter.to_string()));
        self
    }

    /// Moves the calling test into the guest.
    ///
    /// Outside, this boots the guest, runs the test there, and returns false once it has passed. Inside, it
    /// returns true, and the test goes on.
    #[must_use]
    #[track_caller]
    pub fn enter(self) -> bool {
        if is_in_guest() {
            self.machine.assert_is_this_one();
            sysctl::replace_all(&self.sysctls);
            return true;
        }
        if self.is_available() {
            let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
            expect_success(self.boot(&["--exact"], &[&test]));
        }
        false
    }

    /// Runs the tests whose names contain one of `filters`, one after another, in one boot.
    /// In a guest it does nothing, so the filters may match the calling test.
    #[track_caller]
    pub fn run(self, filters: &[&str]) {
        if !is_in_guest() && self.is_available() {
            expect_success(self.try_run(filters));
        }
    }

    /// Does what [`Self::run`] does, on a guest that is available, and returns the outcome.
    pub fn try_run(&self, filters: &[&str]) -> Result<(), GuestError> {
        assert!(self.sysctls.is_empty(), "only `enter` sets sysctls, so that each test has its own");
        let options: Vec<&str> = self.left_out.iter().flat_map(|filter| ["--skip", filter]).collect();
        self.boot(&options, filters)
    }

    /// Boots `system` with `directory` as its stage, and returns the exit status of the program `suite` in it.
    /// Nothing is built for such a guest.
    pub fn run_directory(mut self, system: System, directory: &Path) -> Result<i32, GuestError> {
        self.machine.system = system;
        Ok(self.machine.run(&disk::make_of(directory, &[]))?.status)
    }

    /// Whether this machine can run the guest. If not, the test is reported as skipped, or fails in CI.
    pub fn is_available(&self) -> bool {
        match self.machine.what_is_missing() {
            Some(what) => have(false, &what),
            None => true,
        }
    }

    fn require(&self, architecture: Architecture, feature: &str) {
        assert!(
            self.machine.architecture == architecture,
            "only {} guests have {feature}",
            architecture.name()
        );
    }

    fn boot(&self, options: &[&str], filters: &[&str]) -> Result<(), GuestError> {
        let arguments = [&["--test-threads=1", "--nocapture", "--color=never"], options, filters].concat();
        let disk = disk::make(self.machine.architecture, &self.hosts, &arguments);
        verdict::judge(&self.machine.run(&disk)?, filters)
    }
}

fn program_name(file: &str) -> &str {
    file.rsplit_once('.').unwrap_or_else(|| panic!("{file} lacks its extension, such as .c")).0
}

#[track_caller]
fn expect_success(outcome: Result<(), GuestError>) {
    if let Err(error) = outcome {
        panic!("{error}");
    }
}
