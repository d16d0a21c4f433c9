//! Reads Go's table of functions, which is called `pclntab`.
//!
//! The table has a header, and then an index of functions by address. Each function has a record, which leads
//! to its name, to its tree of inlined calls, and to lists that give a value for each of its instructions:
//! the file, the line, and the innermost inlined call.

use std::ops::Range;

use super::image::{Image, from, u32_at, u64_at};
use crate::recording::symbols::types::{CallSite, InlineStack, SourceLine};

/// The index of the list of inlined calls among a function's lists, and of their tree among its data.
const PCDATA_INLINE_INDEX: u64 = 2;
const FUNCDATA_INLINE_TREE: u64 = 3;

const MAX_INLINE_DEPTH: usize = 128;
const MAX_STRING_BYTES: usize = 16 << 10;
/// A function's list is read only this far. That is more than the largest real function needs.
const MAX_LIST_BYTES: usize = 1 << 20;

/// The first release with a given layout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Version {
    Go1_16,
    Go1_18,
    Go1_20,
}

/// The parts of the table. Each slice goes on to the end of the section.
pub struct Header<'a> {
    pub version: Version,
    pub bytes: &'a [u8],
    pub function_names_offset: u64,
    /// The size of the shortest instruction, in which the lists count.
    quantum: u64,
    function_count: u64,
    /// For each compilation unit, the offsets of its files in `file_names`.
    unit_files: &'a [u8],
    file_names: &'a [u8],
    lists: &'a [u8],
    /// The offset of the index, from which the offsets of the records count too.
    index_offset: u64,
}

/// The addresses that the table's offsets count from.
pub struct Bases {
    pub text: u64,
    pub gofunc: u64,
}

impl<'a> Header<'a> {
    /// Returns `None` unless `bytes` begin with a table.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let &[magic, 0xff, 0xff, 0xff, 0, 0, quantum @ (1 | 2 | 4), 8] = bytes.first_chunk()? else {
            return None;
        };
        let version = match magic {
            0xfa => Version::Go1_16,
            0xf0 => Version::Go1_18,
            0xf1 => Version::Go1_20,
            _ => return None,
        };
        let first_offset = if version == Version::Go1_16 { 24 } else { 32 };
        let offset =
            |index: u64| u64_at(bytes, first_offset + 8 * index).filter(|at| *at < bytes.len() as u64);
        Some(Self {
            version,
            bytes,
            quantum: quantum.into(),
            function_count: u64_at(bytes, 8).filter(|count| (1..bytes.len() as u64).contains(count))?,
            function_names_offset: offset(0)?,
            unit_files: from(bytes, offset(1)?)?,
            file_names: from(bytes, offset(2)?)?,
            lists: from(bytes, offset(3)?)?,
            index_offset: offset(4)?,
        })
    }

    /// Returns where the last function ends, as an offset from the first. This is not for [`Version::Go1_16`].
    pub fn end_of_code(&self) -> Option<u64> {
        u32_at(self.bytes, self.index_offset + 8 * self.function_count).map(u64::from)
    }
}

pub struct Table<'a> {
    header: Header<'a>,
    address: u64,
    bases: Bases,
    image: Image<'a>,
}

/// The fields of a function's record.
struct Function {
    name: u32,
    file_list: u32,
    line_list: u32,
    first_unit_file: u32,
    inline_list: Option<u32>,
    /// The address of the tree of inlined calls.
    inline_tree: Option<u64>,
}

struct InlinedCall {
    name: String,
    /// The offset of an instruction whose place in the source is the call's.
    caller_offset: u64,
}

impl<'a> Table<'a> {
    pub fn new(header: Header<'a>, address: u64, bases: Bases, image: Image<'a>) -> Self {
        Self { header, address, bases, image }
    }

    /// Returns the functions and the line at a link-time address, if that is in Go's code.
    pub fn look_up(&self, address: u64) -> Option<InlineStack> {
        let index = self.index_of(address)?;
        let function = self.read_function(index)?;
        let offset = address - self.entry(index)?;
        let mut functions = vec![Some(self.function_name(function.name)?)];
        // Without the inlined calls, the line could be that of another function than the one that is named.
        let Some(inlined) = self.inlined_at(&function, offset) else {
            return Some(InlineStack { functions, ..InlineStack::default() });
        };
        let mut call_sites = vec![CallSite::default()];
        for InlinedCall { name, caller_offset } in inlined.into_iter().rev() {
            functions.push(Some(name));
            call_sites.push(CallSite { position: None, line: self.line_at(&function, caller_offset) });
        }
        let line = self.line_at(&function, offset);
        Some(InlineStack { functions, call_sites, line, ..InlineStack::default() })
    }

    /// Returns the extent and the name of the function at a link-time address, if that is in Go's code.
    pub fn function_at(&self, address: u64) -> Option<(Range<u64>, Option<String>)> {
        let index = self.index_of(address)?;
        let name = self.read_function(index).and_then(|function| self.function_name(function.name));
        Some((self.entry(index)?..self.entry(index + 1)?, name))
    }

    /// Returns the address at which a function begins. The entry after the last one gives the end of the code.
    fn entry(&self, index: u64) -> Option<u64> {
        let Header { version, bytes, index_offset, .. } = self.header;
        match version {
            Version::Go1_16 => self.image.pointer_at(self.address.checked_add(index_offset + 16 * index)?),
            _ => self.bases.text.checked_add(u32_at(bytes, index_offset + 8 * index)?.into()),
        }
    }

    fn index_of(&self, address: u64) -> Option<u64> {
        let (mut low, mut high) = (0, self.header.function_count);
        if !(self.entry(low)?..self.entry(high)?).contains(&address) {
            return None;
        }
        while high - low > 1 {
            let middle = low.midpoint(high);
            if self.entry(middle)? <= address { low = middle } else { high = middle }
        }
        Some(low)
    }

    fn read_function(&self, index: u64) -> Option<Function> {
        let Header { version, bytes, index_offset, .. } = self.header;
        // A record begins with the function's entry, which is skipped.
        let fields = match version {
            Version::Go1_16 => u64::from(u32_at(bytes, index_offset + 16 * index + 8)?) + index_offset + 8,
            _ => u64::from(u32_at(bytes, index_offset + 8 * index + 4)?) + index_offset + 4,
        };
        let field = |index: u64| u32_at(bytes, fields + 4 * index);
        // Go 1.20 added the line at which the function begins.
        let field_count = if version == Version::Go1_20 { 10 } else { 9 };
        let list_count = u64::from(field(6)?);
        let data_count = u64::from(field(field_count - 1)? >> 24);
        let data = fields + 4 * (field_count + list_count);
        let inline_tree = match version {
            _ if data_count <= FUNCDATA_INLINE_TREE => None,
            Version::Go1_16 => {
                let pointer =
                    self.address.checked_add(data.next_multiple_of(8) + 8 * FUNCDATA_INLINE_TREE)?;
                self.image.pointer_at(pointer).filter(|tree| *tree != 0)
            }
            _ => u32_at(bytes, data + 4 * FUNCDATA_INLINE_TREE)
                .filter(|offset| *offset != u32::MAX)
                .and_then(|offset| self.bases.gofunc.checked_add(offset.into())),
        };
        Some(Function {
            name: field(0)?,
            file_list: field(4)?,
            line_list: field(5)?,
            first_unit_file: field(7)?,
            inline_list: field(field_count + PCDATA_INLINE_INDEX)
                .filter(|_| list_count > PCDATA_INLINE_INDEX),
            inline_tree,
        })
    }

    /// Returns the functions that are inlined at an offset, innermost first, or `None` if the tree is damaged.
    fn inlined_at(&self, function: &Function, mut offset: u64) -> Option<Vec<InlinedCall>> {
        let (node_bytes, name_at, caller_at) = match self.header.version {
            Version::Go1_20 => (16, 4, 8),
            _ => (20, 12, 16),
        };
        let mut calls = Vec::new();
        // All levels share one limit, since each reads the list from its start.
        let mut bytes_left = MAX_LIST_BYTES;
        while let Some(node) =
            function.inline_list.and_then(|list| self.value_within(list, offset, &mut bytes_left))
        {
            if calls.len() == MAX_INLINE_DEPTH {
                return None;
            }
            let node = from(self.image.bytes_at(function.inline_tree?)?, u64::from(node) * node_bytes)?;
            offset = u32_at(node, caller_at)?.into();
            calls.push(InlinedCall {
                name: self.function_name(u32_at(node, name_at)?)?,
                caller_offset: offset,
            });
        }
        (bytes_left > 0).then_some(calls)
    }

    fn line_at(&self, function: &Function, offset: u64) -> Option<SourceLine> {
        let file =
            u64::from(function.first_unit_file) + u64::from(self.value_at(function.file_list, offset)?);
        let file = string_at(self.header.file_names, u32_at(self.header.unit_files, 4 * file)?)?;
        Some(SourceLine { file, number: self.value_at(function.line_list, offset)? })
    }

    fn function_name(&self, offset: u32) -> Option<String> {
        string_at(from(self.header.bytes, self.header.function_names_offset)?, offset)
    }

    /// Returns the value that a list has at an offset in its function, or `None` if that is negative.
    ///
    /// A list is made of pairs: a change to the value, which begins at -1, and the length of code that has it.
    fn value_at(&self, list: u32, offset: u64) -> Option<u32> {
        self.value_within(list, offset, &mut { MAX_LIST_BYTES })
    }

    /// Does what [`Self::value_at`] does, and takes the bytes that it reads from `bytes_left`.
    fn value_within(&self, list: u32, offset: u64, bytes_left: &mut usize) -> Option<u32> {
        let bytes = from(self.header.lists, list.into()).filter(|_| list != 0)?;
        let mut bytes = bytes.iter().copied().take(*bytes_left).inspect(|_| *bytes_left -= 1);
        let (mut value, mut end) = (-1_i32, 0);
        while end <= offset {
            let change = read_varint(&mut bytes)?;
            if change == 0 && end != 0 {
                return None;
            }
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            end += u64::from(read_varint(&mut bytes)?) * self.header.quantum;
        }
        u32::try_from(value).ok()
    }
}

fn read_varint(bytes: &mut impl Iterator<Item = u8>) -> Option<u32> {
    let mut value = 0;
    for shift in (0..32).step_by(7) {
        let byte = bytes.next()?;
        value |= u32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Returns the string that ends with a zero, unless it is empty.
fn string_at(bytes: &[u8], offset: u32) -> Option<String> {
    let bytes = from(bytes, offset.into())?;
    let length = bytes.iter().take(MAX_STRING_BYTES).position(|byte| *byte == 0)?;
    (length > 0).then(|| String::from_utf8_lossy(&bytes[..length]).into_owned())
}
