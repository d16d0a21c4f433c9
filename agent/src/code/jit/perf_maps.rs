//! Follows the perf maps of the measured processes as their runtimes write them.
//!
//! Most runtimes append to their map, but the JVM rewrites all of it each time it is asked. Both the
//! memory and the time that maps take are bounded, and a caveat says when a bound has cost names.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};

use perftap_common::clock;
use perftap_common::jit::perf_map;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{JitRuntime, Location, changed_unix_ns};

use super::functions::{self, JitFunctions};
use super::map_place::MapPlace;
use crate::code::interner::Interner;
use crate::code::module_files::FILE_CLOCK_LAG_NS;
use crate::kernel::Kernel;
use crate::proc::Address;
use crate::runtime::QuickMap;
use crate::unwind::{Arch, CodePoint, Step};

/// The limit on functions over all processes. Further functions get no names.
const MAX_FUNCTIONS: usize = 200_000;
/// When more than this of a map is unread, only its end is read. Later lines override earlier ones,
/// so the end is correct by itself, which the beginning is not.
const MAX_UNREAD_BYTES: u64 = 32 << 20;
/// All maps together are read no faster than this, after a burst of `MAX_BURST_BYTES`.
const MAX_BYTES_PER_SECOND: u64 = 16 << 20;
const MAX_BURST_BYTES: u64 = 2 * MAX_UNREAD_BYTES;

/// A map is read in chunks of this size.
const CHUNK_BYTES: u64 = 64 << 10;
/// A map that has grown counts as appended to if this much before its old end is unchanged.
const COMPARED_BYTES: u64 = 16 << 10;

/// The `/tmp` of this many processes is held open, where it is not ours.
const MAX_HELD_DIRECTORIES: usize = 8;

/// For each limit, the first process whose map has lost names to it.
#[derive(Clone, Copy, Default)]
pub struct LimitsHit {
    too_many: Option<Pid>,
    too_long: Option<Pid>,
    too_fast: Option<Pid>,
    /// This is the pid in the name of the file.
    shared: Option<Pid>,
}

impl LimitsHit {
    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        if let Some(path) = self.too_many.map(map_path) {
            caveats.push(format!(
                "{path} takes the perf maps past {MAX_FUNCTIONS} functions, so its later ones have no names"
            ));
        }
        if let Some(path) = self.too_long.map(map_path) {
            let length = MAX_UNREAD_BYTES >> 20;
            caveats.push(format!(
                "{path} is too long, so only the functions in its last {length} MiB have names"
            ));
        }
        if let Some(path) = self.too_fast.map(map_path) {
            let rate = MAX_BYTES_PER_SECOND >> 20;
            caveats.push(format!(
                "{path} was not always read in time, so some samples have no names; \
                 perf maps are read at {rate} MiB a second"
            ));
        }
        if let Some(path) = self.shared.map(map_path) {
            caveats.push(format!(
                "processes in several pid namespaces write {path}, so it gives no names; give each its own /tmp, \
                 or have them write jitdumps"
            ));
        }
        caveats
    }
}

/// Bounds how fast maps are read.
#[derive(Default)]
struct TokenBucket {
    /// The time at which the bucket will be full again.
    full_at_ns: u64,
}

impl TokenBucket {
    /// Takes the tokens for `bytes`. Returns false, and takes none, if the bucket has too few.
    fn take(&mut self, bytes: u64, now_ns: u64) -> bool {
        let refill_ns = |bytes: u64| bytes * 1_000_000_000 / MAX_BYTES_PER_SECOND;
        let full_at_ns = self.full_at_ns.max(now_ns) + refill_ns(bytes);
        let is_allowed = full_at_ns <= now_ns + refill_ns(MAX_BURST_BYTES);
        if is_allowed {
            self.full_at_ns = full_at_ns;
        }
        is_allowed
    }
}

/// The metadata that tells one state of a file from another.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FileStamp {
    inode: u64,
    length: u64,
    changed_unix_ns: u64,
}

/// What has been read of one process's map.
struct PerfMap {
    place: MapPlace,
    functions: JitFunctions,
    /// The state of the file that `functions` are from.
    stamp: Option<FileStamp>,
    /// Whether the file had only just been written then, so that another write may have left its stamp
    /// the same.
    may_have_changed_unseen: bool,
    /// The number of times that changes to the file have been read.
    version: u32,
    /// The offset in the file up to which it has been read.
    read_to: u64,
    /// Whether `read_to` is within a line whose beginning was skipped.
    is_mid_line: bool,
    /// The hash of the [`COMPARED_BYTES`] before `read_to`.
    end_hash: Option<u64>,
    /// Whether the file has been checked for changes in this pass over the rings.
    is_checked_in_pass: bool,
    /// Whether the file has changes that could not be read yet. They may concern any address.
    is_behind: bool,
    /// Whether another process writes the same file, so that no line is known to be this one's.
    is_shared: bool,
}

/// The perf maps of all measured processes.
pub struct PerfMaps {
    kernel: &'static dyn Kernel,
    maps: QuickMap<Pid, PerfMap>,
    read_budget: TokenBucket,
    pub limits_hit: LimitsHit,
}

impl PerfMaps {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        Self {
            kernel,
            maps: QuickMap::default(),
            read_budget: TokenBucket::default(),
            limits_hit: LimitsHit::default(),
        }
    }

    /// Drops the map of a process that has exited or called `exec`.
    pub fn remove(&mut self, pid: Pid) {
        self.maps.remove(&pid);
    }

    /// Makes the next lookup in each map check its file for changes.
    pub fn end_pass(&mut self) {
        for map in self.maps.values_mut() {
            map.is_checked_in_pass = false;
        }
    }

    pub fn forget_locations(&mut self) {
        for map in self.maps.values_mut() {
            map.functions.forget_locations();
        }
    }

    pub fn runtime(&mut self, pid: Pid) -> JitRuntime {
        self.current_map(pid).place.runtime.clone()
    }

    /// Returns a number that changes whenever a process's map may have. It is 0 while there is no map.
    pub fn version(&mut self, pid: Pid) -> u32 {
        self.current_map(pid).version
    }

    /// Whether a process's map has a function at `address` now.
    pub fn lists(&mut self, pid: Pid, address: Address) -> bool {
        let map = self.current_map(pid);
        !map.is_behind && map.functions.find(address, u64::MAX).is_some()
    }

    /// Returns the name of the function that was at `address` at `time_ns`.
    pub fn name_at(&mut self, pid: Pid, address: Address, time_ns: u64) -> Option<String> {
        self.current_map(pid).read_name(address, time_ns)
    }

    /// Looks up an address of `pid` in that process's map, and then among its parent's Python trampolines.
    pub fn look_up(
        &mut self,
        pid: Pid,
        parent: Option<Pid>,
        address: Address,
        time_ns: u64,
        interner: &mut Interner,
    ) -> Option<CodePoint> {
        // A forked Python still has its parent's trampolines on its stack. Their addresses are never
        // reused, so the parent's names hold. Any other runtime may have put new code at an address.
        self.look_up_in_map(pid, address, time_ns, false, interner)
            .or_else(|| self.look_up_in_map(parent?, address, time_ns, true, interner))
    }

    fn look_up_in_map(
        &mut self,
        pid: Pid,
        address: Address,
        time_ns: u64,
        trampolines_only: bool,
        interner: &mut Interner,
    ) -> Option<CodePoint> {
        let map = self.current_map(pid);
        if map.is_behind {
            return None;
        }
        let (function, offset) = map.functions.find(address, time_ns)?;
        let step = if function.is_python_trampoline {
            Step::in_python_trampoline(Arch::NATIVE, offset, function.length)
        } else if trampolines_only {
            return None;
        } else {
            Step::frame_pointer()
        };
        if let Some(location) = function.location.filter(|_| function.checked_version == map.version) {
            return Some(CodePoint { location, step });
        }
        let location = interner.intern_location(Location::Jit(map.read_name(address, time_ns)?));
        let (function, _) = map.functions.find(address, time_ns)?;
        function.checked_version = map.version;
        Some(CodePoint { location: *function.location.get_or_insert(location), step })
    }

    /// Returns a process's map, which is checked for changes once in each pass.
    fn current_map(&mut self, pid: Pid) -> &mut PerfMap {
        if self.maps.get(&pid).is_none_or(|map| !map.is_checked_in_pass) {
            self.refresh(pid);
        }
        self.maps.get_mut(&pid).expect("a refresh adds the map")
    }

    fn add_map(&mut self, pid: Pid, may_hold_directory: bool) {
        let mut new = PerfMap::new(MapPlace::find(self.kernel, pid, may_hold_directory));
        for other in self.maps.values_mut() {
            if new.place.collides_with(&other.place) {
                (new.is_shared, other.is_shared, other.is_checked_in_pass) = (true, true, false);
            }
        }
        self.maps.insert(pid, new);
    }

    /// Brings a process's functions up to date with its file.
    fn refresh(&mut self, pid: Pid) {
        let (mut max_functions, mut held_directories) = (MAX_FUNCTIONS, 0);
        for (_, other) in self.maps.iter().filter(|(other, _)| **other != pid) {
            max_functions = max_functions.saturating_sub(other.functions.count());
            held_directories += usize::from(other.place.holds_directory());
        }
        if !self.maps.contains_key(&pid) {
            self.add_map(pid, held_directories < MAX_HELD_DIRECTORIES);
        }
        let Some(map) = self.maps.get_mut(&pid) else { return };
        map.is_checked_in_pass = true;
        let Some((file, metadata)) = map.place.open() else { return };
        if map.is_shared {
            map.is_behind = true;
            self.limits_hit.shared.get_or_insert(map.place.runtime.own_pid);
            return;
        }
        let stamp = FileStamp {
            inode: metadata.ino(),
            length: metadata.len(),
            changed_unix_ns: changed_unix_ns(&metadata),
        };
        let is_unchanged = map.stamp == Some(stamp) && !map.may_have_changed_unseen;
        if is_unchanged || (map.stamp.is_none() && map.is_from_earlier_process(&metadata)) {
            return;
        }
        if map.is_rewritten(&file, stamp) {
            map.restart();
        }
        let unread = stamp.length - map.read_to;
        map.is_behind = !self.read_budget.take(unread.min(MAX_UNREAD_BYTES), clock::monotonic_ns());
        if map.is_behind {
            self.limits_hit.too_fast.get_or_insert(pid);
            return;
        }
        if unread > MAX_UNREAD_BYTES {
            map.restart();
            (map.read_to, map.is_mid_line) = (stamp.length - MAX_UNREAD_BYTES, true);
            self.limits_hit.too_long.get_or_insert(pid);
        }
        let age_ns = clock::unix_ns().saturating_sub(stamp.changed_unix_ns);
        // The time of the file's last change is a tighter bound on its lines than the present is.
        let written_ns = clock::monotonic_ns().saturating_sub(age_ns) + FILE_CLOCK_LAG_NS;
        map.read_lines(&file, stamp.length, written_ns, max_functions);
        (map.stamp, map.may_have_changed_unseen) = (Some(stamp), age_ns < FILE_CLOCK_LAG_NS);
        map.end_hash = hash_before(&file, map.read_to);
        map.version += 1;
        if map.functions.has_overflowed {
            self.limits_hit.too_many.get_or_insert(pid);
        }
    }
}

impl PerfMap {
    fn new(place: MapPlace) -> Self {
        Self {
            place,
            functions: JitFunctions::default(),
            stamp: None,
            may_have_changed_unseen: false,
            version: 0,
            read_to: 0,
            is_mid_line: false,
            end_hash: None,
            is_checked_in_pass: false,
            is_behind: false,
            is_shared: false,
        }
    }

    /// Reads the name of the function that was at `address` at `time_ns` from its line.
    fn read_name(&mut self, address: Address, time_ns: u64) -> Option<String> {
        let (function, _) = self.functions.find(address, time_ns)?;
        let mut line = vec![0; function.line_length.into()];
        let is_read = self.place.open()?.0.read_exact_at(&mut line, function.line_offset).is_ok();
        let name =
            function.name_in(&line).filter(|_| is_read).map(|name| String::from_utf8_lossy(name).into());
        // What looked like an append may have been a rewrite that left the old end as it was.
        if name.is_none() {
            self.restart();
        }
        name
    }

    /// Whether an earlier process with the same pid wrote the file. Nobody removes these files.
    fn is_from_earlier_process(&self, metadata: &Metadata) -> bool {
        age_ns(metadata) > self.place.runtime.process.age_ns() + FILE_CLOCK_LAG_NS
    }

    /// Whether the file has changed in any other way than by an append.
    fn is_rewritten(&self, file: &File, now: FileStamp) -> bool {
        let Some(before) = self.stamp else { return false };
        now.inode != before.inode
            || (now != before && now.length <= before.length)
            || hash_before(file, self.read_to) != self.end_hash
    }

    /// Outdates all functions, so that the file is read again from its start.
    fn restart(&mut self) {
        self.functions.mark_outdated();
        (self.stamp, self.read_to, self.is_mid_line) = (None, 0, false);
    }

    /// Adds the complete lines between `read_to` and `end`. A line that is longer than a chunk is skipped.
    fn read_lines(&mut self, file: &File, end: u64, written_ns: u64, max_functions: usize) {
        let mut buffer = vec![0; CHUNK_BYTES.min(end - self.read_to) as usize];
        while self.read_to < end {
            let chunk = &mut buffer[..CHUNK_BYTES.min(end - self.read_to) as usize];
            if file.read_exact_at(chunk, self.read_to).is_err() {
                return;
            }
            let used = if !chunk.contains(&b'\n') {
                // A short chunk with no newline is a line that is still being written.
                if !self.is_mid_line && chunk.len() < CHUNK_BYTES as usize {
                    return;
                }
                self.is_mid_line = true;
                chunk.len()
            } else if std::mem::take(&mut self.is_mid_line) {
                chunk.iter().take_while(|byte| **byte != b'\n').count() + 1
            } else {
                self.functions.add_lines(chunk, self.read_to, written_ns, max_functions)
            };
            self.read_to += used as u64;
        }
    }
}

/// Returns the hash of the [`COMPARED_BYTES`] before the offset `end`.
fn hash_before(file: &File, end: u64) -> Option<u64> {
    let length = end.min(COMPARED_BYTES);
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, end - length).ok()?;
    Some(functions::hash(&bytes))
}

fn map_path(pid: Pid) -> String {
    perf_map::path("/tmp", pid)
}

/// Returns the time since the file was last written.
fn age_ns(metadata: &Metadata) -> u64 {
    clock::nanos(metadata.modified().ok().and_then(|written| written.elapsed().ok()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_is_limited_to_its_rate_after_a_burst() {
        let mut read_budget = TokenBucket::default();
        let mut take = |seconds: u64| read_budget.take(MAX_UNREAD_BYTES, seconds * 1_000_000_000);
        assert_eq!([100, 100, 100, 101, 102, 103].map(&mut take), [true, true, false, false, true, false]);
    }
}
