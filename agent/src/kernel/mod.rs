//! The one seam before the kernel.
//!
//! Each method's body is the real call. A test overrides the few that it needs, to play an old
//! kernel, a large machine or any errno, and gets the real kernel for the rest.

pub mod attr;
pub mod explain;
pub mod group;
pub mod held;
mod ring;
pub mod seccomp;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{SysconfVar, sysconf};
use perf_event_open_sys::{bindings as sys, ioctls};
use perftap_common::cpus;
use perftap_common::event::pmu;
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::Reading;

pub use attr::Attr;
pub use ring::Ring;

/// What reading a counter gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub value: u64,
    pub enabled_ns: u64,
    pub running_ns: u64,
}

impl Count {
    /// Only the PMU has too few slots; for other events a difference of the times is noise.
    pub fn since(self, then: Self, may_take_turns: bool) -> Reading {
        let enabled = self.enabled_ns.saturating_sub(then.enabled_ns);
        let running = self.running_ns.saturating_sub(then.running_ns);
        let shared = (may_take_turns && enabled > 0).then_some((enabled, running.min(enabled)));
        Reading { value: self.value.saturating_sub(then.value), shared }
    }

    /// A hybrid CPU has an event for each kind of core. Each was enabled all the time, and ran while
    /// the thread was on its kind.
    pub fn with_other_core(self, other: Self) -> Self {
        Self {
            value: self.value.saturating_add(other.value),
            enabled_ns: self.enabled_ns.min(other.enabled_ns),
            running_ns: self.running_ns.saturating_add(other.running_ns),
        }
    }
}

/// In place of a thread, for an event on a whole CPU.
pub const EVERY_THREAD: Tid = Tid(u32::MAX);

/// A source of hardware events.
#[derive(Clone, Debug)]
pub struct Pmu {
    /// The `type` of its events.
    pub kind: u32,
    /// Whether it is part of the cores, and so can follow a thread.
    pub is_core: bool,
    /// Where its events are opened, unless anywhere.
    pub cpus: Option<BTreeSet<u32>>,
}

pub trait Kernel: Send + Sync {
    /// Opens an event on one thread: on one CPU, or wherever it runs.
    fn open_event(&self, attr: &Attr, tid: Tid, cpu: Option<u32>) -> nix::Result<OwnedFd> {
        self.open_in_group(attr, tid, cpu, None)
    }

    fn open_in_group(
        &self,
        attr: &Attr,
        tid: Tid,
        cpu: Option<u32>,
        leader: Option<BorrowedFd<'_>>,
    ) -> nix::Result<OwnedFd> {
        let leader = leader.map_or(-1, |leader| leader.as_raw_fd());
        let mut attr = *attr;
        let (cpu, flags) = (cpu.map_or(-1, u32::cast_signed), sys::PERF_FLAG_FD_CLOEXEC.into());
        // SAFETY: `attr` is whole, states its own size and outlives the call.
        let fd = unsafe {
            perf_event_open_sys::perf_event_open(&raw mut attr, tid.0.cast_signed(), cpu, leader, flags)
        };
        // SAFETY: the kernel has just given us this descriptor.
        Errno::result(fd).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
    }

    fn enable(&self, event: BorrowedFd<'_>) -> nix::Result<()> {
        // SAFETY: the request takes no memory.
        Errno::result(unsafe { ioctls::ENABLE(event.as_raw_fd(), 0) }).map(drop)
    }

    fn disable(&self, event: BorrowedFd<'_>) -> nix::Result<()> {
        // SAFETY: the request takes no memory.
        Errno::result(unsafe { ioctls::DISABLE(event.as_raw_fd(), 0) }).map(drop)
    }

    /// Restarts the event's timer with a full period. Copies that threads have inherited keep theirs.
    fn set_period(&self, event: BorrowedFd<'_>, period: u64) -> nix::Result<()> {
        // SAFETY: the request reads one word, which outlives the call.
        Errno::result(unsafe { libc::ioctl(event.as_raw_fd(), sys::PERIOD as _, &raw const period) })
            .map(drop)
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

    /// They are read once: that takes longer than all else that opens a small window.
    fn pmus(&self) -> Vec<Pmu> {
        static PMUS: OnceLock<Vec<Pmu>> = OnceLock::new();
        let describe = |device: std::fs::DirEntry| {
            let read = |name: &str| std::fs::read_to_string(device.path().join(name)).ok();
            // A core's PMU is called "cpu", or lists its `cpus`. One of a package has a `cpumask`.
            let of_cores = read("cpus");
            let is_core = of_cores.is_some() || device.file_name() == "cpu";
            let cpus = of_cores.or_else(|| read("cpumask")).and_then(|list| cpus::parse_list(&list));
            Some(Pmu { kind: read("type")?.trim().parse().ok()?, is_core, cpus })
        };
        let read_all =
            || std::fs::read_dir(pmu::DEVICES).into_iter().flatten().flatten().filter_map(describe).collect();
        // Not `get_or_init`, which a child that is forked meanwhile would wait on for ever.
        PMUS.get().cloned().unwrap_or_else(|| {
            let pmus: Vec<Pmu> = read_all();
            let _ = PMUS.set(pmus.clone());
            pmus
        })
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

    /// Whether this process is known to have no child. It waits for none, and changes nothing.
    fn is_childless(&self) -> bool {
        let look = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT | WaitPidFlag::__WALL;
        // A filter may kill for a call that it does not expect.
        seccomp::filters().is_none() && waitid(Id::All, look) == Err(Errno::ECHILD)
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

    pub fn online_cpus(&self) -> Option<BTreeSet<u32>> {
        cpus::parse_list(&self.read_text(cpus::ONLINE).ok()?)
    }

    pub fn sysctl(&self, name: &str) -> Option<i64> {
        self.read_text(&format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
    }
}

pub fn current_tid() -> Tid {
    Tid(nix::unistd::gettid().as_raw().cast_unsigned())
}

/// The size of a page of memory.
pub fn page_bytes() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |bytes| bytes as usize)
}
