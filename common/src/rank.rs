//! A process's place in a parallel job, as its launcher has put it in its environment.

use serde::{Deserialize, Serialize};

use crate::process::{self, Pid, Stat};

/// Each launcher's variables for the rank and the number of ranks, and one that must be there too.
/// The innermost launcher comes first: under `mpirun` in an allocation, Slurm numbers only the daemons.
const LAUNCHERS: [(&str, &str, Option<&str>); 5] = [
    ("RANK", "WORLD_SIZE", Some("TORCHELASTIC_RUN_ID")),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", None),
    ("PMI_RANK", "PMI_SIZE", None),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS", None),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", Some(SLURM_STEP)),
];

/// Its place in [`LAUNCHERS`].
const TORCHRUN: usize = 0;

/// A batch shell has `SLURM_PROCID` too, but no step; and `salloc`'s has one of Slurm's own.
const SLURM_STEP: &str = "SLURM_STEP_ID";
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// These can be started as a step of Slurm's, and start the real ranks. torchrun renames itself `pt_elastic`.
const DAEMONS: [&str; 10] = [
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
];

/// The same for `python -m MODULE`.
const DAEMON_MODULES: [&[u8]; 2] = [b"torch.distributed.run", b"torch.distributed.launch"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rank {
    pub number: u32,
    /// How many ranks there are.
    pub of: Option<u32>,
}

impl Rank {
    /// What the variables that matter begin with.
    pub const INITIALS: &[u8] = b"OPRSTW";

    /// `environment` is its `NAME=VALUE`s. This allocates nothing, since every command of a
    /// preloaded script comes here.
    pub fn find<'a>(environment: impl Iterator<Item = &'a [u8]> + Clone) -> Option<Self> {
        Self::find_with_launcher(environment).map(|(rank, _)| rank)
    }

    /// Equal for two environments if they are one rank's, as a wrapper script's and its child's are.
    /// The number alone does not tell: a launcher that is task 0 of Slurm's starts a rank 0 of its own.
    pub fn identity<'a>(environment: impl Iterator<Item = &'a [u8]> + Clone) -> Option<u32> {
        let (rank, launcher) = Self::find_with_launcher(environment)?;
        // MPI and Slurm describe one rank in each other's variables, so only torchrun's count as apart.
        let fields = [rank.number, rank.of.unwrap_or(0), u32::from(launcher == TORCHRUN)];
        Some(
            fields.into_iter().fold(0, |hash: u32, field| hash.wrapping_mul(0x9e37_79b1).wrapping_add(field)),
        )
    }

    fn find_with_launcher<'a>(environment: impl Iterator<Item = &'a [u8]> + Clone) -> Option<(Self, usize)> {
        let text = |name: &str| {
            environment.clone().find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        };
        let number = |name: &str| str::from_utf8(text(name)?).ok()?.parse::<u32>().ok();
        let holds = |name: &str| match name {
            SLURM_STEP => number(name).is_some_and(|step| step < FIRST_SPECIAL_STEP),
            _ => text(name).is_some(),
        };
        LAUNCHERS.iter().enumerate().find_map(|(launcher, (rank, size, sign))| {
            let rank = number(rank).filter(|_| sign.is_none_or(holds))?;
            Some((Self { number: rank, of: number(size).filter(|size| *size > rank) }, launcher))
        })
    }

    pub fn of_process(pid: Pid) -> Option<Self> {
        Self::find(process::variables(&process::environ(pid))).filter(|_| !is_known_launcher(pid))
    }
}

/// The [`Rank::identity`] of a process's environment, even if it is a launcher's.
pub fn identity_of(pid: Pid) -> Option<u32> {
    Rank::identity(process::variables(&process::environ(pid)))
}

/// Whether `pid` is a rank, and not by variables that it has from `ancestor`. `None` if it is a rank
/// and the ancestor shows no rank's variables.
pub fn is_other_rank(pid: Pid, ancestor: Pid) -> Option<bool> {
    match identity_of(pid) {
        Some(identity) if !is_known_launcher(pid) => Some(identity != identity_of(ancestor)?),
        _ => Some(false),
    }
}

/// Whether its name or arguments show that a process starts ranks, even before it has.
pub fn is_known_launcher(pid: Pid) -> bool {
    let Some(Stat { name, .. }) = Stat::read(pid) else { return false };
    let command_line = || std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    is_daemon(&name) || (name.starts_with("python") && runs_daemon_module(&command_line()))
}

fn is_daemon(program: &str) -> bool {
    DAEMONS.iter().any(|daemon| program.starts_with(daemon))
}

/// Python's own options end at the first argument that has no dash.
fn runs_daemon_module(command_line: &[u8]) -> bool {
    let mut arguments = command_line.split(|byte| *byte == 0).skip(1);
    arguments
        .find(|argument| !argument.starts_with(b"-"))
        .is_some_and(|first| DAEMON_MODULES.contains(&first))
}

/// How messages name the process of an agent.
pub fn who(rank: Option<u32>, host: &str, pid: Pid) -> String {
    rank.map_or_else(|| format!("pid {pid}"), |rank| format!("rank {rank} on {host} (pid {pid})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(program: &str, environment: &str) -> Option<(u32, Option<u32>)> {
        let rank = Rank::find(environment.split(' ').map(str::as_bytes)).filter(|_| !is_daemon(program));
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
        assert!(runs_daemon_module(b"python3\0-u\0-m\0torch.distributed.run\0train.py\0"));
        assert!(!runs_daemon_module(b"python3\0train.py\0-m\0torch.distributed.run\0"));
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
