//! The one seam before the kernel.
//!
//! Each method's body is the real call. A test overrides the few that it needs, to play an old
//! kernel, a large machine or any errno, and gets the real kernel for the rest.

pub mod attr;
pub mod explain;
mod ring;
pub mod seccomp;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{SysconfVar, sysconf};
use perf_event_open_sys::{bindings as sys, ioctls};
use perftap_common::process::{Pid, Tid};

pub use attr::Attr;
pub use ring::Ring;

/// What reading a counter gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub value: u64,
    pub enabled_ns: u64,
    pub running_ns: u64,
}

pub trait Kernel: Send + Sync {
    /// Opens an event on one thread: on one CPU, or wherever it runs.
    fn open_event(&self, attr: &Attr, tid: Tid, cpu: Option<u32>) -> nix::Result<OwnedFd> {
        let mut attr = *attr;
        let (cpu, flags) = (cpu.map_or(-1, u32::cast_signed), sys::PERF_FLAG_FD_CLOEXEC.into());
        // SAFETY: `attr` is whole, states its own size and outlives the call.
        let fd = unsafe {
            perf_event_open_sys::perf_event_open(&raw mut attr, tid.0.cast_signed(), cpu, -1, flags)
        };
        // SAFETY: the kernel has just given us this descriptor.
        Errno::result(fd).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
    }

    fn read_event(&self, event: BorrowedFd<'_>) -> nix::Result<Count> {
        let mut words = [[0; 8]; 3];
        if nix::unistd::read(event, words.as_flattened_mut())? < size_of_val(&words) {
            return Err(Errno::ENODATA);
        }
        let [value, enabled_ns, running_ns] = words.map(u64::from_ne_bytes);
        Ok(Count { value, enabled_ns, running_ns })
    }

    fn map_ring(&self, owner: OwnedFd, data_bytes: usize) -> nix::Result<Ring> {
        Ring::map(owner, data_bytes)
    }

    /// Sends an event's records to a ring of the same CPU.
    fn redirect(&self, event: BorrowedFd<'_>, ring: BorrowedFd<'_>) -> nix::Result<()> {
        // SAFETY: the request takes two descriptors and no memory.
        Errno::result(unsafe { ioctls::SET_OUTPUT(event.as_raw_fd(), ring.as_raw_fd()) }).map(drop)
    }

    /// Opens a file of `/proc` or `/sys`.
    fn open(&self, path: &str) -> io::Result<File> {
        File::open(path)
    }

    /// The entries of a directory of `/proc` that are numbers.
    fn list(&self, directory: &str) -> io::Result<Vec<u32>> {
        let entries = std::fs::read_dir(directory)?.flatten();
        Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }

    fn has_pmu(&self) -> bool {
        // A CPU's own PMU is the one called "cpu", or one that lists the cores it serves.
        let is_core = |pmu: std::fs::DirEntry| pmu.file_name() == "cpu" || pmu.path().join("cpus").exists();
        std::fs::read_dir("/sys/bus/event_source/devices").is_ok_and(|pmus| pmus.flatten().any(is_core))
    }

    fn soft_limit(&self, resource: Resource) -> u64 {
        getrlimit(resource).map_or(0, |(soft, _)| soft)
    }

    /// Gives the calling thread a table of its own, with the descriptors below `first`. Linux 5.9.
    fn unshare_descriptors_below(&self, first: u32) -> nix::Result<()> {
        // SAFETY: only the new copy of the table loses descriptors, and the callers own none of them.
        let outcome =
            unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
        Errno::result(outcome).map(drop)
    }

    fn unshare(&self, what: CloneFlags) -> nix::Result<()> {
        nix::sched::unshare(what)
    }

    /// A descriptor that becomes readable when the process ends. Linux 5.3.
    fn open_process(&self, pid: Pid) -> nix::Result<OwnedFd> {
        // SAFETY: the call takes no memory.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.0, 0) })?;
        // SAFETY: the kernel has just given us this descriptor.
        Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
    }
}

/// The kernel that we run on.
pub struct Linux;

impl Kernel for Linux {}

impl dyn Kernel + '_ {
    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(1024);
        // `take` hides the file's size, which `read_to_end` would ask for and `/proc` does not know.
        self.open(path)?.take(u64::MAX).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn read_text(&self, path: &str) -> io::Result<String> {
        self.read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn sysctl(&self, name: &str) -> Option<i64> {
        self.read_text(&format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
    }
}

pub fn current_tid() -> Tid {
    Tid(nix::unistd::gettid().as_raw().cast_unsigned())
}

pub fn page_bytes() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |bytes| bytes as usize)
}
