//! Finds the processes of a Slurm job on this node, for its agents or for a dump.

use std::collections::{BTreeMap, BTreeSet};

use perftap_common::process::{self, Pid, Stat};
use perftap_common::rank::{self, Rank};
use perftap_common::settings;

/// The processes of one job, which are those that have its id in their environment.
pub struct JobProcesses(BTreeMap<Pid, JobProcess>);

struct JobProcess {
    parent: Pid,
    /// The [`Rank::identity`] of its variables, unless it is known to be a launcher.
    rank: Option<u32>,
}

impl JobProcesses {
    pub fn find(job_id: &str) -> Self {
        let mut processes = BTreeMap::new();
        for pid in process::all() {
            let environ = process::environ(pid);
            let variables = process::variables(&environ);
            // A helper is a task of the job too, and has a rank's variables.
            if is_of_job(&environ, job_id)
                && process::value_in(variables.clone(), settings::HELPER).is_none()
                && !is_on_another_node(pid, &environ)
                && let Some(stat) = Stat::read(pid)
            {
                let rank = Rank::identity(variables).filter(|_| !rank::is_known_launcher(pid));
                processes.insert(pid, JobProcess { parent: stat.parent, rank });
            }
        }
        Self(processes)
    }

    /// Returns the first process of each rank. Its agent covers the rest of that rank.
    ///
    /// A process that has another rank below it is a launcher, whatever its own variables say.
    pub fn ranks(&self) -> Vec<Pid> {
        let mut passed_over = BTreeSet::new();
        for (pid, process) in self.0.iter().filter(|(_, process)| process.rank.is_some()) {
            for (ancestor_pid, ancestor) in self.ancestors(process) {
                passed_over.insert(if ancestor.rank == process.rank { *pid } else { ancestor_pid });
            }
        }
        let ranks =
            self.0.iter().filter(|(pid, process)| process.rank.is_some() && !passed_over.contains(pid));
        ranks.map(|(pid, _)| *pid).collect()
    }

    /// Returns the processes whose parents are not the job's, such as its batch script.
    pub fn roots(&self) -> Vec<Pid> {
        let roots = self.0.iter().filter(|(_, process)| !self.0.contains_key(&process.parent));
        roots.map(|(pid, _)| *pid).collect()
    }

    fn ancestors(&self, process: &JobProcess) -> Vec<(Pid, &JobProcess)> {
        let mut ancestors = Vec::new();
        let mut pid = process.parent;
        // The processes were not read at one instant, so a reused pid could make a circle.
        while let Some(ancestor) = self.0.get(&pid).filter(|_| ancestors.len() < self.0.len()) {
            ancestors.push((pid, ancestor));
            pid = ancestor.parent;
        }
        ancestors
    }
}

/// Returns whether the contents of a `/proc/PID/environ` are those of a process of the Slurm job `job_id`.
pub fn is_of_job(environ: &[u8], job_id: &str) -> bool {
    process::value_in(process::variables(environ), "SLURM_JOB_ID") == Some(job_id.as_bytes())
}

/// Returns whether the process belongs to another of Slurm's nodes that shares this kernel.
///
/// Neither sign is enough alone: `mpirun` may copy one node's variables to all ranks, and a rank in a
/// container may have a host name of its own.
fn is_on_another_node(pid: Pid, environ: &[u8]) -> bool {
    let own_node = std::env::var("SLURMD_NODENAME").unwrap_or_default();
    let host_namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/uts")).ok();
    process::value_in(process::variables(environ), "SLURMD_NODENAME") != Some(own_node.as_bytes())
        && host_namespace(&pid.to_string()) != host_namespace("self")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrapper_is_its_rank_and_a_task_that_starts_ranks_is_not() {
        let tree = [
            ("batch script", 10, 1, None),
            ("srun", 11, 10, None),
            ("wrapper", 20, 1, Some(100)),
            ("its program", 21, 20, Some(100)),
            ("task", 30, 1, Some(101)),
            ("its tee", 31, 30, Some(101)),
            ("torchrun", 32, 30, None),
            ("rank", 33, 32, Some(200)),
            ("its data loader", 34, 33, Some(200)),
            ("rank", 35, 32, Some(201)),
        ];
        let processes =
            tree.map(|(_, pid, parent, rank)| (Pid(pid), JobProcess { parent: Pid(parent), rank }));
        let job = JobProcesses(processes.into());
        assert_eq!(job.ranks(), [20, 33, 35].map(Pid));
        assert_eq!(job.roots(), [10, 20, 30].map(Pid));
    }
}
