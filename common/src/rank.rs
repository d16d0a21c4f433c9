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

/// A batch shell has `SLURM_PROCID` too, but no step; and `salloc`'s has one of Slurm's own.
const SLURM_STEP: &str = "SLURM_STEP_ID";
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// These can be started as a step of Slurm's, and start the real ranks.
const DAEMONS: [&str; 9] =
    ["srun", "mpirun", "mpiexec", "orterun", "orted", "prte", "hydra_", "pmi_proxy", "torchrun"];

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
        let text = |name: &str| {
            environment.clone().find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        };
        let number = |name: &str| str::from_utf8(text(name)?).ok()?.parse::<u32>().ok();
        let holds = |name: &str| match name {
            SLURM_STEP => number(name).is_some_and(|step| step < FIRST_SPECIAL_STEP),
            _ => text(name).is_some(),
        };
        LAUNCHERS.iter().find_map(|(rank, size, sign)| {
            let rank = number(rank).filter(|_| sign.is_none_or(holds))?;
            Some(Self { number: rank, of: number(size).filter(|size| *size > rank) })
        })
    }

    /// `environ` is as `/proc` shows it, and `program` has no directory.
    pub fn of_program(program: &str, environ: &[u8]) -> Option<Self> {
        let is_daemon = DAEMONS.iter().any(|daemon| program.starts_with(daemon));
        Self::find(process::variables(environ)).filter(|_| !is_daemon)
    }

    pub fn of_process(pid: Pid) -> Option<Self> {
        let environ = process::environ(pid);
        Self::find(process::variables(&environ))?;
        Self::of_program(&Stat::read(pid)?.name, &environ)
    }
}

/// How messages name the process of an agent.
pub fn who(rank: Option<u32>, host: &str, pid: Pid) -> String {
    rank.map_or_else(|| format!("pid {pid}"), |rank| format!("rank {rank} on {host} (pid {pid})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(program: &str, environment: &str) -> Option<(u32, Option<u32>)> {
        Rank::of_program(program, environment.replace(' ', "\0").as_bytes())
            .map(|rank| (rank.number, rank.of))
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
    fn a_shell_is_no_rank() {
        for environment in
            ["SLURM_PROCID=0", "SLURM_PROCID=0 SLURM_STEP_ID=4294967290", "RANK=3", "PMI_RANK=x"]
        {
            assert_eq!(rank("bash", environment), None);
        }
    }
}
