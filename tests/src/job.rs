//! A process that a test started, and talks to by lines.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::{COMMAND_TIMEOUT, Ran, within};

pub struct Job {
    /// The process, until it has been waited for.
    child: Option<Child>,
    /// Its standard output, except while a read has it on another thread.
    out: Option<BufReader<ChildStdout>>,
    pub pid: u32,
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.cast_signed()), signal).unwrap();
}

pub fn state(pid: u32) -> Option<char> {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

pub fn is_running(pid: u32) -> bool {
    state(pid).is_some_and(|state| state != 'Z')
}

/// Returns once every thread of the process has stopped.
fn suspend(pid: u32) {
    signal(pid, Signal::SIGSTOP);
    crate::wait_until("the process has stopped", || {
        crate::footprint::threads(pid).into_iter().all(|tid| state(tid) == Some('T'))
    });
}

pub fn while_suspended(pid: u32, work: impl FnOnce()) {
    suspend(pid);
    work();
    signal(pid, Signal::SIGCONT);
}

impl Job {
    /// Starts `command` in a process group of its own, so that dropping the job ends its children too.
    pub fn spawn(mut command: Command) -> Self {
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self { out: child.stdout.take().map(BufReader::new), pid: child.id(), child: Some(child) }
    }

    #[track_caller]
    fn read(
        &mut self,
        what: &str,
        read: fn(&mut BufReader<ChildStdout>, &mut String) -> io::Result<usize>,
    ) -> String {
        let mut out = self.out.take().unwrap();
        let outcome = within(COMMAND_TIMEOUT, move || {
            let mut text = String::new();
            read(&mut out, &mut text).unwrap();
            (out, text)
        });
        let Some((out, text)) = outcome else {
            panic!("gave up waiting for {what} from process {}", self.pid);
        };
        self.out = Some(out);
        text
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        let line = self.read("a line", BufRead::read_line);
        if line.is_empty() {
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

    /// Gives the host a command, and waits until it has carried it out.
    #[track_caller]
    pub fn have_done(&mut self, line: &str) {
        assert_eq!(self.ask(line), "done");
    }

    #[track_caller]
    pub fn have_all_done(&mut self, lines: &[&str]) {
        for line in lines {
            self.have_done(line);
        }
    }

    pub fn suspend(&self) {
        suspend(self.pid);
    }

    pub fn while_suspended(&self, work: impl FnOnce()) {
        while_suspended(self.pid, work);
    }

    pub fn threads(&self) -> Vec<u32> {
        crate::footprint::threads(self.pid)
    }

    /// The agent process that `attach` or `run --outside` has started for the job.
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

    /// Closes the job's input, and waits for the end of its output and for its exit.
    #[track_caller]
    pub fn finish(&mut self) -> Ran {
        drop(self.child.as_mut().unwrap().stdin.take());
        let out = self.read("the end of the output", Read::read_to_string);
        Ran { out, ..Ran::wait_for(self.child.take().unwrap(), COMMAND_TIMEOUT) }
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
