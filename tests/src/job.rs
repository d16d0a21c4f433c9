//! A process that a test started, and talks to by lines.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::Ran;

pub struct Job {
    /// `None` once it has been waited for.
    child: Option<Child>,
    out: BufReader<ChildStdout>,
    pub pid: u32,
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.cast_signed()), signal).unwrap();
}

fn state(pid: u32) -> Option<char> {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

pub fn is_running(pid: u32) -> bool {
    state(pid).is_some_and(|state| state != 'Z')
}

impl Job {
    /// In a process group of its own, so that dropping it ends its children too.
    pub fn spawn(mut command: Command) -> Self {
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self { out: BufReader::new(child.stdout.take().unwrap()), pid: child.id(), child: Some(child) }
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        if self.out.read_line(&mut line).unwrap() == 0 {
            panic!("the job ended early: {:?}", self.finish());
        }
        line.trim_end().into()
    }

    #[track_caller]
    pub fn expect(&mut self, line: &str) {
        assert_eq!(self.line(), line);
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.child.as_mut().unwrap().stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        self.tell(line);
        self.line()
    }

    /// Has the host do something, and waits until it has.
    #[track_caller]
    pub fn have_done(&mut self, line: &str) {
        assert_eq!(self.ask(line), "done");
    }

    #[track_caller]
    pub fn have_all_done(&mut self, lines: &[&str]) {
        lines.iter().for_each(|line| self.have_done(line));
    }

    /// Returns once every thread has stopped.
    pub fn suspend(&self) {
        signal(self.pid, Signal::SIGSTOP);
        crate::wait_until("the job has stopped", || {
            self.threads().into_iter().all(|tid| state(tid) == Some('T'))
        });
    }

    pub fn while_suspended(&self, work: impl FnOnce()) {
        self.suspend();
        work();
        signal(self.pid, Signal::SIGCONT);
    }

    pub fn threads(&self) -> Vec<u32> {
        crate::footprint::threads(self.pid)
    }

    /// The process that `attach` or `run --outside` started for it.
    pub fn outside_agent(&self) -> Option<u32> {
        let wanted = format!("perftap\0agent\0{}\0", self.pid);
        let mut pids = std::fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.find(|pid| {
            std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line == wanted.as_bytes())
        })
    }

    /// Closes its input, and waits for its end and for the end of its output.
    pub fn finish(&mut self) -> Ran {
        let mut child = self.child.take().unwrap();
        drop(child.stdin.take());
        let mut out = String::new();
        self.out.read_to_string(&mut out).unwrap();
        Ran { out, ..child.wait_with_output().unwrap().into() }
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = killpg(Pid::from_raw(self.pid.cast_signed()), Signal::SIGKILL);
            child.wait().unwrap();
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.kill();
    }
}
