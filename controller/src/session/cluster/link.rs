//! One `srun` or `ssh`, with a helper at its far end on each of some nodes.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, kill};
use perftap_common::clock;
use perftap_common::settings::{self, Variables};

use super::message::{Answer, Question};
use crate::support::shared_library;

/// This very program where the nodes share it, or else the one on their `PATH`.
const HELPER: &str = r#"test -x "$0" && exec "$0" node; exec perftap node"#;

/// For a helper to undo what it has prepared, and end.
const FAREWELL: Duration = Duration::from_secs(1);

pub enum Event {
    /// With when it came.
    Answer(Box<Answer>, u64),
    /// A line that is no answer: an error of the transport's, or a login's greeting.
    Remark(String),
    Closed,
}

/// With the number of its link.
pub type Numbered = (usize, Event);

pub struct Link {
    pub nodes: Vec<String>,
    pub program: String,
    child: Child,
    lines: Option<Sender<String>>,
}

fn helper() -> [OsString; 4] {
    ["sh".into(), "-c".into(), HELPER.into(), std::env::current_exe().unwrap_or_default().into()]
}

pub fn with_helper(mut srun: Command) -> Command {
    srun.args(helper());
    srun
}

/// ssh hands its command to a shell. That has only our own path in it, quoted.
pub fn ssh(host: &str, timeout: Duration) -> Result<Command> {
    let words = std::env::var(settings::SSH).ok().and_then(|line| shlex::split(&line)).unwrap_or_default();
    let mut ssh = Command::new(words.first().map_or("ssh", String::as_str));
    ssh.args(words.iter().skip(1)).args([
        "-T",
        "-o",
        "BatchMode=yes",
        "-o",
        &format!("ConnectTimeout={}", timeout.as_secs().clamp(1, 3600)),
    ]);
    ssh.args(["--", host])
        .arg(OsString::from_vec(shlex::bytes::try_join(helper().iter().map(|word| word.as_bytes()))?));
    Ok(ssh)
}

impl Link {
    /// Its events go to `events` under its `number`.
    pub fn open(
        mut command: Command,
        nodes: Vec<String>,
        number: usize,
        events: Sender<Numbered>,
    ) -> Result<Self> {
        // Called from inside a job, the helpers would become ranks of it.
        for (name, value) in std::env::vars_os() {
            if Variables::includes(&name) && name != settings::DEBUG_DIRS
                || name == "LD_PRELOAD" && shared_library::is_ours(value.as_ref())
            {
                command.env_remove(name);
            }
        }
        command.env(settings::HELPER, "1");
        let program = command.get_program().to_string_lossy().into_owned();
        let (output, far_end) = std::io::pipe()?;
        // In a group of its own, so that Ctrl-C leaves us the way to close the window.
        command.stdin(Stdio::piped()).stdout(far_end.try_clone()?).stderr(far_end).process_group(0);
        let mut child = command
            .spawn()
            .with_context(|| format!("cannot run {program}; install it, or put it on PATH"))?;
        drop(command);
        let (mut input, (lines, unsent)) =
            (child.stdin.take().context("it has no input")?, mpsc::channel::<String>());
        // A node that is lost must not hold up a write to the others.
        std::thread::Builder::new().spawn(move || {
            // Nor may it end us. The signal stays pending on this thread, and goes with it.
            SigSet::from(Signal::SIGPIPE).thread_block()?;
            unsent.iter().try_for_each(|line| input.write_all(line.as_bytes()))
        })?;
        std::thread::Builder::new().spawn(move || {
            let event = |line: Vec<u8>| {
                let arrived_ns = clock::unix_ns();
                serde_json::from_slice(&line).map_or_else(
                    |_| Event::Remark(String::from_utf8_lossy(&line).trim().into()),
                    |answer| Event::Answer(answer, arrived_ns),
                )
            };
            let all =
                BufReader::new(output).split(b'\n').map_while(Result::ok).map(event).chain([Event::Closed]);
            all.map(|event| (number, event)).try_for_each(|event| events.send(event))
        })?;
        Ok(Self { nodes, program, child, lines: Some(lines) })
    }

    pub fn send(&self, question: &Question) {
        // A link that has closed says so by itself.
        self.lines
            .iter()
            .for_each(|lines| drop(serde_json::to_string(question).map(|line| lines.send(line + "\n"))));
    }

    /// Lets the helpers end by themselves, all at once, and then ends what is left.
    pub fn close_all(links: &mut [Self]) {
        links.iter_mut().for_each(|link| link.lines = None);
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let began = Instant::now();
            while began.elapsed() < FAREWELL && links.iter_mut().any(Self::is_running) {
                std::thread::sleep(Duration::from_millis(2));
            }
            for link in links.iter_mut() {
                if link.is_running() {
                    let _ = kill(nix::unistd::Pid::from_raw(link.child.id().cast_signed()), signal);
                }
            }
        }
    }

    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }
}
