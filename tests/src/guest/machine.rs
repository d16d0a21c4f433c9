//! A guest's hardware and kernel, and the QEMU process that emulates them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use super::disk::path_of;
use super::tsc;
use super::verdict::{GuestError, Transcript};
use crate::{COMMAND_TIMEOUT, Ran, repository, tools, within};

/// How long a guest may run. The deadlines of a test inside it are shorter, and give better messages.
const GUEST_TIMEOUT: Duration = Duration::from_secs(1800);

/// The start of the last line that `tests/guest/init` prints.
const STATUS_PREFIX: &str = "exit status in the guest: ";

/// The kernel skips its self-tests, and does not take a CPU that QEMU has not run for a while as stuck.
const KERNEL_OPTIONS: &str =
    "panic=-1 loglevel=5 cryptomgr.notests nosoftlockup rcupdate.rcu_cpu_stall_suppress=1 no_timer_check";

pub fn script(name: &str) -> PathBuf {
    repository().join("tests/guest").join(name)
}

/// Where `tests/guest/fetch` puts QEMU, with its libraries, modules and firmware.
fn qemu_directory() -> PathBuf {
    tools().join("guests/qemu")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Architecture {
    Aarch64,
    X86_64,
}

impl Architecture {
    pub fn name(self) -> &'static str {
        match self {
            Self::Aarch64 => "aarch64",
            Self::X86_64 => "x86_64",
        }
    }

    fn debian_name(self) -> &'static str {
        match self {
            Self::Aarch64 => "arm64",
            Self::X86_64 => "amd64",
        }
    }
}

/// The programs and libraries of a guest's root file system.
#[derive(Clone, Copy, PartialEq)]
pub enum System {
    /// This machine's release of Debian. Only this one can run the suite.
    Current,
    /// Debian 11, which has glibc 2.31.
    OldDebian,
    /// Debian 11 with glibc 2.28 in place of its own.
    OldestGlibc,
}

#[derive(Clone)]
pub struct Machine {
    pub architecture: Architecture,
    pub system: System,
    pub cpus: usize,
    pub memory_mib: u32,
    pub has_icount: bool,
    pub has_pointer_authentication: bool,
    pub has_oldest_kernel: bool,
}

impl Machine {
    pub fn new(architecture: Architecture) -> Self {
        Self {
            architecture,
            system: System::Current,
            cpus: 1,
            memory_mib: 2048,
            has_icount: false,
            has_pointer_authentication: false,
            has_oldest_kernel: false,
        }
    }

    /// A directory that `tests/guest/fetch` makes.
    fn image(&self, kind: &str) -> PathBuf {
        tools().join(format!("guests/{kind}-{}", self.architecture.debian_name()))
    }

    fn kernel(&self) -> PathBuf {
        self.image(if self.has_oldest_kernel { "oldest-kernel" } else { "kernel" })
    }

    fn root(&self) -> PathBuf {
        self.image(match self.system {
            System::Current => "root",
            System::OldDebian => "old-root",
            System::OldestGlibc => "oldest-glibc-root",
        })
    }

    /// Names the first thing that the guest needs and this machine lacks.
    pub fn what_is_missing(&self) -> Option<String> {
        let system = fs::read_to_string("/etc/os-release").unwrap_or_default();
        if !cfg!(target_arch = "x86_64") || !system.lines().any(|line| line == "ID=debian") {
            return Some("Debian on x86-64, to run a guest".into());
        }
        let compiler = format!("{}-linux-gnu-g++", self.architecture.name());
        if which::which(&compiler).is_err() {
            return Some(compiler);
        }
        for image in [qemu_directory(), self.kernel(), self.root()] {
            if !image.join("version").exists() {
                return Some(format!("{}, which tests/guest/fetch makes", image.display()));
            }
        }
        if self.architecture == Architecture::Aarch64 {
            let asked = Ran::of(Command::new(script("cross-cargo")).arg("--is-installed"), COMMAND_TIMEOUT);
            if asked.status != 0 {
                return Some("Rust's standard library for aarch64".into());
            }
        }
        None
    }

    /// Checks that the guest that this process runs in has what `self` describes.
    #[track_caller]
    pub fn assert_is_this_one(&self) {
        let read = |path| fs::read_to_string(path).unwrap();
        let (cpu_info, kernel) = (read("/proc/cpuinfo"), read("/proc/sys/kernel/osrelease"));
        let cpus = cpu_info.lines().filter(|line| line.starts_with("processor")).count();
        let remedy = "the test was started in a guest of another kind; leave it out with `Guest::skip`";
        assert_eq!((std::env::consts::ARCH, cpus), (self.architecture.name(), self.cpus), "{remedy}");
        assert!(!self.has_oldest_kernel || kernel.starts_with("5.10."), "Linux {kernel}: {remedy}");
        assert!(!self.has_pointer_authentication || cpu_info.contains(" paca "), "{remedy}");
        if self.has_icount && self.architecture == Architecture::Aarch64 {
            let event = "/sys/bus/event_source/devices/armv8_pmuv3/events/inst_retired";
            assert!(Path::new(event).exists(), "{remedy}");
        }
    }

    /// Boots the guest with a stage, and prints the suite's output as it comes.
    pub fn run(&self, stage: &File) -> Result<Transcript, GuestError> {
        let console = tempfile::tempfile().unwrap();
        let mut qemu =
            self.command(stage, &console).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        let output = qemu.stdout.take().unwrap();
        let outcome = within(GUEST_TIMEOUT, move || read_transcript(output));
        qemu.kill().unwrap();
        qemu.wait().unwrap();
        match outcome {
            Some(Some(transcript)) => Ok(transcript),
            Some(None) => Err(GuestError::Crashed { console: last_lines(&console) }),
            None => Err(GuestError::TimedOut { console: last_lines(&console) }),
        }
    }

    fn command(&self, stage: &File, console: &File) -> Command {
        // The kernel ends QEMU if the test is killed.
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL"]);
        let directory = qemu_directory();
        qemu.arg(directory.join("ld-linux-x86-64.so.2")).arg("--library-path").arg(&directory);
        qemu.arg(directory.join(format!("qemu-system-{}", self.architecture.name())));
        qemu.arg("-L").arg(&directory).env("QEMU_MODULE_DIR", &directory);
        qemu.args(["-no-user-config", "-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"]);

        let (board, cpu, terminal) = match self.architecture {
            // QEMU's own signing algorithm is many times faster than the architecture's.
            Architecture::Aarch64 if self.has_pointer_authentication => {
                ("virt,gic-version=3", "max,pauth-impdef=on,sve=off,sme=off", "ttyAMA0")
            }
            Architecture::Aarch64 => ("virt,gic-version=3", "neoverse-n1", "ttyAMA0"),
            Architecture::X86_64 => ("q35", "Nehalem", "ttyS0"),
        };
        qemu.args(["-machine", board, "-cpu", cpu]);
        qemu.args(["-smp", &self.cpus.to_string(), "-m", &self.memory_mib.to_string()]);
        // A large guest runs all its CPUs on one thread, so that it takes no more from other tests than any
        // test does, and so that a CPU which spins does not keep the one that it waits for from running.
        let is_parallel = self.cpus <= 2 && !self.has_icount;
        qemu.args(["-accel", if is_parallel { "tcg,thread=multi" } else { "tcg,thread=single" }]);
        if self.has_icount {
            // Without `sleep`, the clock would leap to the next timeout whenever the guest waits for its disk.
            qemu.args(["-icount", "shift=0,sleep=on"]);
        }

        qemu.arg("-kernel").arg(self.kernel().join("vmlinuz"));
        qemu.arg("-initrd").arg(self.kernel().join("ramdisk"));
        qemu.args(["-append", &format!("console={terminal} {KERNEL_OPTIONS} {}", self.clock_options())]);
        // A comma is doubled in the value of one of QEMU's options.
        let root = self.root().join("disk").display().to_string().replace(',', ",,");
        qemu.args(["-drive", &format!("file={root},format=raw,if=virtio,snapshot=on")]);
        qemu.args(["-drive", &format!("file={},format=raw,if=virtio,cache=unsafe", path_of(stage))]);

        qemu.args(["-chardev", &format!("file,id=console,path={},append=on", path_of(console))]);
        qemu.args(["-serial", "chardev:console", "-chardev", "file,id=output,path=/dev/stdout"]);
        qemu.args(["-device", "virtio-serial-pci,max_ports=2"]);
        qemu.args(["-device", "virtserialport,chardev=output,nr=1"]);
        qemu
    }

    /// Tells an x86-64 kernel the rate of its TSC. On a busy machine it would measure a wrong one, and
    /// every time in the guest would be wrong by that factor.
    fn clock_options(&self) -> String {
        if self.architecture != Architecture::X86_64 {
            return String::new();
        }
        assert!(
            !self.has_icount || self.cpus == 1,
            "with icount, an x86-64 kernel hangs as it starts its second CPU"
        );
        // QEMU passes this machine's TSC on, except with icount, where it counts nanoseconds.
        format!("tsc=reliable tsc_early_khz={}", if self.has_icount { 1_000_000 } else { tsc::khz() })
    }
}

/// Returns `None` if the output ends before the exit status.
fn read_transcript(output: impl Read) -> Option<Transcript> {
    let mut lines = Vec::new();
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line.unwrap()).into_owned();
        if let Some(status) = line.strip_prefix(STATUS_PREFIX) {
            return Some(Transcript { status: status.parse().unwrap(), lines });
        }
        // The prefix keeps a reader from taking the guest's totals for those of the whole run.
        println!("guest| {line}");
        lines.push(line);
    }
    None
}

fn last_lines(console: &File) -> String {
    let bytes = fs::read(path_of(console)).unwrap();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.lines().collect();
    lines[lines.len().saturating_sub(40)..].join("\n")
}
