//! The functions of one perf map, by address. Pure.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use crate::code::Address;

/// A line is cut here, which leaves about 1,000 bytes for its name.
const LONGEST_LINE: usize = 1024 + 40;

/// The prefix of the stubs that CPython calls each Python function through.
const PYTHON_STUB: &[u8] = b"py::";

/// Names stay in the file until a sample needs them.
#[derive(Debug, PartialEq, Eq)]
pub struct Function {
    pub length: u32,
    pub is_python_stub: bool,
    pub line_at: u64,
    pub line_length: u16,
    line_hash: u64,
    /// The map has no times. If the function replaced another, we know only that it had done so by then.
    certain_since_ns: u64,
    /// Whether its line dates from before the map was last rewritten.
    is_outdated: bool,
    pub location: Option<u32>,
    /// The version of the file in which its line was last found unchanged.
    pub checked_in: u32,
}

impl Function {
    /// The name in `line`, if that is still this function's line.
    pub fn name_in<'a>(&self, line: &'a [u8]) -> Option<&'a [u8]> {
        parse_line(line).filter(|_| hash(line) == self.line_hash).map(|(_, _, name)| name)
    }
}

#[derive(Debug, Default)]
pub struct Functions {
    by_start: BTreeMap<Address, Function>,
    has_outdated: bool,
    /// Whether a function was left out for lack of room.
    pub has_overflowed: bool,
}

impl Functions {
    pub fn count(&self) -> usize {
        self.by_start.len()
    }

    /// No function has a name until its line is added again. They are kept until the next rewrite,
    /// because they tell which addresses the new lines have given to other code.
    pub fn outdate(&mut self) {
        if self.by_start.values().any(|function| !function.is_outdated) {
            self.by_start.retain(|_, function| !std::mem::replace(&mut function.is_outdated, true));
            self.has_outdated = true;
        }
    }

    /// Takes in the whole lines of `text`, which is at `position` in its file, and returns their length.
    pub fn add_lines(&mut self, text: &[u8], position: u64, written_ns: u64, room: usize) -> usize {
        let mut used = 0;
        for line in text.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n")) {
            let cut = line[..line.len().min(LONGEST_LINE)].trim_ascii_end();
            self.add_line(cut, position + used as u64, written_ns, room);
            used += line.len();
        }
        used
    }

    fn add_line(&mut self, line: &[u8], line_at: u64, written_ns: u64, room: usize) {
        let Some((start, length, name)) = parse_line(line) else { return };
        let line_hash = hash(line);
        if let Some(same) = self.by_start.get_mut(&start).filter(|old| old.line_hash == line_hash) {
            (same.line_at, same.is_outdated) = (line_at, false);
            return;
        }
        let end = Address(start.0.saturating_add(length.into()));
        let mut certain_since_ns = 0;
        while let Some((&at, old)) = self.by_start.range(..end).next_back()
            && at.0.saturating_add(old.length.into()) > start.0
        {
            self.by_start.remove(&at);
            certain_since_ns = written_ns;
        }
        if self.count() >= room && std::mem::take(&mut self.has_outdated) {
            self.by_start.retain(|_, function| !function.is_outdated);
        }
        if self.count() >= room {
            self.has_overflowed = true;
            return;
        }
        let function = Function {
            length,
            is_python_stub: name.starts_with(PYTHON_STUB),
            line_at,
            line_length: line.len() as u16,
            line_hash,
            certain_since_ns,
            is_outdated: false,
            location: None,
            checked_in: 0,
        };
        self.by_start.insert(start, function);
    }

    /// The function at `address`, and how far into it that is.
    pub fn find(&mut self, address: Address, time_ns: u64) -> Option<(&mut Function, u64)> {
        let (start, function) = self.by_start.range_mut(..=address).next_back()?;
        let within = address.0 - start.0;
        (within < function.length.into() && !function.is_outdated && time_ns >= function.certain_since_ns)
            .then_some((function, within))
    }
}

pub fn hash(bytes: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(bytes)
}

/// `START SIZE NAME`, the numbers in hex.
fn parse_line(line: &[u8]) -> Option<(Address, u32, &[u8])> {
    let mut fields = line.splitn(3, |byte| *byte == b' ');
    let mut number =
        || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?.trim_start_matches("0x"), 16).ok();
    let (start, length) = (number()?, u32::try_from(number()?).ok().filter(|length| *length > 0)?);
    Some((Address(start), length, fields.next()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name<'a>(functions: &mut Functions, text: &'a str, address: u64, time_ns: u64) -> Option<&'a str> {
        let (function, _) = functions.find(Address(address), time_ns)?;
        let line = &text.as_bytes()[function.line_at as usize..][..function.line_length.into()];
        str::from_utf8(function.name_in(line)?).ok()
    }

    #[test]
    fn a_reused_address_has_no_name_until_the_reuse_is_certain() {
        let text = "1000 20 old\n0x2000 0x10 kept\nnot a line\n1010 20 new name\r\n3000 10 unfinis";
        let mut functions = Functions::default();
        assert_eq!(functions.add_lines(text.as_bytes(), 0, 500, 100), text.len() - "3000 10 unfinis".len());
        let mut name = |address, time_ns| name(&mut functions, text, address, time_ns);
        assert_eq!(name(0x2005, 0), Some("kept"));
        assert_eq!(name(0x1015, 499), None);
        assert_eq!(name(0x1015, 500), Some("new name"));
        assert_eq!([name(0x1005, 500), name(0x2010, 500), name(0x3000, 500)], [None; 3]);
    }

    #[test]
    fn a_rewrite_takes_names_only_from_what_it_has_changed() {
        let mut functions = Functions::default();
        functions.add_lines(b"1000 10 stays\n2000 10 old\n3000 10 gone\n", 0, 100, 100);
        // The truncation and the new lines are seen as two rewrites.
        functions.outdate();
        functions.outdate();
        let text = "4000 10 added\n2000 10 new\n1000 10 stays\n";
        functions.add_lines(text.as_bytes(), 0, 500, 100);
        let mut names = |time_ns| [1, 2, 3, 4].map(|page| name(&mut functions, text, page << 12, time_ns));
        assert_eq!(names(499), [Some("stays"), None, None, Some("added")]);
        assert_eq!(names(500), [Some("stays"), Some("new"), None, Some("added")]);
    }
}
