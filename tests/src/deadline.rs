//! Waiting with a deadline, so that a hang fails its test with a message and holds up no other.

use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// How long a condition may take to hold. Only a test that is about to fail waits that long.
pub const CONDITION_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a command may run, or a job may take to answer.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a build may take, including its wait for another build that holds Cargo's lock.
pub const BUILD_TIMEOUT: Duration = Duration::from_secs(3600);

/// Lengthens a timeout in a guest, where everything is slower.
fn scaled(timeout: Duration) -> Duration {
    if crate::is_in_guest() { timeout * 5 } else { timeout }
}

/// What a finished command left.
#[derive(Debug, PartialEq)]
pub struct Ran {
    /// The exit status, or minus the number of the signal that ended it.
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    /// Runs `command` to its end, and captures its output.
    #[track_caller]
    pub fn of(command: &mut Command, timeout: Duration) -> Self {
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self::wait_for(child, timeout)
    }

    /// Waits for `child` to end and to close its output. A child that takes too long is killed.
    #[track_caller]
    pub fn wait_for(child: Child, timeout: Duration) -> Self {
        use std::os::unix::process::ExitStatusExt;

        let pid = child.id();
        let Some(output) = within(timeout, move || child.wait_with_output().unwrap()) else {
            let line = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL);
            panic!("gave up waiting for process {pid} and its output: {}", line.replace('\0', " "));
        };
        Self {
            status: output.status.code().unwrap_or_else(|| -output.status.signal().unwrap()),
            out: String::from_utf8_lossy(&output.stdout).into(),
            err: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

/// Makes a blocking call on a thread of its own. Returns `None`, and abandons the thread, after `timeout`.
pub fn within<T: Send + 'static>(timeout: Duration, call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(call()).is_ok());
    match receiver.recv_timeout(scaled(timeout)) {
        Ok(result) => Some(result),
        Err(RecvTimeoutError::Timeout) => None,
        Err(RecvTimeoutError::Disconnected) => panic!("the call that was waited for has panicked"),
    }
}

/// Repeats `attempt` until it finds something. Tests wait for a condition, never for a guessed time.
#[track_caller]
pub fn until<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    until_within(CONDITION_TIMEOUT, what, attempt)
}

#[track_caller]
pub fn until_within<T>(timeout: Duration, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(began.elapsed() < scaled(timeout), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    until(what, || holds().then_some(()));
}
