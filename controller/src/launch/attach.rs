//! Gives a running process, or whole CPUs, an outside agent.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use nix::unistd::geteuid;
use perftap_agent::probe;
use perftap_common::control::Session;
use perftap_common::name::SessionName;
use perftap_common::process::{self, Pid, Stat};

use super::outside_agent;
use super::plan::{LaunchOptions, LaunchPlan};
use crate::support::failure::Failure;

/// Starts an agent for the process `pid` and its descendants, and returns its session. Without a `pid`,
/// the options must choose CPUs.
pub fn attach(pid: Option<Pid>, options: &LaunchOptions) -> Result<Session> {
    let target = pid.map(check_target).transpose()?;
    if target.is_none() && options.measure.cpus().is_none() {
        return Err(Failure::usage("say what to attach to: a PID, or whole CPUs with -a or -C").into());
    }
    let program = target.as_ref().map_or("cpus", |target| &target.name);
    let mut plan = LaunchPlan::new(options, SessionName::after_program(Path::new(program)))?;
    if let Some(cpus) = &plan.settings.defaults.cpus {
        probe::check_cpus(cpus).map_err(|error| anyhow!(error))?;
    }
    plan.prepare_output()?;
    plan.start_gpu_monitor();
    // An agent with no target has nothing to add to a session that is live already.
    if target.is_some() || !Session::read(&plan.settings.segment).is_ok_and(|session| session.is_live()) {
        outside_agent::spawn(&plan.variables, &target.map(|target| target.id.pid).into())?;
    }
    Ok(Session::read(&plan.settings.segment)?)
}

/// Checks that `pid` is a running process that this user may measure.
fn check_target(pid: Pid) -> Result<Stat> {
    let Some(stat) = Stat::read(pid).filter(|stat| !stat.has_ended()) else {
        let message = format!("there is no process {pid}, or it has ended; `ps` lists the running ones");
        return Err(Failure::NoSession(message).into());
    };
    if let Some(leader) = process::thread_group(pid)
        && leader != pid
    {
        return Err(Failure::Usage(format!("{pid} is a thread; attach to its process, {leader}")).into());
    }
    let owner = std::fs::metadata(format!("/proc/{pid}"))?.uid();
    if owner != geteuid().as_raw() && !geteuid().is_root() {
        bail!("process {pid} belongs to another user (uid {owner}); attach as that user or as root");
    }
    Ok(stat)
}
