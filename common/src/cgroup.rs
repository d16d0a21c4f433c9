//! Reads which processes a cgroup holds, and the CPU time that they have used, in cgroup v1 and v2.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use crate::control::Slot;
use crate::process::Pid;

/// A cgroup together with all those below it. It is known by its directory, so it stays the same when it is
/// removed and made again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup {
    directory: PathBuf,
}

/// The processes that a cgroup had at one time. A cgroup that does not exist has none.
#[derive(Debug, Default)]
pub struct CgroupProcesses {
    pub pids: BTreeSet<Pid>,
    /// Whether there are more, which have no pid in the reader's pid namespace. Only v2 shows that.
    pub has_invisible: bool,
    /// A cgroup whose processes the reader may not list.
    pub unreadable: Option<PathBuf>,
}

/// The CPU time that the kernel has charged to a cgroup.
#[derive(Clone, Copy, Debug)]
pub struct CpuCharge {
    /// The inode of the cgroup's directory. A cgroup that is made again gets another, and counts from 0.
    inode: u64,
    total_ns: u64,
}

impl CpuCharge {
    /// Returns the time since the `earlier` reading, which is `None` if the cgroup did not exist then.
    pub fn since(self, earlier: Option<Self>) -> u64 {
        let earlier = earlier.filter(|earlier| earlier.inode == self.inode);
        self.total_ns.saturating_sub(earlier.map_or(0, |earlier| earlier.total_ns))
    }
}

impl Cgroup {
    pub fn at(directory: PathBuf) -> Self {
        Self { directory }
    }

    /// Returns the cgroup that the agent of `slot` measures, if it measures one. Such an agent has its own
    /// process in its slot, and the cgroup on its command line, whose length the board does not limit.
    pub fn of_agent(slot: &Slot) -> Option<Self> {
        if !slot.outside {
            return None;
        }
        let command_line = fs::read(format!("/proc/{}/cmdline", slot.process.pid)).ok()?;
        let directory = command_line.strip_prefix(b"perftap\0agent\0--cgroup\0")?.strip_suffix(b"\0")?;
        Some(Self::at(OsStr::from_bytes(directory).into()))
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Lists the processes. One that moves between two of the cgroups meanwhile may be missed.
    pub fn processes(&self) -> CgroupProcesses {
        let mut found = CgroupProcesses::default();
        let mut pending = vec![self.directory.clone()];
        while let Some(directory) = pending.pop() {
            // The other errors are those of a cgroup that has been removed, and of a threaded one, whose
            // processes its domain has listed.
            if let Err(error) = read_one(&directory, &mut found.pids, &mut pending)
                && error.kind() == io::ErrorKind::PermissionDenied
            {
                found.unreadable = Some(directory);
            }
        }
        found.has_invisible = found.pids.remove(&Pid(0));
        found
    }

    /// Returns `None` if the cgroup does not exist, or is in a v1 hierarchy without `cpuacct`.
    pub fn cpu_charge(&self) -> Option<CpuCharge> {
        let inode = self.directory.metadata().ok()?.ino();
        let read = |name| fs::read_to_string(self.directory.join(name)).ok();
        if let Some(text) = read("cpuacct.usage") {
            return Some(CpuCharge { inode, total_ns: text.trim().parse().ok()? });
        }
        let text = read("cpu.stat")?;
        let total_us: u64 = text.lines().find_map(|line| line.strip_prefix("usage_usec "))?.parse().ok()?;
        Some(CpuCharge { inode, total_ns: total_us.saturating_mul(1000) })
    }
}

impl fmt::Display for Cgroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.directory.display().fmt(f)
    }
}

/// Adds the processes of one cgroup to `pids`, and the cgroups directly below it to `children`.
fn read_one(directory: &Path, pids: &mut BTreeSet<Pid>, children: &mut Vec<PathBuf>) -> io::Result<()> {
    let text = fs::read_to_string(directory.join("cgroup.procs"))?;
    pids.extend(text.lines().filter_map(|line| line.parse().ok().map(Pid)));
    // Each subdirectory adds to the two links of a directory, so most cgroups need not be listed.
    if directory.metadata()?.nlink() != 2 {
        for entry in fs::read_dir(directory)?.flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                children.push(entry.path());
            }
        }
    }
    Ok(())
}
