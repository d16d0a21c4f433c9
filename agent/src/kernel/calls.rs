//! The [`Kernel`] trait, through which the agent makes every perf call.
//!
//! The trait is the only way to `perf_event_open`, to the `PERF_EVENT_IOC_*` requests, to reading an
//! event and to mapping a ring. Calls that treat an event as any other descriptor (`poll`, `fcntl`,
//! `close`, passing it over a socket) do not go through it. Neither do `counter_page` and `bare_read`, with
//! which a thread of the job reads its own counters in as few instructions as it can.
//!
//! The trait also has those other calls whose failure or absence a test must simulate: resource
//! limits, unsharing, pidfds, reading memory, and files of `/proc` and `/sys`. It is not the only way to such files.
//! `perftap_common` reads them directly, and so does code that opens a job's modules.
//!
//! Each method's default body is the real call. A test overrides the few that it needs to simulate an
//! old kernel, a large machine or an errno, and gets the real kernel for the rest.

use std::collections::BTreeSet;
use std::fs::{self, DirEntry, File};
use std::io::{self, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::OnceLock;

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use perf_event_open_sys::{bindings as sys, ioctls};
use perftap_common::cpus;
use perftap_common::event::pmu;
use perftap_common::process::{self, Pid, Tid};

use super::attr::Attr;
use super::count::Count;
use super::ring::Ring;

/// This is for recognising the call in a blocked thread of the job. The agent's own go through [`Kernel`].
pub const IOCTL_NUMBER: i64 = libc::SYS_ioctl;

/// The thread id that opens an event on a whole CPU. It is `perf_event_open`'s pid of -1.
pub const EVERY_THREAD: Tid = Tid(u32::MAX);

/// A performance monitoring unit, as sysfs describes it.
#[derive(Clone, Debug)]
pub struct Pmu {
    /// The `perf_event_attr.type` of its events.
    pub kind: u32,
    /// Whether it is part of the cores. Only such a PMU can follow a thread.
    pub is_core: bool,
    /// The CPUs on which its events are opened, or `None` for any CPU.
    pub cpus: Option<BTreeSet<u32>>,
}

impl Pmu {
    fn read_from_sysfs(device: &DirEntry) -> Option<Self> {
        let read = |name: &str| fs::read_to_string(device.path().join(name)).ok();
        // A core PMU is called "cpu", or has a `cpus` file. An uncore PMU has a `cpumask` file.
        let core_cpus = read("cpus");
        let is_core = core_cpus.is_some() || device.file_name() == "cpu";
        let cpus = core_cpus.or_else(|| read("cpumask")).and_then(|list| cpus::parse_list(&list));
        Some(Self { kind: read("type")?.trim().parse().ok()?, is_core, cpus })
    }
}

/// The system calls that a test can replace. The module's documentation says which those are.
pub trait Kernel: Send + Sync {
    /// Opens an event on one thread. It counts on `cpu` only, or else wherever the thread runs.
    fn open_event(&self, attr: &Attr, tid: Tid, cpu: Option<u32>) -> nix::Result<OwnedFd> {
        self.open_in_group(attr, tid, cpu, None)
    }

    /// Opens an event, as a member of `leader`'s group if that is given.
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
        // SAFETY: `attr` is initialized, states its own size and outlives the call.
        let fd = unsafe {
            perf_event_open_sys::perf_event_open(&raw mut attr, tid.0.cast_signed(), cpu, leader, flags)
        };
        // SAFETY: the kernel has just created this descriptor, so nothing else owns it.
        Errno::result(fd).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
    }

    fn enable(&self, event: BorrowedFd<'_>) -> nix::Result<()> {
        // SAFETY: the request takes no pointer.
        Errno::result(unsafe { ioctls::ENABLE(event.as_raw_fd(), 0) }).map(drop)
    }

    fn disable(&self, event: BorrowedFd<'_>) -> nix::Result<()> {
        // SAFETY: the request takes no pointer.
        Errno::result(unsafe { ioctls::DISABLE(event.as_raw_fd(), 0) }).map(drop)
    }

    /// Restarts the event's timer with a new period. Copies that threads have inherited keep the old one.
    fn set_period(&self, event: BorrowedFd<'_>, period: u64) -> nix::Result<()> {
        // SAFETY: the request reads one word, which outlives the call.
        Errno::result(unsafe { libc::ioctl(event.as_raw_fd(), sys::PERIOD as _, &raw const period) })
            .map(drop)
    }

    /// Returns the kernel's id of an event, which no other event ever has.
    ///
    /// The descriptor is a bare number because the job may have closed it. The result is then `None`.
    fn event_id(&self, event: RawFd) -> Option<u64> {
        let mut id = 0;
        // SAFETY: the request writes one word, to `id`.
        (unsafe { ioctls::ID(event, &raw mut id) } == 0).then_some(id)
    }

    /// Reads an event that was opened with the `read_format` of `attr::counter`.
    fn read_event(&self, event: BorrowedFd<'_>) -> nix::Result<Count> {
        let mut words = [[0; 8]; 3];
        if nix::unistd::read(event, words.as_flattened_mut())? < size_of_val(&words) {
            return Err(Errno::ENODATA);
        }
        let [value, enabled_ns, running_ns] = words.map(u64::from_ne_bytes);
        Ok(Count { value, enabled_ns, running_ns })
    }

    /// Reads a group through its leader. Returns `None` unless the result fills `buffer` exactly.
    fn read_group<'a>(&self, leader: RawFd, buffer: &'a mut [MaybeUninit<u64>]) -> Option<&'a [u64]> {
        let bytes = size_of_val(buffer);
        // The job's threads run this, and libc's `read` is a cancellation point for them.
        // SAFETY: the kernel writes at most `bytes`, which is the buffer's size.
        if unsafe { libc::syscall(libc::SYS_read, leader, buffer.as_mut_ptr(), bytes) } != bytes as _ {
            return None;
        }
        // SAFETY: the kernel has initialized the whole buffer.
        Some(unsafe { std::slice::from_raw_parts(buffer.as_ptr().cast::<u64>(), buffer.len()) })
    }

    /// Maps the ring buffer of `owner`. `data_bytes` must be a power of two, and at least a page.
    fn map_ring(&self, owner: OwnedFd, data_bytes: usize) -> nix::Result<Ring> {
        Ring::map(owner, data_bytes)
    }

    /// Sends an event's records to a ring of the same CPU.
    fn redirect(&self, event: BorrowedFd<'_>, ring: BorrowedFd<'_>) -> nix::Result<()> {
        // SAFETY: the request takes two descriptors and no pointer.
        Errno::result(unsafe { ioctls::SET_OUTPUT(event.as_raw_fd(), ring.as_raw_fd()) }).map(drop)
    }

    /// Copies a piece of a process's memory from each of `addresses`, into equal parts of `into`. Returns the
    /// number of bytes that were copied before the first piece that is not mapped, or that is past the 256th.
    fn read_memory(&self, pid: Pid, addresses: &[u64], into: &mut [u8]) -> nix::Result<usize> {
        let length = into.len() / addresses.len().max(1);
        let mut pieces = [RemoteIoVec { base: 0, len: length }; 256];
        let count = addresses.len().min(pieces.len());
        for (piece, address) in pieces.iter_mut().zip(addresses) {
            piece.base = *address as usize;
        }
        process_vm_readv(
            nix::unistd::Pid::from_raw(pid.0.cast_signed()),
            &mut [IoSliceMut::new(into)],
            &pieces[..count],
        )
    }

    /// Opens a file of `/proc` or `/sys`.
    fn open(&self, path: &str) -> io::Result<File> {
        File::open(path)
    }

    /// Returns those entries of a directory of `/proc` whose names are numbers.
    fn list(&self, directory: &str) -> io::Result<Vec<u32>> {
        let entries = fs::read_dir(directory)?.flatten();
        Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }

    /// Returns the machine's PMUs. They are cached, because reading them takes longer than all the
    /// rest of opening a small window.
    fn pmus(&self) -> Vec<Pmu> {
        static PMUS: OnceLock<Vec<Pmu>> = OnceLock::new();
        // With `get_or_init`, a child that is forked during the first call would wait for ever.
        if let Some(pmus) = PMUS.get() {
            return pmus.clone();
        }
        let devices = fs::read_dir(pmu::DEVICES).into_iter().flatten().flatten();
        let pmus: Vec<Pmu> = devices.filter_map(|device| Pmu::read_from_sysfs(&device)).collect();
        let _ = PMUS.set(pmus.clone());
        pmus
    }

    /// Returns the soft limit on a resource, or 0 if it cannot be read.
    fn soft_limit(&self, resource: Resource) -> u64 {
        getrlimit(resource).map_or(0, |(soft, _)| soft)
    }

    /// Whether the process has root's privileges, to which the limit on locked memory does not apply.
    fn is_root(&self) -> bool {
        nix::unistd::geteuid().is_root()
    }

    /// Gives the calling thread a descriptor table of its own, and closes every descriptor from
    /// `first` upwards in it. This needs Linux 5.9.
    ///
    /// # Safety
    /// The calling thread must never again use or drop a descriptor that this closes.
    unsafe fn unshare_and_close_from(&self, first: u32) -> nix::Result<()> {
        // SAFETY: only the thread's own table loses descriptors, and the caller gives those up.
        let outcome =
            unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
        Errno::result(outcome).map(drop)
    }

    /// Whether this process is known to have no child. The call neither blocks nor reaps.
    fn is_childless(&self) -> bool {
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT | WaitPidFlag::__WALL;
        // A seccomp filter may kill the job for a call that it does not expect.
        seccomp_filters().is_none() && waitid(Id::All, peek) == Err(Errno::ECHILD)
    }

    fn unshare(&self, flags: CloneFlags) -> nix::Result<()> {
        nix::sched::unshare(flags)
    }

    /// Opens a pidfd, which becomes readable when the process ends. This needs Linux 5.3.
    fn open_pidfd(&self, pid: Pid) -> nix::Result<OwnedFd> {
        // SAFETY: the call takes no pointer.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.0, 0) })?;
        // SAFETY: the kernel has just created this descriptor, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
    }
}

/// The real kernel.
pub struct Linux;

impl Kernel for Linux {}

impl dyn Kernel + '_ {
    /// Reads a whole file of `/proc` or `/sys`.
    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(4096);
        // `take` keeps `read_to_end` from asking for the file's size, which `/proc` does not know.
        self.open(path)?.take(u64::MAX).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn read_text(&self, path: &str) -> io::Result<String> {
        self.read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn online_cpus(&self) -> Option<BTreeSet<u32>> {
        cpus::parse_list(&self.read_text(cpus::ONLINE).ok()?)
    }

    /// Returns the value of the sysctl `kernel.NAME`.
    pub fn sysctl(&self, name: &str) -> Option<i64> {
        self.read_text(&format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
    }
}

/// Returns a value that changes when the calling thread gains a seccomp filter, or `None` if it has none.
pub fn seccomp_filters() -> Option<String> {
    match (&Linux as &dyn Kernel).read_text("/proc/thread-self/status") {
        Ok(status) => seccomp_filters_in(&status).map(String::from),
        // These are the errors with which a filter refuses the very read.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EACCES | libc::ENOSYS)) => {
            Some("unknown".into())
        }
        Err(_) => None,
    }
}

/// Returns the same from the text of a thread's `status`.
pub fn seccomp_filters_in(status: &str) -> Option<&str> {
    if process::field(status, "Seccomp")? == "0" {
        return None;
    }
    // The kernel shows the number of filters since Linux 5.9.
    Some(process::field(status, "Seccomp_filters").unwrap_or("some"))
}
