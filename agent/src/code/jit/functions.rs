//! Indexes the functions of one perf map by address. This file does no I/O.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use perftap_common::jit::perf_map::{MAX_LINE_BYTES, MapLine, parse_line};

use crate::proc::Address;

/// With its perf support on, CPython calls each Python function through a trampoline whose name begins so.
const PYTHON_TRAMPOLINE_PREFIX: &[u8] = b"py::";

/// One line of a perf map. The name stays in the file until a sample needs it.
#[derive(Debug, PartialEq, Eq)]
pub struct JitFunction {
    pub length: u32,
    pub is_python_trampoline: bool,
    /// The position of the line in the file.
    pub line_offset: u64,
    pub line_length: u16,
    line_hash: u64,
    /// The time from which samples get this name. A perf map has no times, so if the function replaced
    /// another, all that is known is that it had done so when the file was last written.
    certain_since_ns: u64,
    /// Whether its line dates from before the map was last rewritten.
    is_outdated: bool,
    /// The number of its location in the recording, once a sample has needed it.
    pub location: Option<u32>,
    /// The version of the file in which its line was last found unchanged.
    pub checked_version: u32,
}

impl JitFunction {
    /// Returns the name in `line`, if that is still this function's line.
    pub fn name_in<'a>(&self, line: &'a [u8]) -> Option<&'a [u8]> {
        parse_line(line).filter(|_| hash(line) == self.line_hash).map(|parsed| parsed.name)
    }
}

/// The functions of one perf map. Where two lines overlap, the later one counts.
#[derive(Debug, Default)]
pub struct JitFunctions {
    by_start: BTreeMap<Address, JitFunction>,
    has_outdated: bool,
    /// Whether a function was left out because of the limit on their number.
    pub has_overflowed: bool,
}

impl JitFunctions {
    pub fn count(&self) -> usize {
        self.by_start.len()
    }

    /// Notes that the file was rewritten, so that no function has a name until its line is added again.
    ///
    /// Outdated functions are kept until the next rewrite, because they show which addresses the new
    /// lines have given to other code.
    pub fn mark_outdated(&mut self) {
        if self.by_start.values().any(|function| !function.is_outdated) {
            self.by_start.retain(|_, function| !function.is_outdated);
            for function in self.by_start.values_mut() {
                function.is_outdated = true;
            }
            self.has_outdated = true;
        }
    }

    /// Forgets the numbers of locations, because the recording's tables have started anew.
    pub fn forget_locations(&mut self) {
        for function in self.by_start.values_mut() {
            function.location = None;
        }
    }

    /// Adds the complete lines of `text`, which is at `position` in its file, and returns their length.
    /// `written_ns` is a time by which they had been written.
    pub fn add_lines(&mut self, text: &[u8], position: u64, written_ns: u64, max_functions: usize) -> usize {
        let mut used = 0;
        for line in text.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n")) {
            let truncated = line[..line.len().min(MAX_LINE_BYTES)].trim_ascii_end();
            self.add_line(truncated, position + used as u64, written_ns, max_functions);
            used += line.len();
        }
        used
    }

    fn add_line(&mut self, line: &[u8], line_offset: u64, written_ns: u64, max_functions: usize) {
        let Some(MapLine { start, length, name }) = parse_line(line) else { return };
        let (start, line_hash) = (Address(start), hash(line));
        if let Some(same) = self.by_start.get_mut(&start).filter(|old| old.line_hash == line_hash) {
            (same.line_offset, same.is_outdated) = (line_offset, false);
            return;
        }
        let end = Address(start.0.saturating_add(length.into()));
        let mut certain_since_ns = 0;
        while let Some((&old_start, old)) = self.by_start.range(..end).next_back()
            && old_start.0.saturating_add(old.length.into()) > start.0
        {
            self.by_start.remove(&old_start);
            certain_since_ns = written_ns;
        }
        if self.count() >= max_functions && std::mem::take(&mut self.has_outdated) {
            self.by_start.retain(|_, function| !function.is_outdated);
        }
        if self.count() >= max_functions {
            self.has_overflowed = true;
            return;
        }
        let function = JitFunction {
            length,
            is_python_trampoline: name.starts_with(PYTHON_TRAMPOLINE_PREFIX),
            line_offset,
            line_length: line.len() as u16,
            line_hash,
            certain_since_ns,
            is_outdated: false,
            location: None,
            checked_version: 0,
        };
        self.by_start.insert(start, function);
    }

    /// Returns the function that was at `address` at `time_ns`, and the address's offset in it.
    pub fn find(&mut self, address: Address, time_ns: u64) -> Option<(&mut JitFunction, u64)> {
        let (start, function) = self.by_start.range_mut(..=address).next_back()?;
        let offset = address.0 - start.0;
        (offset < function.length.into() && !function.is_outdated && time_ns >= function.certain_since_ns)
            .then_some((function, offset))
    }
}

pub fn hash(bytes: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name<'a>(functions: &mut JitFunctions, text: &'a str, address: u64, time_ns: u64) -> Option<&'a str> {
        let (function, _) = functions.find(Address(address), time_ns)?;
        let line = &text.as_bytes()[function.line_offset as usize..][..function.line_length.into()];
        str::from_utf8(function.name_in(line)?).ok()
    }

    #[test]
    fn a_reused_address_has_no_name_until_the_reuse_is_certain() {
        let text = "1000 20 old\n0x2000 0x10 kept\nnot a line\n1010 20 new name\r\n3000 10 unfinis";
        let mut functions = JitFunctions::default();
        assert_eq!(functions.add_lines(text.as_bytes(), 0, 500, 100), text.len() - "3000 10 unfinis".len());
        let mut name = |address, time_ns| name(&mut functions, text, address, time_ns);
        assert_eq!(name(0x2005, 0), Some("kept"));
        assert_eq!(name(0x1015, 499), None);
        assert_eq!(name(0x1015, 500), Some("new name"));
        assert_eq!([name(0x1005, 500), name(0x2010, 500), name(0x3000, 500)], [None; 3]);
    }

    #[test]
    fn a_rewrite_takes_names_only_from_what_it_has_changed() {
        let mut functions = JitFunctions::default();
        functions.add_lines(b"1000 10 stays\n2000 10 old\n3000 10 gone\n", 0, 100, 100);
        // The truncation and the new lines are seen as two rewrites.
        functions.mark_outdated();
        functions.mark_outdated();
        let text = "4000 10 added\n2000 10 new\n1000 10 stays\n";
        functions.add_lines(text.as_bytes(), 0, 500, 100);
        let mut names = |time_ns| [1, 2, 3, 4].map(|page| name(&mut functions, text, page << 12, time_ns));
        assert_eq!(names(499), [Some("stays"), None, None, Some("added")]);
        assert_eq!(names(500), [Some("stays"), Some("new"), None, Some("added")]);
    }
}
