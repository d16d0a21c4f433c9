//! A link: one `srun` or `ssh` process, which runs a helper on each of its nodes.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, SendError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, kill};
use perftap_common::clock;
use perftap_common::settings::{self, Variables};

use super::fragments::Joiner;
use super::message::{NodeRequest, NodeResponse};
use crate::support::shared_library;

/// Runs the helper: the program at the path `$0` if the node has that, or else `perftap` on its `PATH`.
const HELPER_SCRIPT: &str = r#"test -x "$0" && exec "$0" node; exec perftap node"#;

/// How long a helper gets to undo what it has prepared and exit, before its link is signalled.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The longest excerpt of a link's own output that an error message quotes.
const MAX_QUOTED_CHARACTERS: usize = 200;

pub struct LinkEvent {
    /// The index of the link.
    pub link: usize,
    pub kind: LinkEventKind,
}

pub enum LinkEventKind {
    Response {
        response: Box<NodeResponse>,
        arrived_unix_ns: u64,
    },
    /// A line that is not a response, such as an error of the transport or a login banner.
    OtherLine(String),
    /// The output of the link has ended.
    Closed,
}

pub struct Link {
    pub nodes: Vec<String>,
    /// Whether the output of the link has ended.
    pub is_closed: bool,
    /// The latest line that was not a response, which often says why the link has failed.
    pub last_other_line: Option<String>,
    /// The name of the transport, such as `srun`.
    transport: String,
    child: Child,
    /// The queue of the thread that writes to the link. Dropping it closes the helpers' input.
    requests: Option<Sender<String>>,
}

fn helper_arguments(program: &Path) -> [OsString; 4] {
    ["sh".into(), "-c".into(), HELPER_SCRIPT.into(), program.into()]
}

/// Completes `srun` so that it runs `program` as the helper.
pub fn srun_command(mut srun: Command, program: &Path) -> Command {
    srun.args(helper_arguments(program));
    srun
}

/// Returns the command that runs `program` as the helper on `host`.
pub fn ssh_command(host: &str, program: &Path, timeout: Duration) -> Result<Command> {
    let words = std::env::var(settings::SSH).ok().and_then(|line| shlex::split(&line)).unwrap_or_default();
    let connect_timeout = format!("ConnectTimeout={}", timeout.as_secs().clamp(1, 3600));
    // ssh passes its command to a remote shell, so the words are quoted. Only the path among them varies.
    let remote = shlex::bytes::try_join(helper_arguments(program).iter().map(|word| word.as_bytes()))?;
    let mut ssh = Command::new(words.first().map_or("ssh", String::as_str));
    ssh.args(words.iter().skip(1));
    ssh.args(["-T", "-o", "BatchMode=yes", "-o", &connect_timeout, "--", host]);
    ssh.arg(OsString::from_vec(remote));
    Ok(ssh)
}

impl Link {
    /// Starts `command`, and sends what it prints to `events` under the link's `index`.
    pub fn open(
        mut command: Command,
        nodes: Vec<String>,
        index: usize,
        events: Sender<LinkEvent>,
    ) -> Result<Self> {
        // If the controller runs inside a job, helpers that inherited its settings would become ranks of it.
        for (name, value) in std::env::vars_os() {
            let is_setting = Variables::includes(&name) && name != settings::DEBUG_DIRS;
            if is_setting || (name == "LD_PRELOAD" && shared_library::is_ours(value.as_ref())) {
                command.env_remove(name);
            }
        }
        command.env(settings::HELPER, "1");
        let transport = command.get_program().to_string_lossy().into_owned();
        let (output, child_output) = io::pipe()?;
        command.stdin(Stdio::piped()).stdout(child_output.try_clone()?).stderr(child_output);
        // In its own process group the link survives Ctrl-C, so the controller can still close the window.
        command.process_group(0);
        let mut child = command
            .spawn()
            .with_context(|| format!("cannot run {transport}; install it, or put it on PATH"))?;
        // The command holds the pipe's write end, which would keep the reader from seeing the end of output.
        drop(command);
        let input = child.stdin.take().context("it has no input")?;
        let (requests, queue) = mpsc::channel();
        // Each link has its own writer, so that a lost node does not delay the requests to the others.
        std::thread::Builder::new().spawn(move || write_requests(&queue, input))?;
        std::thread::Builder::new().spawn(move || read_events(output, index, &events))?;
        Ok(Self {
            nodes,
            is_closed: false,
            last_other_line: None,
            transport,
            child,
            requests: Some(requests),
        })
    }

    /// Queues `request`. A failure is not reported here, since a broken link sends `Closed`.
    pub fn send(&self, request: &NodeRequest) {
        if let Some(requests) = &self.requests
            && let Ok(line) = serde_json::to_string(request)
        {
            let _ = requests.send(line + "\n");
        }
    }

    /// Says why a node of this link has not answered within `timeout`.
    pub fn explain_silence(&self, timeout: Duration) -> String {
        let transport = &self.transport;
        let quote = match &self.last_other_line {
            Some(line) => format!(" ({})", line.chars().take(MAX_QUOTED_CHARACTERS).collect::<String>()),
            None => String::new(),
        };
        if self.is_closed {
            format!("{transport} cannot reach perftap there{quote}")
        } else {
            format!("no answer came through {transport} in {}{quote}", humantime::format_duration(timeout))
        }
    }

    /// Returns whether the link's process still runs, and reaps it if it has ended.
    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }
}

fn write_requests(queue: &Receiver<String>, mut input: ChildStdin) -> io::Result<()> {
    // A broken link must not kill the controller. The signal stays pending on this thread, and ends with it.
    SigSet::from(Signal::SIGPIPE).thread_block()?;
    for line in queue {
        input.write_all(line.as_bytes())?;
    }
    Ok(())
}

fn read_events(
    output: PipeReader,
    link: usize,
    events: &Sender<LinkEvent>,
) -> Result<(), SendError<LinkEvent>> {
    let mut joiner = Joiner::default();
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let Some(line) = joiner.push(line) else { continue };
        let arrived_unix_ns = clock::unix_ns();
        let kind = match serde_json::from_slice(&line) {
            Ok(response) => LinkEventKind::Response { response, arrived_unix_ns },
            Err(_) => LinkEventKind::OtherLine(String::from_utf8_lossy(&line).trim().into()),
        };
        events.send(LinkEvent { link, kind })?;
    }
    events.send(LinkEvent { link, kind: LinkEventKind::Closed })
}

/// Closes the input of all `links` at once so that their helpers exit, and kills the links that remain.
pub fn close_all(links: &mut [Link]) {
    for link in links.iter_mut() {
        link.requests = None;
    }
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        wait_for_exit(links);
        for link in links.iter_mut() {
            if link.is_running() {
                let _ = kill(nix::unistd::Pid::from_raw(link.child.id().cast_signed()), signal);
            }
        }
    }
    // A program that uses the library lives on, and must not be left with zombies.
    wait_for_exit(links);
}

fn wait_for_exit(links: &mut [Link]) {
    let began = Instant::now();
    while began.elapsed() < EXIT_TIMEOUT && links.iter_mut().any(Link::is_running) {
        std::thread::sleep(EXIT_POLL_INTERVAL);
    }
}
