//! Runs perf with the options under which it does best.

use std::fs::File;
use std::io::{Read, Write};

use perftap_tests::*;

/// The command that samples. Without these options perf spends up to a second on build ids and on waiting for its BPF thread.
pub const RECORD: &str =
    "perf record --quiet -o perf.data --no-buildid --no-buildid-cache --no-bpf-event -e cpu-clock -F 999";

pub const REPORT: &str = "perf report -i perf.data --stdio --no-inline > /dev/null 2>&1";

/// Returns the command that copies `size` bytes of stack with each sample. perf's default is 8 KiB, and perftap's 32.
pub fn whole_stacks(lab: &Lab, size: u32) -> String {
    format!("{RECORD} --call-graph dwarf,{size} {}", if lab.uid == 0 { "" } else { "--user-callchains" })
}

/// A perf that has opened its events on a process, and waits to be told to enable them.
pub struct Controlled {
    _perf: Job,
    commands: File,
    answers: File,
}

impl Controlled {
    pub fn attach(lab: &Lab, perf: &str, pid: u32) -> Self {
        lab.sh("rm -f commands answers; mkfifo commands answers");
        let open = |name| File::options().read(true).write(true).open(lab.path(name)).unwrap();
        let (commands, answers) = (open("commands"), open("answers"));
        let perf = lab
            .spawn(&format!("exec {perf} -p {pid} -D -1 --control fifo:commands,answers > /dev/null 2>&1"));
        let mut controlled = Self { _perf: perf, commands, answers };
        controlled.tell("ping");
        controlled
    }

    /// Sends a command, and returns once perf has acknowledged it.
    pub fn tell(&mut self, command: &str) {
        self.commands.write_all(format!("{command}\n").as_bytes()).unwrap();
        self.answers.read_exact(&mut [0; b"ack\n\0".len()]).unwrap();
    }
}
