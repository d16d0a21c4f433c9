//! Reads a process's rank in a parallel job from the variables that its launcher has set.
//!
//! A *launcher* is a program that starts ranks, such as `srun`, `mpirun` or `torchrun`. A launcher may
//! itself have a rank's variables, as `mpirun`'s daemons do under Slurm, and is still no rank.

use serde::{Deserialize, Serialize};

use crate::process::{self, Pid, Stat, value_in};

/// The variables by which one kind of launcher tells a process its rank.
struct RankVariables {
    rank: &'static str,
    /// The variable that holds the number of ranks.
    size: &'static str,
    /// A variable that must be set too, because `rank` alone proves nothing.
    required: Option<&'static str>,
}

/// The innermost launcher comes first: under `mpirun` in an allocation, Slurm numbers only the daemons.
const RANK_VARIABLES: [RankVariables; 9] = [
    RankVariables { rank: TORCH_RANK, size: "WORLD_SIZE", required: Some("TORCHELASTIC_RUN_ID") },
    // DeepSpeed's launcher sets `CROSS_RANK` to the number of the node.
    RankVariables { rank: TORCH_RANK, size: "WORLD_SIZE", required: Some("CROSS_RANK") },
    RankVariables { rank: "OMPI_COMM_WORLD_RANK", size: "OMPI_COMM_WORLD_SIZE", required: None },
    RankVariables { rank: "PMI_RANK", size: "PMI_SIZE", required: None },
    RankVariables { rank: "FLUX_TASK_RANK", size: "FLUX_JOB_SIZE", required: None },
    RankVariables { rank: "PMIX_RANK", size: "SLURM_STEP_NUM_TASKS", required: None },
    // Cray's PALS has no variable of its own for the number of ranks.
    RankVariables { rank: "PALS_RANKID", size: "PMI_SIZE", required: None },
    RankVariables { rank: "SLURM_PROCID", size: "SLURM_STEP_NUM_TASKS", required: Some(SLURM_STEP) },
    // Kubeflow sets only these. They come last, because a script may export one `RANK` for all its tasks.
    RankVariables { rank: TORCH_RANK, size: "WORLD_SIZE", required: Some("MASTER_ADDR") },
];

/// The variables that hold the number of ranks on this node: those of torchrun, DeepSpeed, Open MPI, MPICH's
/// Hydra, MVAPICH, and Cray's PMI and PALS.
const LOCAL_SIZE_VARIABLES: [&str; 7] = [
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PMI_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
];

const TORCH_RANK: &str = "RANK";

/// A batch shell has `SLURM_PROCID` too, but no step. The shell of `salloc` has one of Slurm's special steps.
const SLURM_STEP: &str = "SLURM_STEP_ID";
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// The prefixes of the names of launchers that can themselves run as a step of Slurm's.
/// torchrun renames itself to `pt_elastic`.
const LAUNCHER_PROGRAMS: [&str; 14] = [
    "srun",
    "mpirun",
    "mpiexec",
    "orterun",
    "orted",
    "prte",
    "hydra_",
    "pmi_proxy",
    "torchrun",
    "pt_elastic",
    "deepspeed",
    "flux-broker",
    "flux-shell",
    "palsd",
];

/// The launchers that are run as `python -m MODULE`.
const LAUNCHER_MODULES: [&[u8]; 3] =
    [b"torch.distributed.run", b"torch.distributed.launch", b"deepspeed.launcher.launch"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rank {
    pub number: u32,
    /// The number of ranks in the job, if the launcher tells.
    pub of: Option<u32>,
}

impl Rank {
    /// The first letters of all the variables that [`Rank::find`] reads, so that a caller can skip the rest.
    pub const VARIABLE_INITIALS: &[u8] = b"CFMOPRSTW";

    /// Finds the rank among `NAME=VALUE` entries.
    ///
    /// This allocates nothing, because every command of a preloaded script runs it.
    pub fn find<'a>(environment: impl Iterator<Item = &'a [u8]> + Clone) -> Option<Self> {
        Self::find_with_variables(environment).map(|(rank, _)| rank)
    }

    /// Returns a hash that is equal for two environments of the same rank, such as those of a wrapper
    /// script and its child.
    ///
    /// The number alone does not tell, because a launcher that is Slurm's task 0 starts a rank 0 of its own.
    pub fn identity<'a>(environment: impl Iterator<Item = &'a [u8]> + Clone) -> Option<u32> {
        let (rank, variables) = Self::find_with_variables(environment)?;
        // MPI and Slurm describe the same rank in each other's variables, so only PyTorch's count as
        // different.
        let is_torch = variables.rank == TORCH_RANK;
        let mut hash = 0_u32;
        for field in [rank.number, rank.of.unwrap_or(0), is_torch.into()] {
            hash = hash.wrapping_mul(0x9e37_79b1).wrapping_add(field);
        }
        Some(hash)
    }

    fn find_with_variables<'a>(
        environment: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Option<(Self, &'static RankVariables)> {
        let number_of = |name: &str| number_in(environment.clone(), name);
        let is_set = |name: &str| match name {
            SLURM_STEP => number_of(name).is_some_and(|step| step < FIRST_SPECIAL_STEP),
            _ => value_in(environment.clone(), name).is_some(),
        };
        for variables in &RANK_VARIABLES {
            if let Some(number) = number_of(variables.rank)
                && variables.required.is_none_or(is_set)
            {
                return Some((
                    Self { number, of: number_of(variables.size).filter(|size| *size > number) },
                    variables,
                ));
            }
        }
        None
    }

    /// Returns the rank of a process, unless it is a launcher.
    pub fn of_process(pid: Pid) -> Option<Self> {
        Self::find(process::variables(&process::environ(pid))).filter(|_| !is_known_launcher(pid))
    }
}

fn number_in<'a>(environment: impl Iterator<Item = &'a [u8]>, name: &str) -> Option<u32> {
    str::from_utf8(value_in(environment, name)?).ok()?.parse().ok()
}

/// Returns how many ranks the launcher of the rank `pid` starts on this node, if it tells.
pub fn local_ranks_of(pid: Pid) -> Option<u32> {
    local_ranks(process::variables(&process::environ(pid)))
}

/// The largest number counts, because an outer launcher counts only the daemons of an inner one.
fn local_ranks<'a>(environment: impl Iterator<Item = &'a [u8]> + Clone) -> Option<u32> {
    let sizes = LOCAL_SIZE_VARIABLES.iter().filter_map(|name| number_in(environment.clone(), name));
    sizes.max().max(slurm_tasks_on_node(environment))
}

/// Slurm lists the tasks of all the step's nodes, as in `8(x3),4` for three nodes with 8 and one with 4.
fn slurm_tasks_on_node<'a>(environment: impl Iterator<Item = &'a [u8]> + Clone) -> Option<u32> {
    let list = str::from_utf8(value_in(environment.clone(), "SLURM_STEP_TASKS_PER_NODE")?).ok()?;
    let mut nodes_before = number_in(environment, "SLURM_NODEID")?;
    for item in list.split(',') {
        let (tasks, nodes) = match item.split_once("(x") {
            Some((tasks, nodes)) => (tasks, nodes.strip_suffix(')')?.parse().ok()?),
            None => (item, 1),
        };
        if nodes_before < nodes {
            return tasks.parse().ok();
        }
        nodes_before -= nodes;
    }
    None
}

/// Returns the [`Rank::identity`] of a process's environment, even if the process is a launcher.
pub fn identity_of(pid: Pid) -> Option<u32> {
    Rank::identity(process::variables(&process::environ(pid)))
}

/// Whether `pid` is a rank of its own, and has not just inherited the variables of `ancestor`.
/// Returns `None` if it is a rank and the ancestor shows no rank's variables.
pub fn is_other_rank(pid: Pid, ancestor: Pid) -> Option<bool> {
    match identity_of(pid) {
        Some(identity) if !is_known_launcher(pid) => Some(identity != identity_of(ancestor)?),
        _ => Some(false),
    }
}

/// Whether a process's name or arguments show that it is a launcher, even before it has started any rank.
pub fn is_known_launcher(pid: Pid) -> bool {
    let Some(Stat { name, .. }) = Stat::read(pid) else { return false };
    let read_command_line = || std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    is_launcher_program(&name) || (name.starts_with("python") && runs_launcher_module(&read_command_line()))
}

fn is_launcher_program(name: &str) -> bool {
    LAUNCHER_PROGRAMS.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether Python's command line runs a launcher. Its own options end at the first argument with no dash.
fn runs_launcher_module(command_line: &[u8]) -> bool {
    let mut arguments = command_line.split(|byte| *byte == 0).skip(1);
    arguments
        .find(|argument| !argument.starts_with(b"-"))
        .is_some_and(|first| LAUNCHER_MODULES.contains(&first))
}

/// Returns the words by which messages name the process of an agent.
pub fn describe_process(rank: Option<u32>, host: &str, pid: Pid) -> String {
    match rank {
        Some(rank) => format!("rank {rank} on {host} (pid {pid})"),
        None => format!("pid {pid}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(program: &str, environment: &str) -> Option<(u32, Option<u32>)> {
        let rank =
            Rank::find(environment.split(' ').map(str::as_bytes)).filter(|_| !is_launcher_program(program));
        rank.map(|rank| (rank.number, rank.of))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let step = "SLURM_PROCID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2";
        assert_eq!(rank("job", step), Some((1, Some(2))));
        assert_eq!(
            rank("job", &format!("{step} OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4")),
            Some((3, Some(4)))
        );
        assert_eq!(
            rank("job", &format!("{step} RANK=9 WORLD_SIZE=16 TORCHELASTIC_RUN_ID=none")),
            Some((9, Some(16)))
        );
        assert_eq!(rank("orted", step), None);
    }

    #[test]
    fn knows_deepspeed_kubeflow_flux_and_pals() {
        let step = "SLURM_PROCID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2";
        let torch = "RANK=9 WORLD_SIZE=16 MASTER_ADDR=n1";
        assert_eq!(rank("python3", &format!("{step} {torch} CROSS_RANK=1")), Some((9, Some(16))));
        assert_eq!(rank("python3", torch), Some((9, Some(16))));
        assert_eq!(rank("python3", &format!("{step} {torch}")), Some((1, Some(2))));
        assert_eq!(rank("job", &format!("{step} FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8")), Some((5, Some(8))));
        assert_eq!(rank("job", "PALS_RANKID=7"), Some((7, None)));
        assert_eq!(rank("flux-broker-0", step), None);
        assert!(runs_launcher_module(b"python3\0-u\0-m\0deepspeed.launcher.launch\0train.py\0"));
    }

    #[test]
    fn counts_the_ranks_on_this_node() {
        let count = |environment: &str| local_ranks(environment.split(' ').map(str::as_bytes));
        let on_node = |node| count(&format!("SLURM_STEP_TASKS_PER_NODE=8(x3),4,2(x2) SLURM_NODEID={node}"));
        assert_eq!([0, 2, 3, 4, 5, 6].map(on_node), [Some(8), Some(8), Some(4), Some(2), Some(2), None]);
        let daemons = "SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_NODEID=1";
        assert_eq!(count(&format!("{daemons} OMPI_COMM_WORLD_LOCAL_SIZE=64")), Some(64));
        assert_eq!(count("LOCAL_WORLD_SIZE=8"), Some(8));
        assert_eq!(count("MPI_LOCALNRANKS=x SLURM_STEP_TASKS_PER_NODE=8(x SLURM_NODEID=0"), None);
    }

    #[test]
    fn the_initials_cover_every_variable() {
        for RankVariables { rank, size, required } in RANK_VARIABLES {
            for name in [rank, size].into_iter().chain(required) {
                assert!(Rank::VARIABLE_INITIALS.contains(&name.as_bytes()[0]), "{name}");
            }
        }
    }

    #[test]
    fn a_launchers_rank_0_is_not_the_launcher() {
        let identity = |environment: &str| Rank::identity(environment.split(' ').map(str::as_bytes)).unwrap();
        let step = "SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2";
        let is_same = |more| identity(&format!("{step} {more}")) == identity(step);
        assert!(is_same("PMIX_RANK=0") && is_same("PMI_RANK=0 PMI_SIZE=2"));
        assert!(
            !is_same("PMI_RANK=0 PMI_SIZE=4") && !is_same("RANK=0 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none")
        );
    }

    #[test]
    fn a_scripts_argument_is_no_module() {
        assert!(runs_launcher_module(b"python3\0-u\0-m\0torch.distributed.run\0train.py\0"));
        assert!(!runs_launcher_module(b"python3\0train.py\0-m\0torch.distributed.run\0"));
    }

    #[test]
    fn a_shell_is_no_rank() {
        for environment in
            ["SLURM_PROCID=0", "SLURM_PROCID=0 SLURM_STEP_ID=4294967290", "RANK=3", "PMI_RANK=x"]
        {
            assert_eq!(rank("bash", environment), None);
        }
    }
}
