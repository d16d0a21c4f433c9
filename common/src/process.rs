//! Identifies processes and threads, and parses their files in `/proc`.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::clock;

macro_rules! task_number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

task_number! {
    /// A process id, which the kernel reuses once the process has ended.
    Pid
}
task_number! {
    /// A thread id.
    Tid
}

impl Pid {
    pub fn current() -> Self {
        Self(std::process::id())
    }

    pub fn main_thread(self) -> Tid {
        Tid(self.0)
    }
}

/// A pid with its start time. Unlike a bare pid, it never comes to mean another process. It survives `exec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: Pid,
    /// The start time in clock ticks since boot, in the initial time namespace.
    pub started: u64,
}

impl ProcessId {
    /// Returns `None` when `/proc` is missing, or belongs to another pid namespace.
    pub fn current() -> Option<Self> {
        Stat::of_file(&File::open("/proc/self/stat").ok()?)
            .map(|stat| stat.id)
            .filter(|id| id.pid == Pid::current())
    }

    /// Returns how long ago the process started. The error is up to one clock tick too much.
    pub fn age_ns(self) -> u64 {
        clock::boot_ns().saturating_sub(self.started.saturating_mul(clock::tick_ns()))
    }

    pub fn is_running(self) -> bool {
        Stat::read(self.pid).is_some_and(|stat| stat.id == self && !stat.has_ended())
    }
}

/// Returns the name of this machine.
pub fn host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// Returns the pid of every process in `/proc`.
pub fn all() -> impl Iterator<Item = Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid))
}

/// Reads `/proc/PID/environ`. The result is empty if the file cannot be read.
pub fn environ(pid: Pid) -> Vec<u8> {
    let Ok(file) = File::open(format!("/proc/{pid}/environ")) else { return Vec::new() };
    // Only a single read is atomic. An `exit` or an `exec` between two reads would leave a part of the variables.
    let mut bytes = vec![0; 16 << 10];
    loop {
        let length = file.read_at(&mut bytes, 0).unwrap_or(0);
        if length < bytes.len() {
            bytes.truncate(length);
            return bytes;
        }
        bytes.resize(2 * length, 0);
    }
}

/// Splits the contents of `/proc/PID/environ` into its `NAME=VALUE` entries.
pub fn variables(environ: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    environ.split(|byte| *byte == 0)
}

/// Returns the value of the variable `name` among `NAME=VALUE` entries.
pub fn value_in<'a>(mut variables: impl Iterator<Item = &'a [u8]>, name: &str) -> Option<&'a [u8]> {
    variables.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

/// Returns the process that has a thread with this id. For a process, that is itself.
pub fn thread_group(id: Pid) -> Option<Pid> {
    // The file has the thread's name, which the kernel may have cut in the middle of a character.
    let status = std::fs::read(format!("/proc/{id}/status")).ok()?;
    field(&String::from_utf8_lossy(&status), "Tgid")?.parse().ok().map(Pid)
}

/// Returns the parent of `pid`, then that one's parent, and so on up to init.
pub fn ancestors(pid: Pid) -> impl Iterator<Item = ProcessId> {
    let mut next = Stat::read(pid).map(|stat| stat.parent);
    std::iter::from_fn(move || {
        let stat = Stat::read(next?)?;
        next = Some(stat.parent);
        Some(stat.id)
    })
}

/// The fields of a `stat` file that perftap uses. Times are in clock ticks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    pub id: ProcessId,
    /// The task's `comm`.
    pub name: String,
    /// The letter of its state, such as `R` for running or `Z` for a zombie.
    pub state: char,
    pub parent: Pid,
    /// The kernel's `PF_*` task flags.
    pub flags: u64,
    /// The minor and major page faults together.
    pub faults: u64,
    pub user_ticks: u64,
    pub system_ticks: u64,
    /// This and the next two fields are the totals of the children that the process has waited for.
    pub reaped_faults: u64,
    pub reaped_user_ticks: u64,
    pub reaped_system_ticks: u64,
    /// Whether SIGCHLD is ignored. Children then end without adding to the `reaped_*` totals.
    pub ignores_children: bool,
    pub threads: u64,
    pub resident_pages: u64,
    pub last_cpu: u32,
    /// This is false while the process has no memory, or `exec` has not finished laying it out.
    pub has_environment: bool,
    /// The status of a thread that has ended, in the form that `waitpid` reports.
    pub exit_code: i32,
}

impl Stat {
    pub fn read(pid: Pid) -> Option<Self> {
        Self::of_file(&File::open(format!("/proc/{pid}/stat")).ok()?)
    }

    /// Reads an open `stat` file from its start.
    pub fn of_file(file: &File) -> Option<Self> {
        // One read into a buffer on the stack is quickest, and every command of a preloaded script runs this.
        let mut buffer = [0; 1280];
        let length = file.read_at(&mut buffer, 0).ok()?;
        Self::parse(&buffer[..length])
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(bytes);
        // The name may itself hold spaces and parentheses.
        let (pid, rest) = text.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.split(' ').collect();
        // The fields are numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            id: ProcessId { pid: Pid(pid.parse().ok()?), started: clock::start_ticks(field(22)?) },
            name: name.into(),
            state: fields[0].chars().next()?,
            parent: Pid(field(4)?.try_into().ok()?),
            flags: field(9)?,
            faults: field(10)?.checked_add(field(12)?)?,
            reaped_faults: field(11)?.checked_add(field(13)?)?,
            user_ticks: field(14)?,
            system_ticks: field(15)?,
            reaped_user_ticks: field(16)?,
            reaped_system_ticks: field(17)?,
            ignores_children: field(33)? & (1 << (libc::SIGCHLD - 1)) != 0,
            threads: field(20)?,
            resident_pages: field(24)?,
            last_cpu: field(39)?.try_into().ok()?,
            // Field 51 is the end of the environment. For another user's process the kernel hides it, and
            // shows 1 as the start of the code (26). Then only the size of the memory (23) tells.
            has_environment: field(51)? != 0 || (field(26)? == 1 && field(23)? != 0),
            exit_code: fields.get(52 - 3).and_then(|last| last.trim_end().parse().ok()).unwrap_or(0),
        })
    }

    /// Whether the whole process has ended. One whose main thread alone has ended shows as a zombie too.
    pub fn has_ended(&self) -> bool {
        matches!(self.state, 'Z' | 'X') && self.threads <= 1
    }

    /// Whether the process still runs the program of the one that has forked it.
    pub fn is_fork_without_exec(&self) -> bool {
        // The value is from `linux/sched.h`.
        const PF_FORKNOEXEC: u64 = 0x40;
        self.flags & PF_FORKNOEXEC != 0
    }

    /// Whether the thread has begun to exit, or has exited.
    pub fn is_exiting(&self) -> bool {
        // The value is from `linux/sched.h`.
        const PF_EXITING: u64 = 0x4;
        self.flags & PF_EXITING != 0
    }

    /// Whether a signal or a debugger has stopped the task.
    pub fn is_stopped(&self) -> bool {
        matches!(self.state, 'T' | 't')
    }
}

/// Returns the value of `key` in a `key: value` file, such as `status`, `io` or `sched`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.trim_start().strip_prefix(':')?.trim()))
}

/// Returns the id that a thread has in its own pid namespace, from the contents of its `status` file.
pub fn id_in_own_namespace(status: &str) -> Option<u32> {
    field(status, "NSpid")?.split_whitespace().next_back()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::process::Stdio;

    use super::*;

    #[test]
    fn a_name_cannot_pose_as_other_fields() {
        let numbers: Vec<String> = (4..=52).map(|n| n.to_string()).collect();
        let stat = Stat::parse(format!("7 (a) Z (b) S {}\n", numbers.join(" ")).as_bytes()).unwrap();
        assert_eq!((stat.name.as_str(), stat.state, stat.parent), ("a) Z (b", 'S', Pid(4)));
        assert_eq!((stat.id.started, stat.faults, stat.last_cpu), (22, 10 + 12, 39));
        assert_eq!((stat.flags, stat.exit_code), (9, 52));
    }

    #[test]
    fn a_thread_leads_to_its_process_even_if_its_name_is_not_text() {
        let in_thread = || {
            nix::sys::prctl::set_name(c"cut \xe7\x95").unwrap();
            thread_group(Pid(nix::unistd::gettid().as_raw().cast_unsigned()))
        };
        assert_eq!(std::thread::spawn(in_thread).join().unwrap(), Some(Pid::current()));
    }

    #[test]
    fn a_large_environment_is_read_whole() {
        let value = "x".repeat(100_000);
        let mut command = std::process::Command::new("/bin/cat");
        let mut child = command
            .env_clear()
            .env("LARGE", &value)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        // Once it has echoed a byte, its `exec` is complete.
        child.stdin.as_mut().unwrap().write_all(b"x").unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let read = environ(Pid(child.id()));
        child.wait().unwrap();
        assert!(read == format!("LARGE={value}\0").as_bytes(), "{} bytes were read", read.len());
    }

    #[test]
    fn a_reused_pid_is_another_process() {
        let me = ProcessId::current().unwrap();
        assert!(me.is_running());
        assert!(!ProcessId { started: me.started + 1, ..me }.is_running());
    }
}
