//! Names code that was made at run time, from the `/tmp/perf-PID.map` that its runtime writes.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};

use perftap_common::process::{Pid, Stat};
use perftap_common::recording::frame::Location;
use perftap_common::{clock, private};

use super::Address;
use crate::collect::interner::Interner;
use crate::collect::unwind::{Place, Step};

/// Over all processes. Functions past it go without names.
const MOST_FUNCTIONS: usize = 200_000;
const LONGEST_NAME: usize = 1024;
const CHUNK_BYTES: usize = 64 * 1024;

/// The prefix of the stubs that CPython calls each Python function through.
const PYTHON_STUB: &[u8] = b"py::";

/// Names stay in the file until a sample needs them.
#[derive(Debug, PartialEq, Eq)]
pub struct Function {
    pub length: u32,
    name_at: u64,
    name_length: u16,
    is_python_stub: bool,
    /// The map has no times. If the function replaced another, we know only that it had done so by then.
    certain_since_ns: u64,
    location: Option<u32>,
}

/// The functions of one map, by start. Pure.
#[derive(Debug, Default)]
pub struct Functions(BTreeMap<Address, Function>);

impl Functions {
    /// Takes in the whole lines of `text`, which is at `position` in its file, and returns their length.
    pub fn add_lines(&mut self, text: &[u8], position: u64, now_ns: u64, room: usize) -> usize {
        let mut used = 0;
        for line in text.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n")) {
            used += line.len();
            let Some((start, length, name)) = parse_line(line) else { continue };
            let end = Address(start.0.saturating_add(length.into()));
            let before = self.0.range(..end).rev();
            let replaced: Vec<Address> = before
                .take_while(|(at, old)| at.0.saturating_add(old.length.into()) > start.0)
                .map(|(at, _)| *at)
                .collect();
            replaced.iter().for_each(|at| _ = self.0.remove(at));
            if self.0.len() < room {
                let function = Function {
                    length,
                    name_at: position + (used - name.len()) as u64,
                    name_length: name.trim_ascii_end().len().min(LONGEST_NAME) as u16,
                    is_python_stub: name.starts_with(PYTHON_STUB),
                    certain_since_ns: if replaced.is_empty() { 0 } else { now_ns },
                    location: None,
                };
                self.0.insert(start, function);
            }
        }
        used
    }

    /// The function at `address`, and how far into it that is.
    pub fn find(&mut self, address: Address, time_ns: u64) -> Option<(&mut Function, u64)> {
        let (start, function) = self.0.range_mut(..=address).next_back()?;
        let within = address.0 - start.0;
        (within < function.length.into() && time_ns >= function.certain_since_ns)
            .then_some((function, within))
    }
}

/// `START SIZE NAME`, the numbers in hex. The name keeps the line's end.
fn parse_line(line: &[u8]) -> Option<(Address, u32, &[u8])> {
    let mut fields = line.splitn(3, |byte| *byte == b' ');
    let mut number =
        || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?.trim_start_matches("0x"), 16).ok();
    let (start, length) = (number()?, u32::try_from(number()?).ok().filter(|length| *length > 0)?);
    Some((Address(start), length, fields.next()?))
}

#[derive(Default)]
struct PerfMap {
    functions: Functions,
    inode: u64,
    read_to: u64,
    is_fresh: bool,
}

#[derive(Default)]
pub struct PerfMaps(HashMap<Pid, PerfMap>);

impl PerfMaps {
    pub fn forget(&mut self, pid: Pid) {
        self.0.remove(&pid);
    }

    /// Has each map read on when it is next needed.
    pub fn expire(&mut self) {
        self.0.values_mut().for_each(|map| map.is_fresh = false);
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
        if self.0.get(&pid).is_none_or(|map| !map.is_fresh) {
            let others: usize =
                self.0.iter().filter(|(other, _)| **other != pid).map(|(_, map)| map.functions.0.len()).sum();
            self.0.entry(pid).or_default().read_on(pid, MOST_FUNCTIONS.saturating_sub(others));
        }
        let map = self.0.get_mut(&pid)?;
        let (function, within) =
            map.functions.find(address, time_ns).filter(|(f, _)| f.is_python_stub || !stubs_only)?;
        if function.location.is_none() {
            let mut name = vec![0; function.name_length.into()];
            let (file, _) = open(pid).filter(|(_, metadata)| metadata.ino() == map.inode)?;
            file.read_exact_at(&mut name, function.name_at).ok()?;
            function.location = Some(interner.location(Location::Jit(String::from_utf8_lossy(&name).into())));
        }
        let step = if function.is_python_stub {
            Step::python_stub(within, function.length)
        } else {
            Step::frame_pointer()
        };
        Some(Place { location: function.location?, step })
    }
}

impl PerfMap {
    fn read_on(&mut self, pid: Pid, room: usize) {
        self.is_fresh = true;
        let Some((file, metadata)) = open(pid) else { return };
        if metadata.ino() != self.inode || metadata.len() < self.read_to {
            if is_left_over(pid, &metadata) {
                return;
            }
            *self = Self { inode: metadata.ino(), is_fresh: true, ..Self::default() };
        }
        // The last write bounds when its lines came true more tightly than the present does.
        let written_ns = clock::monotonic_ns().saturating_sub(age_ns(&metadata)) + FILE_CLOCK_LAG_NS;
        while self.read_to < metadata.len() {
            let mut chunk = vec![0; CHUNK_BYTES.min((metadata.len() - self.read_to) as usize)];
            let Ok(length) = file.read_at(&mut chunk, self.read_to) else { return };
            match self.functions.add_lines(&chunk[..length], self.read_to, written_ns, room) {
                // The rest of an overlong line will not parse, and so is passed over too.
                0 if length == CHUNK_BYTES => self.read_to += length as u64,
                0 => return,
                used => self.read_to += used as u64,
            }
        }
    }
}

/// File times come from a clock that moves once a tick.
const FILE_CLOCK_LAG_NS: u64 = 10_000_000;

/// Anyone can write to `/tmp`, so the map must be ours or the process's own.
fn open(pid: Pid) -> Option<(File, Metadata)> {
    let file = private::options().write(false).open(format!("/tmp/perf-{pid}.map")).ok()?;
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
    fn a_reused_address_has_no_name_until_the_reuse_is_certain() {
        let text = b"1000 20 old\n0x2000 0x10 kept\nnot a line\n1010 20 new name\r\n3000 10 unfinis";
        let mut functions = Functions::default();
        assert_eq!(functions.add_lines(text, 0, 500, 100), text.len() - b"3000 10 unfinis".len());
        let mut name = |address, time_ns| {
            let (function, _) = functions.find(Address(address), time_ns)?;
            Some(&text[function.name_at as usize..][..function.name_length.into()])
        };
        assert_eq!(name(0x2005, 0), Some(&b"kept"[..]));
        assert_eq!(name(0x1015, 499), None);
        assert_eq!(name(0x1015, 500), Some(&b"new name"[..]));
        assert_eq!([name(0x1005, 500), name(0x2010, 500), name(0x3000, 500)], [None; 3]);
    }
}
