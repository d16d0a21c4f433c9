//! The value of `PERFTAP_LAUNCH`, which `perftap run` leaves in its job's environment.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;

use nix::unistd::geteuid;

use super::names::LAUNCH;
use crate::process::{self, Pid, ProcessId};
use crate::rank;

/// Identifies the process that `perftap run` became. Its descendants inherit the value, so they still
/// find their session after changing user, and can be recognised after they are orphaned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub process: ProcessId,
    pub uid: u32,
    /// The inode number of the process's pid namespace.
    pid_namespace: u64,
    /// The process's [`rank::Rank::identity`]. A descendant with another one gets an agent of its own.
    pub rank: Option<u32>,
}

impl Launch {
    /// Describes a process that has this one's user and pid namespace.
    pub fn of(process: ProcessId) -> Self {
        let rank = rank::identity_of(process.pid);
        Self { process, uid: geteuid().as_raw(), pid_namespace: pid_namespace(), rank }
    }

    /// Whether pids mean the same to this process as they did to the launched one.
    pub fn shares_pid_namespace(&self) -> bool {
        self.pid_namespace == pid_namespace()
    }

    /// Returns the launch in the contents of a `/proc/PID/environ`.
    pub fn carried_by(environ: &[u8]) -> Option<Self> {
        let value = process::value_in(process::variables(environ), LAUNCH)?;
        str::from_utf8(value).ok()?.parse().ok()
    }

    /// Whether the contents of a `/proc/PID/environ` have this launch.
    pub fn is_carried_by(&self, environ: &[u8]) -> bool {
        Self::carried_by(environ) == Some(*self)
    }
}

fn pid_namespace() -> u64 {
    std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}.{}", self.process.pid, self.process.started, self.uid, self.pid_namespace)?;
        if let Some(rank) = self.rank {
            write!(f, ".{rank}")?;
        }
        Ok(())
    }
}

impl FromStr for Launch {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut fields = text.split('.');
        let mut next = || fields.next().unwrap_or_default();
        let process = ProcessId { pid: Pid(next().parse()?), started: next().parse()? };
        Ok(Self { process, uid: next().parse()?, pid_namespace: next().parse()?, rank: next().parse().ok() })
    }
}
