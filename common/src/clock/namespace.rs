//! Finds out how far this process's time namespace shifts its clocks from those of the initial namespace.
//!
//! A process changes its namespace at `fork`, `setns` or a restore from a checkpoint, and not all of
//! those can be hooked. So each offset is cached with the distance between two clocks, which the
//! change moves, and is read again when that distance has moved. Nothing here allocates or locks,
//! since signal handlers read the clock.

use std::ffi::CStr;
use std::io::Write;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use nix::time::ClockId;
use nix::unistd::{getppid, gettid};

use super::posix::read;

/// The kernel gives the initial namespace a fixed inode number.
const INITIAL_NAMESPACE: &[u8] = b"time:[4026531834]";

/// The boot clock has no coarse form, so its distance from another clock varies with the reading.
const BOOT_TOLERANCE_NS: u64 = 1_000_000;

/// From this version of Linux on, the start times in `/proc` are shifted by the reader's offset.
const FIRST_KERNEL_TO_SHIFT_STARTS: KernelVersion = KernelVersion { major: 5, minor: 11 };

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct KernelVersion {
    major: u32,
    minor: u32,
}

static MONOTONIC: CachedOffset = CachedOffset::new();
static BOOT: CachedOffset = CachedOffset::new();
static START_TIMES: CachedOffset = CachedOffset::new();

/// Returns what the namespace adds to `CLOCK_MONOTONIC`.
pub fn monotonic_offset_ns() -> i64 {
    // Both coarse clocks move at the same tick, so their distance is exact.
    let distance = || distance(ClockId::CLOCK_REALTIME_COARSE, ClockId::CLOCK_MONOTONIC_COARSE);
    MONOTONIC.get(distance, 0, || read_offset("monotonic"))
}

/// Returns what the namespace adds to `CLOCK_BOOTTIME`.
pub fn boot_offset_ns() -> i64 {
    BOOT.get(boot_distance, BOOT_TOLERANCE_NS, || read_offset("boottime"))
}

/// Returns what the kernel adds to the start times that this process reads in `/proc`.
pub fn start_time_offset_ns() -> i64 {
    START_TIMES.get(boot_distance, BOOT_TOLERANCE_NS, || match read_offset("boottime")? {
        0 => Some(0),
        _ if kernel_version().is_some_and(|version| version < FIRST_KERNEL_TO_SHIFT_STARTS) => Some(0),
        offset_ns => Some(offset_ns),
    })
}

fn boot_distance() -> i64 {
    distance(ClockId::CLOCK_REALTIME, ClockId::CLOCK_BOOTTIME)
}

fn distance(first: ClockId, second: ClockId) -> i64 {
    read(first).unwrap_or(0).wrapping_sub(read(second).unwrap_or(0)).cast_signed()
}

struct CachedOffset {
    offset_ns: AtomicI64,
    /// The distance between two clocks when the offset was read.
    distance_ns: AtomicI64,
}

impl CachedOffset {
    const fn new() -> Self {
        Self { offset_ns: AtomicI64::new(0), distance_ns: AtomicI64::new(i64::MIN) }
    }

    /// Returns the offset, after calling `look_up` if `distance` has moved by more than `tolerance_ns`.
    fn get(&self, distance: impl Fn() -> i64, tolerance_ns: u64, look_up: impl Fn() -> Option<i64>) -> i64 {
        let known_ns = self.distance_ns.load(Acquire);
        let has_moved = || distance().abs_diff(known_ns) > tolerance_ns;
        // A tick or a preemption may come between the two clocks' readings, but hardly twice in a row.
        if (0..2).all(|_| has_moved()) {
            // The caller may be a signal handler, so `errno` is restored afterwards.
            let (errno, distance_ns) = (Errno::last_raw(), distance());
            // A process that has lost sight of `/proc` is most likely still in the same namespace.
            if let Some(offset_ns) = look_up() {
                self.offset_ns.store(offset_ns, Relaxed);
            }
            self.distance_ns.store(distance_ns, Release);
            Errno::set_raw(errno);
        }
        self.offset_ns.load(Relaxed)
    }
}

/// Reads the offset of one clock in the calling thread's namespace.
///
/// A process's `timens_offsets` describes the namespace of its future children. After `unshare` that
/// is not its own, and then its parent's file usually describes its own.
fn read_offset(clock: &str) -> Option<i64> {
    let (mut own_link, mut other_link, mut path, mut text) = ([0; 32], [0; 32], [0; 64], [0; 256]);
    let own = read_link(c"/proc/thread-self/ns/time", &mut own_link)?;
    if own == INITIAL_NAMESPACE {
        return Some(0);
    }
    // "self" has no namespaces once the main thread has ended, but the thread's own number has.
    for task in [None, Some(gettid()), Some(getppid())] {
        if read_link(proc_path(task, "ns/time_for_children", &mut path)?, &mut other_link) == Some(own) {
            return parse_offset(read_text(proc_path(task, "timens_offsets", &mut path)?, &mut text)?, clock);
        }
    }
    None
}

/// Parses `timens_offsets`. Each line has a clock's name, seconds that may be negative, and nanoseconds
/// that are not.
pub fn parse_offset(text: &str, clock: &str) -> Option<i64> {
    let mut fields = text.lines().find_map(|line| line.strip_prefix(clock))?.split_whitespace();
    let seconds: i64 = fields.next()?.parse().ok()?;
    seconds.checked_mul(1_000_000_000)?.checked_add(fields.next()?.parse().ok()?)
}

fn kernel_version() -> Option<KernelVersion> {
    let mut buffer = [0; 128];
    let mut numbers = read_text(c"/proc/sys/kernel/osrelease", &mut buffer)?.split(['.', '-']);
    Some(KernelVersion { major: numbers.next()?.parse().ok()?, minor: numbers.next()?.parse().ok()? })
}

/// Writes the path of a task's file into `buffer`. A `task` of `None` means `/proc/self`.
fn proc_path<'a>(task: Option<nix::unistd::Pid>, file: &str, buffer: &'a mut [u8]) -> Option<&'a CStr> {
    let mut rest = &mut *buffer;
    let written = match task {
        Some(task) => write!(rest, "/proc/{task}/{file}\0"),
        None => write!(rest, "/proc/self/{file}\0"),
    };
    written.ok()?;
    CStr::from_bytes_until_nul(buffer).ok()
}

fn read_link<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    // SAFETY: `path` is a C string, and the kernel writes no more than the buffer's length.
    let length = unsafe { libc::readlink(path.as_ptr(), buffer.as_mut_ptr().cast(), buffer.len()) };
    buffer.get(..usize::try_from(length).ok()?)
}

fn read_text<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a str> {
    let file = nix::fcntl::open(path, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
    let length = nix::unistd::read(&file, buffer).ok()?;
    str::from_utf8(&buffer[..length]).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nanoseconds_of_a_negative_offset_count_forwards() {
        let text = "monotonic       86400         5\nboottime         -2 250000000\n";
        assert_eq!(parse_offset(text, "monotonic"), Some(86_400_000_000_005));
        assert_eq!(parse_offset(text, "boottime"), Some(-1_750_000_000));
    }
}
