//! Gives every rank of a running Slurm job an outside agent, as `perftap attach --job` does.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use perftap_common::control::Session;
use perftap_common::process::Stat;
use perftap_common::settings;

use super::outside_agent::{self, Target};
use super::plan::{LaunchOptions, LaunchPlan};
use crate::session::cluster::message::Attachment;
use crate::session::cluster::{self, Nodes};
use crate::session::find::SessionSelector;
use crate::session::job_processes::JobProcesses;
use crate::session::verbs::Inspected;
use crate::support::failure::Failure;

/// Runs on the controller. It has the nodes attach, and returns the status of the session.
pub fn attach(nodes: &Nodes, timeout: Duration, options: &LaunchOptions) -> Result<Inspected> {
    let measure = options.measure.with_file_contents()?;
    cluster::attach(nodes, timeout, |job_id| {
        let variables = options.selector.variables_in_job(Some(job_id));
        let name = variables.session().map_err(Failure::usage)?.context("no session is named")?;
        let chosen_output = options.output.clone().or(variables.get(settings::OUTPUT).map(PathBuf::from));
        Ok(Attachment {
            job: job_id.into(),
            is_for_ranks: true,
            // A helper's working directory is not the user's.
            output: std::path::absolute(chosen_output.unwrap_or_else(|| name.default_output()))?.into(),
            session: name.to_string(),
            segment: variables.named_segment().map(|segment| segment.to_string_lossy().into()),
            forward_to: options.forward_to.as_ref().map(ToString::to_string),
            poll: options.poll,
            flush: options.flush,
            measure,
        })
    })
}

/// Runs on a node, in its helper. Returns `None` if the node has no process to attach to.
pub fn attach_on_node(attachment: &Attachment) -> Result<Option<Session>> {
    let processes = JobProcesses::find(&attachment.job);
    let targets = if attachment.is_for_ranks { processes.ranks() } else { processes.roots() };
    if targets.is_empty() {
        return Ok(None);
    }
    let options = LaunchOptions {
        selector: SessionSelector::parse(Some(&attachment.session), attachment.segment.as_deref())?,
        output: Some(attachment.output.clone().into()),
        poll: attachment.poll,
        flush: attachment.flush,
        forward_to: attachment.forward_to.as_deref().map(str::parse).transpose()?,
        measure: attachment.measure.clone(),
    };
    let mut plan = LaunchPlan::new(&options, attachment.session.parse()?)?;
    plan.prepare_output()?;
    plan.start_gpu_monitor();
    // An outside agent is an orphan. As their adopter, the helper can wait for all of them.
    nix::sys::prctl::set_child_subreaper(true)?;
    for pid in targets {
        let spawned = outside_agent::spawn(&plan.variables, &Target::Process(pid));
        // A process that has just ended needs no agent.
        if Stat::read(pid).is_some_and(|stat| !stat.has_ended()) {
            spawned.with_context(|| format!("cannot attach to process {pid}"))?;
        }
    }
    Ok(Session::read(&plan.settings.segment).ok())
}
