//! Recognises the code of a module that a process has put into anonymous memory.
//!
//! To get huge pages, node and other programs replace the middle of their code with an anonymous copy at the
//! same addresses. V8 then cannot map its builtins from the file a second time, near the code that it
//! generates, so it copies those too.

use std::sync::Arc;

use perftap_common::process::Pid;
use perftap_common::recording::frame::FileOffset;

use super::address_space::{AddressSpace, Backing, Mapping, MapsLine, MovedCode, parse_maps};
use super::process_memory::ProcessMemory;
use crate::proc::Address;

const PAGE_BYTES: u64 = 4096;
const HUGE_PAGE_BYTES: u64 = 2 << 20;
/// Only this much of the moved code is searched for the origin of a copy.
const MAX_INDEXED_BYTES: u64 = 64 << 20;
/// A smaller anonymous mapping is not taken for a copy.
const MIN_COPY_BYTES: u64 = 256 << 10;

/// Gives the anonymous mappings of `space` that hold a module's code to that module. `maps` is the contents of
/// the process's `/proc/PID/maps`.
pub fn recognize_all(
    space: &mut AddressSpace,
    pid: Pid,
    maps: &[u8],
    now_ns: u64,
    memory: &mut ProcessMemory,
) {
    let lines: Vec<MapsLine<'_>> = parse_maps(maps).collect();
    for neighbours in lines.windows(3) {
        let [before, line, after] = neighbours else { continue };
        let is_anonymous = |mapping: &Mapping| matches!(mapping.backing, Backing::Anonymous);
        if !fills_gap_in_file(before, line, after) || !space.find(line.start).is_some_and(is_anonymous) {
            continue;
        }
        let from = |start: Address| {
            let offset = FileOffset(before.offset.0.wrapping_add(start.0 - before.start.0));
            Mapping::new(start, line.end.0 - start.0, offset, before.file, before.path, now_ns)
        };
        space.map(from(line.start));
        // What is copied may begin in the part that was too short to be moved.
        let origin = from(before.start.max(Address(line.start.0.saturating_sub(HUGE_PAGE_BYTES))));
        space.moved_code = Some(Arc::new(index(origin, pid, memory)));
    }
    for line in lines.iter().filter(|line| line.is_executable) {
        recognize_copy(space, pid, line.start, memory);
    }
}

/// Whether `line` is executable, and is exactly where the part of a file between its neighbours' would be.
fn fills_gap_in_file(before: &MapsLine<'_>, line: &MapsLine<'_>, after: &MapsLine<'_>) -> bool {
    line.is_executable
        && before.file.inode != 0
        && before.file == after.file
        && before.end == line.start
        && line.end == after.start
        && after.offset.0.wrapping_sub(before.offset.0) == after.start.0 - before.start.0
}

fn index(mapping: Mapping, pid: Pid, memory: &mut ProcessMemory) -> MovedCode {
    let mut page_starts = Vec::new();
    let mut address = mapping.start.0;
    while address < mapping.end.0.min(mapping.start.0.saturating_add(MAX_INDEXED_BYTES))
        && let Some(word) = read::<8>(memory, pid, address)
    {
        page_starts.push(word);
        address += PAGE_BYTES;
    }
    MovedCode { mapping, page_starts }
}

/// Gives the mapping at `start` to a module, if it is an anonymous copy of some pages of its moved code.
pub fn recognize_copy(space: &mut AddressSpace, pid: Pid, start: Address, memory: &mut ProcessMemory) {
    if let Some(moved) = &space.moved_code
        && let Some(copy) = space.find(start)
        && let Some(origin) = find_origin(moved, copy, pid, memory)
    {
        space.map(Mapping {
            offset: moved.mapping.offset_of(origin),
            backing: moved.mapping.backing.clone(),
            ..*copy
        });
    }
}

fn find_origin(moved: &MovedCode, copy: &Mapping, pid: Pid, memory: &mut ProcessMemory) -> Option<Address> {
    let length = copy.end.0 - copy.start.0;
    if !matches!(copy.backing, Backing::Anonymous) || length < MIN_COPY_BYTES {
        return None;
    }
    let first_word = read::<8>(memory, pid, copy.start.0).filter(|word| *word != [0; 8])?;
    for (page, _) in moved.page_starts.iter().enumerate().filter(|(_, word)| **word == first_word) {
        let origin = moved.mapping.start.0 + page as u64 * PAGE_BYTES;
        // The last page is left out, since only a part of it may have been copied.
        let is_same = [0, length / 2, length - 2 * PAGE_BYTES].into_iter().all(|offset| {
            let copied = read::<256>(memory, pid, copy.start.0 + offset);
            copied.is_some() && copied == read(memory, pid, origin + offset)
        });
        if is_same {
            return Some(Address(origin));
        }
    }
    None
}

fn read<const LENGTH: usize>(memory: &mut ProcessMemory, pid: Pid, address: u64) -> Option<[u8; LENGTH]> {
    memory.read(pid, Address(address), LENGTH as u64)?.try_into().ok()
}
