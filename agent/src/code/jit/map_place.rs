//! Finds the perf map of a process, which may have a `/tmp` and a pid namespace of its own.

use std::fs::{self, File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use perftap_common::jit::perf_map;
use perftap_common::process::{self, Pid, ProcessId, Stat};
use perftap_common::recording::frame::JitRuntime;

use crate::kernel::Kernel;

/// Where a process writes its map. This is found out while the process runs, and still holds after it has ended.
pub struct MapPlace {
    pub runtime: JitRuntime,
    /// The process's `/tmp`, as this thread reaches it.
    directory: String,
    /// That directory's device and inode.
    directory_id: Option<(u64, u64)>,
    /// That directory, if it is not ours. A container's `/tmp` has no path once the container has ended.
    held_directory: Option<File>,
}

impl MapPlace {
    pub fn find(kernel: &dyn Kernel, pid: Pid, may_hold_directory: bool) -> Self {
        let status = kernel.read_text(&format!("/proc/{pid}/status")).unwrap_or_default();
        // The last of a process's user ids is the one that its new files get.
        let uid = process::field(&status, "Uid").and_then(|ids| ids.rsplit('\t').next()?.parse().ok());
        let runtime = JitRuntime {
            process: Stat::read(pid).map_or(ProcessId { pid, started: 0 }, |stat| stat.id),
            own_pid: process::id_in_own_namespace(&status).map_or(pid, Pid),
            uid: uid.unwrap_or(0),
            jitdump: None,
        };

        let mut directory = format!("/proc/{pid}/root/tmp");
        let mut held_directory = None;
        let id_of = |path: &str| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        let directory_id = id_of(&directory);
        if directory_id.is_none_or(|id| Some(id) == id_of("/tmp")) {
            directory = "/tmp".into();
        } else if may_hold_directory
            && let Ok(held) = File::options().read(true).custom_flags(libc::O_PATH).open(&directory)
        {
            directory = format!("/proc/thread-self/fd/{}", held.as_raw_fd());
            held_directory = Some(held);
        }
        Self { runtime, directory, directory_id, held_directory }
    }

    /// Whether two running processes write the same file, as in pid namespaces that share a `/tmp`.
    pub fn collides_with(&self, other: &Self) -> bool {
        self.runtime.own_pid == other.runtime.own_pid
            && self.directory_id.is_some()
            && self.directory_id == other.directory_id
            && other.runtime.process.is_running()
    }

    pub fn holds_directory(&self) -> bool {
        self.held_directory.is_some()
    }

    /// Opens the process's own map, or else one that some tool has put in our `/tmp` under the pid that we see.
    pub fn open(&self) -> Option<(File, Metadata)> {
        let JitRuntime { process, own_pid, uid, .. } = self.runtime;
        let (own, ours) = (perf_map::path(&self.directory, own_pid), perf_map::path("/tmp", process.pid));
        let found = perf_map::open(&own, uid);
        if found.is_some() || own == ours { found } else { perf_map::open(&ours, uid) }
    }
}
