//! The fixture of one test: its own directory, user and session name, and commands that run with them.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;
use tempfile::TempDir;

use crate::{COMMAND_TIMEOUT, Job, Ran, Window, have_root, stage, until};

const NOBODY: u32 = 65534;

pub struct Lab {
    directory: TempDir,
    pub uid: u32,
    pub session: String,
    /// A prefix for every shell, which enters another node or namespace and switches to the user there.
    pub entry: Vec<String>,
}

/// Runs `test` as an unprivileged user, and as root.
pub fn each_user(test: impl Fn(&Lab)) {
    test(&Lab::new());
    if have_root() {
        test(&Lab::of(0));
    }
}

impl Default for Lab {
    fn default() -> Self {
        Self::new()
    }
}

impl Lab {
    /// Makes a lab for an unprivileged user: the caller, or `nobody` if the caller is root.
    pub fn new() -> Self {
        let uid = nix::unistd::geteuid();
        Self::of(if uid.is_root() { NOBODY } else { uid.as_raw() })
    }

    /// Makes a lab for the caller, who can therefore open its sessions and recordings through the library.
    pub fn own() -> Self {
        Self::of(nix::unistd::geteuid().as_raw())
    }

    pub fn of(uid: u32) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let directory = tempfile::Builder::new().prefix("perftap-test-").tempdir().unwrap();
        std::os::unix::fs::chown(directory.path(), Some(uid), None).unwrap();
        Self {
            directory,
            uid,
            entry: Vec::new(),
            session: format!("test-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed)),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Where the session records by default.
    pub fn output(&self) -> PathBuf {
        self.path(&format!("perftap-{}", self.session))
    }

    /// The file of the session's command word.
    pub fn word(&self) -> PathBuf {
        format!("/dev/shm/perftap.{}.{}", self.uid, self.session).into()
    }

    pub fn board(&self) -> PathBuf {
        format!("/dev/shm/perftap-board.perftap.{}.{}", self.uid, self.session).into()
    }

    /// A shell command line, run as the lab's user with `perftap` on its path and the session chosen.
    /// A line that begins with `exec` keeps its pid.
    pub fn shell(&self, line: &str) -> Command {
        let words: Vec<&str> = self.entry.iter().map(String::as_str).chain(["/bin/sh", "-c", line]).collect();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(self.directory.path()).stdin(Stdio::null());
        command
            .env_clear()
            .env("PATH", stage::search_path())
            .env("HOME", self.directory.path())
            .env("PERFTAP_SESSION", &self.session);
        command.envs(
            std::env::vars().filter(|(name, _)| name.starts_with("OPENBLAS_") || name == "PERFTAP_RINGS"),
        );
        if self.uid != nix::unistd::geteuid().as_raw() && self.entry.is_empty() {
            command.uid(self.uid).gid(self.uid);
        }
        command
    }

    /// Runs a line that may fail.
    #[track_caller]
    pub fn try_to(&self, line: &str) -> Ran {
        Ran::of(&mut self.shell(line), COMMAND_TIMEOUT)
    }

    /// Runs a line that must succeed.
    #[track_caller]
    pub fn sh(&self, line: &str) -> Ran {
        let ran = self.try_to(line);
        assert_eq!(ran.status, 0, "as uid {}, `{line}` failed:\n{}{}", self.uid, ran.out, ran.err);
        ran
    }

    /// Runs a line that must end with `status`, and say each of `phrases` on standard error.
    #[track_caller]
    pub fn fails(&self, line: &str, status: i32, phrases: &[&str]) -> Ran {
        let ran = self.try_to(line);
        assert_eq!(ran.status, status, "`{line}` said:\n{}{}", ran.out, ran.err);
        crate::assert_says(&ran.err, phrases);
        ran
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        let out = self.sh(line).out;
        serde_json::from_str(&out)
            .unwrap_or_else(|error| panic!("`{line}` printed no JSON ({error}):\n{out}"))
    }

    /// The one window that `perftap ARGUMENTS` prints. They must include `--json`.
    #[track_caller]
    pub fn window(&self, arguments: &str) -> Window {
        let mut windows = Window::all(&self.json(&format!("perftap {arguments}")));
        assert_eq!(windows.len(), 1);
        windows.remove(0)
    }

    #[track_caller]
    pub fn start(&self, options: &str) {
        self.sh(&format!("perftap start {options}"));
    }

    #[track_caller]
    pub fn stop(&self) -> Window {
        self.window("stop --json")
    }

    #[track_caller]
    pub fn report(&self) -> Vec<Window> {
        Window::all(&self.json("perftap report --json"))
    }

    /// Takes a window in which `job` carries out `commands`.
    #[track_caller]
    pub fn window_over(&self, job: &mut Job, options: &str, commands: &[&str]) -> Window {
        self.start(options);
        job.have_all_done(commands);
        self.stop()
    }

    /// Takes a window that lasts until it has `samples` samples.
    #[track_caller]
    pub fn sample(&self, options: &str, samples: u64) -> Window {
        let number = self.json(&format!("perftap start --json {options}"))["window"].clone();
        until("the window has enough samples", || {
            std::thread::sleep(std::time::Duration::from_millis(100));
            (self.window(&format!("report --json -w {number}")).samples() >= samples).then_some(())
        });
        self.stop()
    }

    /// The states of the session's agents, with their pids.
    pub fn agents(&self) -> Vec<(u32, String)> {
        let status: Value =
            serde_json::from_str(&self.try_to("perftap status --json").out).unwrap_or_default();
        let agent =
            |agent: &Value| (agent["pid"].as_u64().unwrap() as u32, agent["state"].as_str().unwrap().into());
        status["agents"].as_array().into_iter().flatten().map(agent).collect()
    }

    #[track_caller]
    pub fn wait_for_state(&self, state: &str) {
        crate::wait_until(&format!("the agents are {state}"), || {
            let agents = self.agents();
            !agents.is_empty() && agents.iter().all(|agent| agent.1 == state)
        });
    }

    pub fn spawn(&self, line: &str) -> Job {
        Job::spawn(self.shell(line))
    }

    /// Starts a line, and waits until it says that it is ready.
    #[track_caller]
    pub fn launch(&self, line: &str) -> Job {
        let mut job = self.spawn(line);
        job.expect("ready");
        job
    }

    /// Launches a host with `perftap run ARGUMENTS`.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> Job {
        self.run_with("", arguments)
    }

    /// Does what [`Self::run`] does, with environment variables such as `A=1 B=2`.
    #[track_caller]
    pub fn run_with(&self, variables: &str, arguments: &str) -> Job {
        self.launch(&format!("{variables} exec perftap run {arguments}"))
    }

    /// `tests/hosts/worker.c` under `perftap run OPTIONS`.
    #[track_caller]
    pub fn worker(&self, options: &str) -> Job {
        self.run(&format!("{options} -- {}", stage::host("worker")))
    }

    /// The files of the session's recording whose names end in `extension`.
    pub fn files(&self, extension: &str) -> Vec<PathBuf> {
        let entries = |directory: &Path| {
            fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path())
        };
        let mut files: Vec<PathBuf> = entries(&self.output()).flat_map(|window| entries(&window)).collect();
        files.retain(|file| file.extension().is_some_and(|found| found == extension));
        files.sort();
        files
    }
}

impl Drop for Lab {
    /// Removes the session's segments, which a killed job leaves behind.
    fn drop(&mut self) {
        let _ = fs::remove_file(self.word());
        let _ = fs::remove_file(self.board());
    }
}
