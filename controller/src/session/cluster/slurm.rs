//! Asks Slurm for the nodes of a job, and builds the `srun` command that reaches them.

use std::process::{Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail};

use super::hosts::HostList;
use crate::support::failure::Failure;

/// The variables of Slurm's that say how to reach the cluster, as opposed to describing a job or step.
const CLUSTER_VARIABLES: [&str; 4] = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"];
const VARIABLE_PREFIXES: [&str; 3] = ["SLURM", "SRUN_", "SQUEUE_"];

/// The id of a Slurm job as `squeue` shows it: `42`, `42_7` in an array, or `42+1` in a heterogeneous job.
#[derive(Clone, Debug)]
pub struct JobId(String);

#[derive(Debug, thiserror::Error)]
#[error("it is not a Slurm job's id; give one as `squeue` shows it, such as 42 or 42_7")]
pub struct JobIdError;

impl JobId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for JobId {
    type Err = JobIdError;

    fn from_str(text: &str) -> Result<Self, JobIdError> {
        let is_number = |text: &str| text.parse::<u32>().is_ok() && text.bytes().all(|b| b.is_ascii_digit());
        let id = text.trim();
        if id.splitn(2, ['_', '+']).all(is_number) { Ok(Self(id.into())) } else { Err(JobIdError) }
    }
}

/// A running Slurm job.
#[derive(Clone)]
pub struct SlurmJob {
    /// The plain number of the job, which each task of an array also has.
    pub id: JobId,
    pub nodes: Vec<String>,
    /// The uid of the user who has submitted it.
    pub owner: u32,
}

/// What the helpers of a step are for.
#[derive(Clone, Copy, PartialEq)]
pub enum StepKind {
    /// The helpers only pass commands on.
    Commands,
    /// The helpers start outside agents, which inherit the CPUs of the step.
    HoldsAgents,
}

impl SlurmJob {
    /// Looks the job up, and fails unless it is running.
    pub fn find(id: &JobId) -> Result<Self> {
        Self::from_listing(id.as_str(), &run_squeue(id.as_str())?)
    }

    /// Reads the job `id` from what `squeue` has printed for it.
    pub fn from_listing(id: &str, listing: &str) -> Result<Self> {
        let rows: Vec<Vec<&str>> = listing.lines().map(|line| line.trim().split('|').collect()).collect();
        let report = "`perftap report DIR` shows its windows";
        let failure = match rows.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
            [[number, "RUNNING", nodes, owner]] => {
                let HostList(nodes) = nodes
                    .parse()
                    .map_err(|error| anyhow!("squeue's list of nodes cannot be read: {error}"))?;
                let owner = owner.parse().context("squeue's user id cannot be read")?;
                return Ok(Self { id: JobId((*number).into()), nodes, owner });
            }
            [] => Failure::NoSession(format!(
                "Slurm knows no job {id}; `squeue --me` lists yours, and if it has ended, {report}"
            )),
            [[_, state @ ("PENDING" | "CONFIGURING" | "SUSPENDED"), ..]] => {
                Failure::NoSession(format!("job {id} is {state}; try again once it runs"))
            }
            [[_, state, ..]] => Failure::NoSession(format!("job {id} has ended ({state}); {report}")),
            _ => Failure::Usage(format!("{id} is several jobs; name one, as in {id}_0 or {id}+0")),
        };
        Err(failure.into())
    }

    /// Returns an `srun` that starts one task on each of `nodes`, and lacks only the command to run.
    pub fn srun(&self, nodes: &[String], kind: StepKind) -> Command {
        let count = nodes.len().to_string();
        let mut srun = slurm_command("srun");
        // Without `--overlap`, the step would wait for the job's own tasks to end.
        srun.args(["--overlap", "--quiet", "--no-kill", "--wait=0", "--kill-on-bad-exit=0", "--input=all"]);
        srun.args(["--job-name=perftap", "--mpi=none", "--cpu-bind=none", "--mem=0"]);
        // Before Slurm 22.05, `--overlap` shares only CPUs, and a step asks for all the job's GPUs by default.
        srun.arg("--gres=none");
        if kind == StepKind::Commands {
            srun.arg("--cpus-per-task=1");
        }
        srun.args(["--chdir=/", "--ntasks-per-node=1", "--jobid", self.id.as_str()]);
        srun.args(["--nodelist", &nodes.join(","), "--nodes", &count, "--ntasks", &count]);
        srun
    }
}

/// Returns a line `NUMBER|STATE|NODES|UID` for each job that `id` names.
fn run_squeue(id: &str) -> Result<String> {
    let output = slurm_command("squeue")
        .args(["--noheader", "--states=all", "--format=%A|%T|%N|%U", "--jobs", id])
        .stdin(Stdio::null())
        .output()
        .context("cannot run squeue; --job needs Slurm's commands on PATH, and --hosts does without")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() && !complaint.contains("Invalid job id") {
        bail!("squeue failed: {}", complaint.trim());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Returns a command that inherits no setting of a job or step that the controller may be running in.
fn slurm_command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if let Some(name) = name.to_str()
            && VARIABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            && !CLUSTER_VARIABLES.contains(&name)
        {
            command.env_remove(name);
        }
    }
    command
}
