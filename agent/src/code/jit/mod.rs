//! Names code that was made at run time, from the `/tmp/perf-PID.map` that its runtime writes.
//!
//! Most runtimes append to the map, but the JVM writes all of it anew each time it is asked.

mod functions;

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};

use perftap_common::process::{Pid, Stat};
use perftap_common::recording::frame::{Location, changed_unix_ns};
use perftap_common::{clock, private};

use super::Address;
use super::interner::Interner;
use crate::unwind::{Place, Step};
pub use functions::Functions;

/// Over all processes. Functions past it go without names.
const MOST_FUNCTIONS: usize = 200_000;
/// When more than this of a map is unread, only its end is read. Later lines override earlier ones,
/// so the end is right by itself, which the beginning is not.
const MOST_UNREAD_BYTES: u64 = 32 << 20;
/// All maps together are read no faster than this, after a burst of `BURST_BYTES`.
const BYTES_A_SECOND: u64 = 16 << 20;
const BURST_BYTES: u64 = 2 * MOST_UNREAD_BYTES;

const CHUNK_BYTES: u64 = 64 << 10;
/// A map that has grown was only appended to if this much before its old end is unchanged.
const COMPARED_BYTES: u64 = 16 << 10;
/// File times come from a clock that moves once a tick.
const FILE_CLOCK_LAG_NS: u64 = 10_000_000;

/// For each limit, the first process whose map has lost names to it.
#[derive(Clone, Copy, Default)]
pub struct LeftOut {
    too_many: Option<Pid>,
    too_long: Option<Pid>,
    too_fast: Option<Pid>,
}

impl LeftOut {
    pub fn caveats(&self) -> Vec<String> {
        let (length, rate) = (MOST_UNREAD_BYTES >> 20, BYTES_A_SECOND >> 20);
        let limits = [
            (
                self.too_many,
                format!(
                    "takes the perf maps past {MOST_FUNCTIONS} functions, so its later ones have no names"
                ),
            ),
            (
                self.too_long,
                format!("is too long, so only the functions in its last {length} MiB have names"),
            ),
            (
                self.too_fast,
                format!(
                    "was not always read in time, so some samples have no names; perf maps are read at {rate} MiB a second"
                ),
            ),
        ];
        limits.into_iter().filter_map(|(pid, text)| Some(format!("{} {text}", path(pid?)))).collect()
    }
}

/// Bounds how fast maps are read, as a token bucket.
#[derive(Default)]
struct Allowance {
    /// When all that has been read will have been earned back.
    repaid_at_ns: u64,
}

impl Allowance {
    fn take(&mut self, bytes: u64, now_ns: u64) -> bool {
        let nanos = |bytes: u64| bytes * 1_000_000_000 / BYTES_A_SECOND;
        let repaid_at_ns = self.repaid_at_ns.max(now_ns) + nanos(bytes);
        let is_allowed = repaid_at_ns <= now_ns + nanos(BURST_BYTES);
        if is_allowed {
            self.repaid_at_ns = repaid_at_ns;
        }
        is_allowed
    }
}

/// What tells one state of a file from another.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    length: u64,
    changed_unix_ns: u64,
}

#[derive(Default)]
struct PerfMap {
    functions: Functions,
    /// The state of the file that `functions` are from.
    stamp: Option<Stamp>,
    /// Whether the file was so new then that another write may have left its stamp the same.
    is_unsettled: bool,
    /// Counts the changes to the file.
    version: u32,
    read_to: u64,
    /// Whether `read_to` is within a line whose beginning was skipped.
    is_mid_line: bool,
    /// The hash of the [`COMPARED_BYTES`] before `read_to`.
    end_hash: Option<u64>,
    /// Whether the file has been looked at in this pass over the samples.
    is_fresh: bool,
    /// Whether the file has changes that could not be read yet. They may concern any address.
    is_behind: bool,
}

#[derive(Default)]
pub struct PerfMaps {
    maps: HashMap<Pid, PerfMap>,
    allowance: Allowance,
    pub left_out: LeftOut,
}

impl PerfMaps {
    pub fn forget(&mut self, pid: Pid) {
        self.maps.remove(&pid);
    }

    /// Has each map read on when it is next needed.
    pub fn expire(&mut self) {
        for map in self.maps.values_mut() {
            map.is_fresh = false;
        }
    }

    pub fn find(
        &mut self,
        pid: Pid,
        parent: Option<Pid>,
        address: Address,
        time_ns: u64,
        interner: &mut Interner,
    ) -> Option<Place> {
        // A forked Python still has its parent's stubs on its stack. Those are never reused, so the
        // parent's names hold; any other runtime may have put new code there.
        let mut look = |pid, stubs_only| self.look_in(pid, address, time_ns, stubs_only, interner);
        look(pid, false).or_else(|| look(parent?, true))
    }

    fn look_in(
        &mut self,
        pid: Pid,
        address: Address,
        time_ns: u64,
        stubs_only: bool,
        interner: &mut Interner,
    ) -> Option<Place> {
        if self.maps.get(&pid).is_none_or(|map| !map.is_fresh) {
            self.refresh(pid);
        }
        let map = self.maps.get_mut(&pid).filter(|map| !map.is_behind)?;
        let (function, within) =
            map.functions.find(address, time_ns).filter(|(f, _)| f.is_python_stub || !stubs_only)?;
        // What looked like an append may have been a rewrite that left the old end as it was.
        if function.checked_in != map.version {
            let mut line = vec![0; function.line_length.into()];
            let (file, _) = open(pid)?;
            let is_read = file.read_exact_at(&mut line, function.line_at).is_ok();
            let Some(name) = function.name_in(&line).filter(|_| is_read) else {
                map.begin_anew();
                return None;
            };
            let location = || interner.location(Location::Jit(String::from_utf8_lossy(name).into()));
            function.location.get_or_insert_with(location);
            function.checked_in = map.version;
        }
        let step = if function.is_python_stub {
            Step::python_stub(within, function.length)
        } else {
            Step::frame_pointer()
        };
        Some(Place { location: function.location?, step })
    }

    /// Brings a process's functions up to date with its file.
    fn refresh(&mut self, pid: Pid) {
        let others = self.maps.iter().filter(|(other, _)| **other != pid);
        let room = MOST_FUNCTIONS.saturating_sub(others.map(|(_, map)| map.functions.count()).sum());
        let map = self.maps.entry(pid).or_default();
        map.is_fresh = true;
        let Some((file, metadata)) = open(pid) else { return };
        let stamp = Stamp {
            inode: metadata.ino(),
            length: metadata.len(),
            changed_unix_ns: changed_unix_ns(&metadata),
        };
        let is_unchanged = map.stamp == Some(stamp) && !map.is_unsettled;
        if is_unchanged || (map.stamp.is_none() && is_left_over(pid, &metadata)) {
            return;
        }
        if map.is_rewritten(&file, stamp) {
            map.begin_anew();
        }
        let unread = stamp.length - map.read_to;
        map.is_behind = !self.allowance.take(unread.min(MOST_UNREAD_BYTES), clock::monotonic_ns());
        if map.is_behind {
            self.left_out.too_fast.get_or_insert(pid);
            return;
        }
        if unread > MOST_UNREAD_BYTES {
            map.begin_anew();
            (map.read_to, map.is_mid_line) = (stamp.length - MOST_UNREAD_BYTES, true);
            self.left_out.too_long.get_or_insert(pid);
        }
        let age_ns = clock::unix_ns().saturating_sub(stamp.changed_unix_ns);
        // The last change bounds when its lines came true more tightly than the present does.
        let written_ns = clock::monotonic_ns().saturating_sub(age_ns) + FILE_CLOCK_LAG_NS;
        map.read_lines(&file, stamp.length, written_ns, room);
        (map.stamp, map.is_unsettled) = (Some(stamp), age_ns < FILE_CLOCK_LAG_NS);
        map.end_hash = hash_before(&file, map.read_to);
        map.version += 1;
        if map.functions.has_overflowed {
            self.left_out.too_many.get_or_insert(pid);
        }
    }
}

impl PerfMap {
    fn is_rewritten(&self, file: &File, now: Stamp) -> bool {
        let Some(before) = self.stamp else { return false };
        now.inode != before.inode
            || (now != before && now.length <= before.length)
            || hash_before(file, self.read_to) != self.end_hash
    }

    fn begin_anew(&mut self) {
        self.functions.outdate();
        (self.stamp, self.read_to, self.is_mid_line) = (None, 0, false);
    }

    fn read_lines(&mut self, file: &File, end: u64, written_ns: u64, room: usize) {
        let mut buffer = vec![0; CHUNK_BYTES.min(end - self.read_to) as usize];
        while self.read_to < end {
            let chunk = &mut buffer[..CHUNK_BYTES.min(end - self.read_to) as usize];
            if file.read_exact_at(chunk, self.read_to).is_err() {
                return;
            }
            let used = if !chunk.contains(&b'\n') {
                // A short rest is a line that is still being written.
                if !self.is_mid_line && chunk.len() < CHUNK_BYTES as usize {
                    return;
                }
                self.is_mid_line = true;
                chunk.len()
            } else if std::mem::take(&mut self.is_mid_line) {
                chunk.iter().take_while(|byte| **byte != b'\n').count() + 1
            } else {
                self.functions.add_lines(chunk, self.read_to, written_ns, room)
            };
            self.read_to += used as u64;
        }
    }
}

fn hash_before(file: &File, end: u64) -> Option<u64> {
    let length = end.min(COMPARED_BYTES);
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, end - length).ok()?;
    Some(functions::hash(&bytes))
}

fn path(pid: Pid) -> String {
    format!("/tmp/perf-{pid}.map")
}

/// Anyone can write to `/tmp`, so the map must be ours or the process's own.
fn open(pid: Pid) -> Option<(File, Metadata)> {
    let file = private::options().write(false).open(path(pid)).ok()?;
    let metadata = file.metadata().ok().filter(Metadata::is_file)?;
    let is_the_process =
        || std::fs::metadata(format!("/proc/{pid}")).is_ok_and(|p| p.uid() == metadata.uid());
    (metadata.uid() == nix::unistd::geteuid().as_raw() || is_the_process()).then_some((file, metadata))
}

/// Whether an earlier process with the same pid wrote the map. Nobody removes these files.
fn is_left_over(pid: Pid, metadata: &Metadata) -> bool {
    Stat::read(pid).is_some_and(|stat| age_ns(metadata) > stat.id.age_ns() + FILE_CLOCK_LAG_NS)
}

/// Since the last write.
fn age_ns(metadata: &Metadata) -> u64 {
    clock::nanos(metadata.modified().ok().and_then(|written| written.elapsed().ok()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_is_held_to_its_rate_after_a_burst() {
        let mut allowance = Allowance::default();
        let mut take = |seconds: u64| allowance.take(MOST_UNREAD_BYTES, seconds * 1_000_000_000);
        assert_eq!([100, 100, 100, 101, 102, 103].map(&mut take), [true, true, false, false, true, false]);
    }
}
