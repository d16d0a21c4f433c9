//! A private two-node cluster with real Slurm and sshd, for one test.

use crate::{Job, Lab, Ran, compile, have_program, have_root, staged, wait_until};

pub struct Cluster {
    // This field is dropped first, so that the services end before their directories are removed.
    _services: Job,
    /// The lab of an unprivileged user on the head node, with no session chosen.
    pub lab: Lab,
    /// The lab of root, which holds the cluster's own files.
    pub site: Lab,
}

/// `tests/hosts/solver.c`, built with `openmpi` or `mpich`.
pub fn solver(mpi: &str) -> String {
    let file = format!("solver-{mpi}.c");
    let _ = std::os::unix::fs::symlink("solver.c", staged(&file));
    compile(&file, &format!("mpicc.{mpi}"), "")
}

/// Makes stand-ins for `squeue` and `srun`, by which the lab's session seems to be a job on `count` nodes.
/// Returns the assignment that puts them on a command's `PATH`.
pub fn simulate_nodes(lab: &Lab, count: u32) -> String {
    let squeue = format!("echo '1|RUNNING|n[0001-{count:04}]|{}'", lab.uid);
    let srun = format!("exec /usr/bin/python3 {} \"$@\"", staged("many_nodes.py"));
    for (name, line) in [("squeue", squeue), ("srun", srun)] {
        lab.sh(&format!(
            "mkdir -p slurm; cat > slurm/{name} << 'END'\n#!/bin/sh\n{line}\nEND\nchmod +x slurm/{name}"
        ));
    }
    "PATH=$PWD/slurm:$PATH".into()
}

impl Cluster {
    /// Starts the cluster. Returns `None`, with the test skipped, if this machine cannot run one.
    pub fn new() -> Option<Self> {
        let programs = ["slurmctld", "slurmd", "srun", "munged", "sshd", "ip", "mpicc.openmpi"];
        (have_root() && programs.into_iter().all(have_program)).then(|| {
            let site = Lab::of(0);
            let services = site.launch("chmod 755 .; exec cluster.sh up $PWD");
            let mut lab = Lab::new();
            let entry = [
                staged("cluster.sh"),
                "on".into(),
                site.path("").display().to_string(),
                "head".into(),
                lab.uid.to_string(),
            ];
            // Four ranks that spin would leave the two cores of a test machine nothing for the rest.
            let environment =
                ["env", "-u", "PERFTAP_SESSION", "OMPI_MCA_mpi_yield_when_idle=1", "OMPI_MCA_btl=tcp,self"];
            lab.entry = entry.into_iter().chain(environment.map(String::from)).collect();
            Self { _services: services, lab, site }
        })
    }

    /// Runs a line on a node as root.
    #[track_caller]
    pub fn on(&self, node: &str, line: &str) -> Ran {
        self.site.sh(&format!("cluster.sh on $PWD {node} 0 sh -c '{line}'"))
    }

    /// Submits a job for 2 nodes × 2 ranks, and returns its id once it has said "ready".
    pub fn submit(&self, arguments: &str) -> u32 {
        let id = self
            .lab
            .sh(&format!("sbatch --parsable --nodes 2 --ntasks 4 {arguments}"))
            .out
            .trim()
            .parse()
            .unwrap();
        let output =
            || std::fs::read_to_string(self.lab.path(&format!("slurm-{id}.out"))).unwrap_or_default();
        wait_until("the job is at work", || output().contains("ready") || !self.is_running(id));
        assert!(output().contains("ready"), "{}", output());
        id
    }

    /// Submits ranks that use no CPU, and that go on when one of them dies.
    pub fn submit_idle(&self) -> u32 {
        let id = self.submit("--wrap \"srun --no-kill perftap run -- sh -c 'echo ready; exec sleep 600'\"");
        self.wait_for_ranks(&format!("--job {id}"), 4);
        id
    }

    /// Waits until `perftap status NODES` finds that many ranks.
    #[track_caller]
    pub fn wait_for_ranks(&self, nodes: &str, count: u32) {
        wait_until("every rank is there", || {
            self.lab.try_to(&format!("perftap status {nodes}")).out.contains(&format!(": {count} ranks"))
        });
    }

    pub fn is_running(&self, id: u32) -> bool {
        !self.lab.sh(&format!("squeue --noheader --jobs {id}")).out.is_empty()
    }
}
