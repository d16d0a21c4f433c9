//! `attach`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use nix::unistd::geteuid;
use perftap_agent::probe;
use perftap_common::control::Session;
use perftap_common::name::SessionName;
use perftap_common::process::{self, Pid, Stat};

use crate::cli::arguments::Attach;
use crate::launch::job::Plan;
use crate::session::status::View;
use crate::support::console;
use crate::support::failure::{Failure, Outcome};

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
