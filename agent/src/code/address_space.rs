//! The executable mappings of one process. This file does no I/O.
//!
//! The kernel reports no `munmap`. That is harmless: code cannot run at an address again until a
//! new executable mapping, which is reported, has replaced the old one here.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use perftap_common::jit::jitdump;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{FileOffset, Module};

use crate::perf::record::FileNumber;
use crate::proc::Address;

/// One executable mapping, from `start` up to but not including `end`.
#[derive(Clone, Debug)]
pub struct Mapping {
    pub start: Address,
    pub end: Address,
    /// The offset in the file that `start` maps.
    pub offset: FileOffset,
    pub backing: Backing,
}

#[derive(Clone, Debug)]
pub enum Backing {
    File(Arc<MappedFile>),
    /// No file backs the mapping, so its code was generated at run time.
    Anonymous,
}

/// The file of a mapping. The pieces of a mapping that was split, and its forked copies, share it.
#[derive(Debug)]
pub struct MappedFile {
    pub path: Vec<u8>,
    pub number: FileNumber,
    /// A time on the monotonic clock at which the file is known to have held the mapped bytes.
    pub seen_ns: u64,
    /// The file's module number, which is set when a sample first needs it. It is `None` for a file
    /// that is not ELF.
    pub module: OnceLock<Option<u32>>,
}

impl MappedFile {
    /// Containers can each have a file with one path and one inode number, so the device counts too.
    pub fn is_same(&self, other: &Self) -> bool {
        self.number == other.number && self.path == other.path
    }

    pub fn is_memfd(&self) -> bool {
        self.path.starts_with(b"/memfd:")
    }
}

/// A module's code that the process has moved into anonymous memory.
pub struct MovedCode {
    pub mapping: Mapping,
    /// The first bytes of each page, by which a further copy is recognised.
    pub page_starts: Vec<[u8; 8]>,
}

pub const VDSO: &[u8] = Module::VDSO.as_bytes();

/// The kernel shows anonymous memory as a file whose path begins so, if it is shared or has huge pages.
const ANONYMOUS_PATHS: [&[u8]; 3] = [b"/dev/zero", b"/anon_hugepage", b"/SYSV"];

impl Mapping {
    pub fn new(
        start: Address,
        length: u64,
        offset: FileOffset,
        number: FileNumber,
        path: &[u8],
        seen_ns: u64,
    ) -> Self {
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
        let is_file = number.inode != 0
            && path.starts_with(b"/")
            && !ANONYMOUS_PATHS.iter().any(|start| path.starts_with(start));
        let backing = if is_file || path == VDSO {
            Backing::File(Arc::new(MappedFile {
                path: path.into(),
                number,
                seen_ns,
                module: OnceLock::new(),
            }))
        } else {
            Backing::Anonymous
        };
        Self { start, end: Address(start.0.saturating_add(length)), offset, backing }
    }

    /// Whether this has the same code as `other` at all of that one's addresses. It must contain its start.
    fn includes(&self, other: &Self) -> bool {
        let is_same_code = match (&self.backing, &other.backing) {
            (Backing::File(own), Backing::File(others)) => {
                own.number.inode == others.number.inode && self.offset_of(other.start) == other.offset
            }
            (Backing::Anonymous, Backing::Anonymous) => true,
            _ => false,
        };
        is_same_code && other.end <= self.end
    }

    /// Returns the offset in the file of an address in this mapping.
    pub fn offset_of(&self, address: Address) -> FileOffset {
        FileOffset(self.offset.0.wrapping_add(address.0 - self.start.0))
    }
}

/// A line of `/proc/PID/maps`.
#[derive(Debug, PartialEq, Eq)]
pub struct MapsLine<'a> {
    pub start: Address,
    pub end: Address,
    pub is_executable: bool,
    pub offset: FileOffset,
    pub file: FileNumber,
    pub path: &'a [u8],
}

/// Parses `/proc/PID/maps`, and skips any malformed line.
pub fn parse_maps(maps: &[u8]) -> impl Iterator<Item = MapsLine<'_>> {
    maps.split(|byte| *byte == b'\n').filter_map(|line| {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut next_field = || str::from_utf8(fields.next()?).ok();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (start, end) = next_field()?.split_once('-')?;
        let (access, offset, device, inode) = (next_field()?, next_field()?, next_field()?, next_field()?);
        let (start, end) = (Address(hex(start)?), Address(hex(end)?));
        let (major, minor) = device.split_once(':')?;
        (start < end).then_some(MapsLine {
            start,
            end,
            is_executable: access.contains('x'),
            offset: FileOffset(hex(offset)?),
            file: FileNumber {
                major: hex(major)? as u32,
                minor: hex(minor)? as u32,
                inode: inode.parse().ok()?,
            },
            path: fields.next().unwrap_or_default().trim_ascii_start(),
        })
    })
}

pub struct AddressSpace {
    /// The mappings by their start. They never overlap. A forked child shares the map with its parent
    /// until either maps code.
    mappings: Arc<BTreeMap<Address, Mapping>>,
    /// The time from which the mappings are known. Earlier samples may have run other code at these
    /// addresses.
    pub known_since_ns: u64,
    /// The number of live threads. The address space is dropped when the last one exits.
    pub threads: u64,
    /// The process from which this one may have inherited JIT code.
    pub parent: Option<Pid>,
    /// The jitdump that the process has announced by mapping it.
    pub jitdump: Option<Arc<MappedFile>>,
    pub moved_code: Option<Arc<MovedCode>>,
}

impl AddressSpace {
    /// Returns the address space of a process that has just called `exec`.
    pub fn empty(known_since_ns: u64) -> Self {
        Self {
            mappings: Arc::default(),
            known_since_ns,
            threads: 1,
            parent: None,
            jitdump: None,
            moved_code: None,
        }
    }

    /// Builds the address space from the contents of `/proc/PID/maps`.
    pub fn from_maps(maps: &[u8], read_at_ns: u64, threads: u64, parent: Pid) -> Self {
        let mut space = Self { threads, parent: Some(parent), ..Self::empty(read_at_ns) };
        space.add_from_maps(maps, read_at_ns);
        space
    }

    /// Adds those mappings of `/proc/PID/maps` that it does not have yet.
    pub fn add_from_maps(&mut self, maps: &[u8], read_at_ns: u64) {
        for line in parse_maps(maps).filter(|line| line.is_executable) {
            let length = line.end.0 - line.start.0;
            let new = Mapping::new(line.start, length, line.offset, line.file, line.path, read_at_ns);
            if !self.find(new.start).is_some_and(|old| old.includes(&new)) {
                self.map(new);
            }
        }
    }

    /// Returns the address space of a child that `parent` has just forked.
    pub fn fork(&self, parent: Pid) -> Self {
        Self {
            mappings: Arc::clone(&self.mappings),
            parent: Some(parent),
            moved_code: self.moved_code.clone(),
            ..Self::empty(self.known_since_ns)
        }
    }

    /// Adds a mapping. Older mappings lose the range that it covers, and keep what lies on either side.
    pub fn map(&mut self, new: Mapping) {
        if new.start >= new.end {
            return;
        }
        if let Backing::File(file) = &new.backing
            && jitdump::is_path_of_one(&file.path)
        {
            self.jitdump = Some(Arc::clone(file));
        }
        let mappings = Arc::make_mut(&mut self.mappings);
        let overlapped: Vec<Mapping> = mappings
            .range(..new.end)
            .rev()
            .map(|(_, old)| old)
            .take_while(|old| old.end > new.start)
            .cloned()
            .collect();
        for old in overlapped {
            mappings.remove(&old.start);
            if old.end > new.end {
                mappings.insert(
                    new.end,
                    Mapping { start: new.end, offset: old.offset_of(new.end), ..old.clone() },
                );
            }
            if old.start < new.start {
                mappings.insert(old.start, Mapping { end: new.start, ..old });
            }
        }
        mappings.insert(new.start, new);
    }

    pub fn mappings(&self) -> impl Iterator<Item = &Mapping> {
        self.mappings.values()
    }

    /// Returns the mapping that contains `address`.
    pub fn find(&self, address: Address) -> Option<&Mapping> {
        self.mappings
            .range(..=address)
            .next_back()
            .map(|(_, mapping)| mapping)
            .filter(|mapping| address < mapping.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file_and_offset_at(space: &AddressSpace, address: u64) -> Option<(String, u64)> {
        let mapping = space.find(Address(address))?;
        let Backing::File(file) = &mapping.backing else { return None };
        Some((String::from_utf8(file.path.clone()).unwrap(), mapping.offset_of(Address(address)).0))
    }

    #[test]
    fn new_code_replaces_only_what_it_covers() {
        let maps = b"1000-5000 r-xp 00010000 fe:00 7    /lib/old name.so (deleted)\n5000-6000 rw-p 0 fe:00 7 /data\n";
        let mut space = AddressSpace::from_maps(maps, 0, 1, Pid(1));
        let child = space.fork(Pid(2));
        space.map(Mapping::new(
            Address(0x2000),
            0x1000,
            FileOffset(0),
            FileNumber { inode: 8, ..FileNumber::default() },
            b"/lib/new.so",
            0,
        ));
        assert_eq!(file_and_offset_at(&space, 0x1fff), Some(("/lib/old name.so".into(), 0x10fff)));
        assert_eq!(file_and_offset_at(&space, 0x2001), Some(("/lib/new.so".into(), 1)));
        assert_eq!(file_and_offset_at(&space, 0x3000), Some(("/lib/old name.so".into(), 0x12000)));
        assert_eq!(file_and_offset_at(&space, 0x5000), None);
        assert_eq!(file_and_offset_at(&child, 0x2001), Some(("/lib/old name.so".into(), 0x11001)));
    }
}
