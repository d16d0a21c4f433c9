//! What Slurm says of a job, and how a command gets onto its nodes.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

use super::hosts;
use crate::support::failure::Failure;

pub fn parse_id(text: &str) -> Result<String, String> {
    let is_number =
        |part: &str| part.parse::<u32>().is_ok() && part.bytes().all(|byte| byte.is_ascii_digit());
    match text.trim() {
        id if id.splitn(2, ['_', '+']).all(is_number) => Ok(id.into()),
        _ => Err("it is not a Slurm job's id; give one as `squeue` shows it, such as 42 or 42_7".into()),
    }
}

pub struct Job {
    /// Its own number, which a task of an array also has.
    pub id: String,
    pub nodes: Vec<String>,
}

/// With none of the settings of a job or step that we may be running in.
fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    let is_kept =
        |name: &str| ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"].contains(&name);
    let is_slurms = |name: &str| ["SLURM", "SRUN_", "SQUEUE_"].iter().any(|prefix| name.starts_with(prefix));
    for (name, _) in std::env::vars_os()
        .filter(|(name, _)| name.to_str().is_some_and(|name| is_slurms(name) && !is_kept(name)))
    {
        command.env_remove(name);
    }
    command
}

impl Job {
    /// Fails unless it is running.
    pub fn find(id: &str) -> Result<Self> {
        let mut squeue = command("squeue");
        let asked = squeue
            .args(["--noheader", "--states=all", "--format=%A|%T|%N", "--jobs", id])
            .stdin(Stdio::null())
            .output();
        let asked = asked
            .context("cannot run squeue; --job needs Slurm's commands on PATH, and --hosts does without")?;
        let (listing, said) =
            (String::from_utf8_lossy(&asked.stdout), String::from_utf8_lossy(&asked.stderr));
        if !asked.status.success() && !said.contains("Invalid job id") {
            bail!("squeue failed: {}", said.trim());
        }
        let report = "`perftap report DIR` shows its windows";
        let jobs: Vec<Vec<&str>> = listing.lines().map(|line| line.trim().split('|').collect()).collect();
        let absence = match jobs.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
            [[own, "RUNNING", nodes]] => {
                let nodes = hosts::parse(nodes)
                    .map_err(|why| anyhow::anyhow!("squeue's list of nodes cannot be read: {why}"))?;
                return Ok(Self { id: (*own).into(), nodes: nodes.0 });
            }
            [] => {
                format!("Slurm knows no job {id}; `squeue --me` lists yours, and if it has ended, {report}")
            }
            [[_, state @ ("PENDING" | "CONFIGURING" | "SUSPENDED"), _]] => {
                format!("job {id} is {state}; try again once it runs")
            }
            [[_, state, _]] => format!("job {id} has ended ({state}); {report}"),
            _ => {
                return Err(Failure::Usage(format!(
                    "{id} is several jobs; name one, as in {id}_0 or {id}+0"
                ))
                .into());
            }
        };
        Err(Failure::NoSession(absence).into())
    }

    /// One task on each of `nodes`, beside the job's own. Without `--overlap` it would wait for them to end.
    pub fn srun(&self, nodes: &[String]) -> Command {
        let mut srun = command("srun");
        srun.args([
            "--overlap",
            "--quiet",
            "--no-kill",
            "--wait=0",
            "--kill-on-bad-exit=0",
            "--input=all",
            "--job-name=perftap",
        ]);
        srun.args([
            "--mpi=none",
            "--cpu-bind=none",
            "--cpus-per-task=1",
            "--mem=0",
            "--chdir=/",
            "--ntasks-per-node=1",
        ]);
        srun.args(["--jobid", &self.id, "--nodelist", &nodes.join(",")]);
        srun.args(["--nodes", &nodes.len().to_string(), "--ntasks", &nodes.len().to_string()]);
        srun
    }
}
