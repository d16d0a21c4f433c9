//! The hidden `agent` verb: the process that an outside agent lives in.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::SigSet;
use nix::unistd::{ForkResult, fork, setsid};
use perftap_agent::outside::{Outside, raise_limits};
use perftap_common::process::{Pid, Stat};
use perftap_common::settings::{Settings, Variables};

use crate::launch::job::READY;
use crate::support::console;
use crate::support::failure::Outcome;

/// It answers on standard output, and takes its settings from its environment.
pub fn serve(target: Option<Pid>) -> Outcome {
    // A child of the job would turn up in its `wait`.
    // SAFETY: this process has one thread.
    if let ForkResult::Parent { .. } = unsafe { fork() }? {
        return Ok(0);
    }
    let cancelled = Arc::new(AtomicBool::new(false));
    let agent = detach(&cancelled).and_then(|()| start(target.unwrap_or_else(Pid::current)));
    let answer = agent.as_ref().map_or_else(|error| format!("{error:#}"), |_| READY.into());
    console::emit(|out| out.write_all(answer.as_bytes()))?;
    nix::unistd::dup2_stdout(File::open("/dev/null")?)?;
    if let Ok(Some(agent)) = agent {
        agent.wait(|| cancelled.load(Ordering::Relaxed));
    }
    Ok(0)
}

/// Lets go of all that we have inherited from the job.
fn detach(cancelled: &Arc<AtomicBool>) -> Result<()> {
    setsid()?;
    // It was started as /proc/self/exe, so `top` and `pgrep` would know it as "exe". It works under any name.
    let _ = nix::sys::prctl::set_name(c"perftap");
    // A pipe of the job's that stayed open here would keep its reader waiting.
    let inherited: Vec<i32> = std::fs::read_dir("/proc/self/fd")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    for fd in inherited.into_iter().filter(|fd| *fd > 2) {
        // SAFETY: nothing in this process owns a descriptor above 2 at this point.
        unsafe { libc::close(fd) };
    }
    SigSet::empty().thread_set_mask()?;
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(cancelled))?;
    }
    raise_limits();
    Ok(())
}

fn start(target: Pid) -> Result<Option<Outside>> {
    let variables = Variables::of_this_process();
    let settings = Settings::new(variables.session()?.context("no session is named")?, &variables)?;
    let target = Stat::read(target).with_context(|| format!("process {target} has ended"))?;
    Outside::start(settings, target.id).map_err(|failure| anyhow!(failure))
}
