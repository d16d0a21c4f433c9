//! The mark that `perftap run` leaves in its job's environment.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;

use nix::unistd::geteuid;

use super::LAUNCH;
use crate::process::{self, Pid, ProcessId};
use crate::rank;

/// The process that `perftap run` became. Its descendants inherit this, so they still find their
/// session after changing user, and can be recognised after they are orphaned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub process: ProcessId,
    pub uid: u32,
    pub pid_namespace: u64,
    /// Its [`rank::Rank::identity`]. A descendant with another gets an agent of its own.
    pub rank: Option<u32>,
}

impl Launch {
    pub fn of(process: ProcessId) -> Self {
        let rank = rank::identity_of(process.pid);
        Self { process, uid: geteuid().as_raw(), pid_namespace: pid_namespace(), rank }
    }

    /// Whether pids mean the same to this process as they did to the launched one.
    pub fn is_in_reach(&self) -> bool {
        self.pid_namespace == pid_namespace()
    }

    /// The one in `environ`, as `/proc` shows it.
    pub fn carried_by(environ: &[u8]) -> Option<Self> {
        let mut entries = process::variables(environ);
        let value = entries.find_map(|entry| entry.strip_prefix(LAUNCH.as_bytes())?.strip_prefix(b"="))?;
        str::from_utf8(value).ok()?.parse().ok()
    }

    /// Whether `environ`, as `/proc` shows it, carries this launch.
    pub fn marks(&self, environ: &[u8]) -> bool {
        Self::carried_by(environ) == Some(*self)
    }
}

fn pid_namespace() -> u64 {
    std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}.{}", self.process.pid, self.process.started, self.uid, self.pid_namespace)?;
        self.rank.iter().try_for_each(|rank| write!(f, ".{rank}"))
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
