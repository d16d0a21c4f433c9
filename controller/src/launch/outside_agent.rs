//! The process of an outside agent: [`spawn`] starts it, and it runs [`serve`] as the hidden verb `agent`.
//!
//! The agent takes its settings from its environment. It writes either [`READY`] and its pid, or an error message to
//! its standard output, and then closes that.

use std::fs::File;
use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail};
use nix::unistd::{ForkResult, fork};
use perftap_agent::outside::Outside;
use perftap_common::cgroup::Cgroup;
use perftap_common::process::{Pid, Stat};
use perftap_common::settings::{Settings, Variables};

use super::daemon::daemonize;
use super::hidden_verb;
use crate::support::console;

/// What the agent writes once controllers can reach it.
const READY: &str = "ready ";

/// What an outside agent measures.
pub enum Target {
    Process(Pid),
    Cgroup(Cgroup),
    /// The agent is only there to measure whole CPUs.
    Cpus,
}

impl From<Option<Pid>> for Target {
    fn from(pid: Option<Pid>) -> Self {
        pid.map_or(Self::Cpus, Self::Process)
    }
}

/// Starts an agent for `target`, and waits until it is ready. Returns the agent's process.
pub fn spawn(variables: &Variables, target: &Target) -> Result<Pid> {
    let (answer, agent_output) = io::pipe()?;
    let mut command = hidden_verb::command("agent");
    match target {
        Target::Process(pid) => command.arg(pid.to_string()),
        // `Cgroup::of_agent` reads these arguments.
        Target::Cgroup(cgroup) => command.arg("--cgroup").arg(cgroup.directory()),
        Target::Cpus => &mut command,
    };
    command.env_clear().envs(variables.0.iter().cloned()).current_dir("/");
    command.stdin(Stdio::null()).stdout(agent_output).stderr(Stdio::null());
    let mut child = command.spawn().context("cannot start the agent's process")?;
    // The command holds the pipe's write end, which would keep the read below from ending.
    drop(command);
    // The child forks and exits at once. The wait fails if SIGCHLD is ignored, which does no harm.
    let _ = child.wait();
    let answer = io::read_to_string(answer)?;
    if let Some(Ok(pid)) = answer.strip_prefix(READY).map(str::parse) {
        return Ok(Pid(pid));
    }
    match answer.as_str() {
        "" => bail!("the agent's process ended before it was ready; set PERFTAP_LOG to a file to see why"),
        error => bail!("{error}"),
    }
}

/// Forks. The parent returns at once, and the child is the agent of `target` until its work is done.
///
/// # Safety
///
/// The process must have only one thread, and nothing in it may own a descriptor above 2.
pub unsafe fn serve(target: Target) -> Result<()> {
    // The agent must be an orphan, since a child of the job would turn up in the job's `wait`.
    // SAFETY: The caller guarantees that the process has only one thread.
    if let ForkResult::Parent { .. } = unsafe { fork() }? {
        return Ok(());
    }
    let is_terminated = Arc::new(AtomicBool::new(false));
    // SAFETY: The caller guarantees that nothing owns a descriptor above 2.
    let agent = unsafe { daemonize(&is_terminated) }.and_then(|()| start(target));
    match &agent {
        Ok(_) => console::emit_text(&format!("{READY}{}", Pid::current()))?,
        Err(error) => console::emit_text(&format!("{error:#}"))?,
    }
    nix::unistd::dup2_stdout(File::open("/dev/null")?)?;
    if let Ok(Some(agent)) = agent {
        agent.wait(|| is_terminated.load(Ordering::Relaxed));
    }
    Ok(())
}

/// Returns `None` if `target` has an agent in the session already.
fn start(target: Target) -> Result<Option<Outside>> {
    let variables = Variables::of_this_process();
    let settings = Settings::new(variables.session()?.context("no session is named")?, &variables)?;
    let pid = match target {
        Target::Cgroup(cgroup) => return Ok(Outside::start_for_cgroup(settings, cgroup)?),
        Target::Process(pid) => pid,
        Target::Cpus => Pid::current(),
    };
    let process = Stat::read(pid).with_context(|| format!("process {pid} has ended"))?;
    Ok(Outside::start(settings, process.id)?)
}
