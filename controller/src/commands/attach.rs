//! `attach`, and the process that an outside agent lives in.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::SigSet;
use nix::unistd::{ForkResult, fork, geteuid, setsid};
use perftap_agent::outside::Outside;
use perftap_agent::probe;
use perftap_common::name::SessionName;
use perftap_common::process::{self, Pid, Stat};
use perftap_common::settings::{Settings, Variables};

use crate::cli::Attach;
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::launch::{Plan, READY, raise_limits};
use crate::render::status::View;
use perftap_common::control::Session;

pub fn attach(attach: &Attach) -> Outcome {
    let target = attach.pid.map(|pid| find_target(Pid(pid))).transpose()?;
    if target.is_none() && attach.what.cpus().is_none() {
        return Err(Failure::Usage("say what to attach to: a PID, or whole CPUs with -a or -C".into()).into());
    }
    let name = SessionName::after_program(Path::new(target.as_ref().map_or("cpus", |target| &target.name)));
    let mut plan =
        Plan::new(&attach.which, &attach.setup, attach.forward.forward_shm.as_ref(), &attach.what, name)?;
    plan.settings.defaults.cpus.iter().try_for_each(probe::check_cpus).map_err(|why| anyhow!(why))?;
    plan.check_output()?;
    // A second agent with no job would have nothing to do.
    if target.is_some() || !Session::read(&plan.settings.segment).is_ok_and(|session| session.is_live()) {
        plan.start_outside_agent(target.map(|target| target.id.pid))?;
    }
    let session = Session::read(&plan.settings.segment)?;
    if attach.format.json {
        console::emit_json(&serde_json::json!(View::of(&session)))?;
    } else {
        let (name, output) = (session.name(), session.output().display());
        console::tell(&format!(
            "session {name} is ready, and records in {output}; try `perftap record -s {name} --for 5s`"
        ));
    }
    Ok(0)
}

fn find_target(pid: Pid) -> Result<Stat> {
    let Some(stat) = Stat::read(pid).filter(|stat| !stat.has_ended()) else {
        return Err(Failure::NoSession(format!(
            "there is no process {pid}, or it has ended; `ps` lists the running ones"
        ))
        .into());
    };
    let status = String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/status"))?).into_owned();
    if let Some(leader) = process::field(&status, "Tgid").filter(|leader| *leader != pid.to_string()) {
        return Err(Failure::Usage(format!("{pid} is a thread; attach to its process, {leader}")).into());
    }
    let owner = std::fs::metadata(format!("/proc/{pid}"))?.uid();
    if owner != geteuid().as_raw() && !geteuid().is_root() {
        bail!("process {pid} belongs to another user (uid {owner}); attach as that user or as root");
    }
    Ok(stat)
}

/// The hidden `agent` verb. It answers on standard output, and takes its settings from its environment.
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
