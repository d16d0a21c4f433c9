//! Reads the `pclntab` of Go 1.18 and later, one function at a time. Go has no `.eh_frame`, but its
//! runtime needs this table, so no flag strips it.
//!
//! The table begins with a header, which locates its parts. One part has a sorted row for each function, which
//! leads to the function's description. That in turn leads to the function's name, and to a list of the sizes
//! that its frame has from one instruction to the next.

use object::NativeEndian as Native;

use super::image::{Image, LinkAddress, Sections, u32_at, u64_at};
use super::search::SortedTable;

const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;

/// The offsets of the header's fields.
const INSTRUCTION_UNIT: usize = 6;
const FUNCTION_COUNT: usize = 8;
const TEXT_START: usize = 24;
const NAMES_OFFSET: usize = 32;
const VALUES_OFFSET: usize = 56;
const FUNCTIONS_OFFSET: usize = 64;
const HEADER_BYTES: u64 = 72;

/// From Go 1.26 the header lacks the start of the text, and the section `.go.module` has it at this offset.
const TEXT_START_IN_MODULE: u64 = 22 * 8;

/// The offsets of the fields of a function's description. From Go 1.20 the flags come four bytes later.
const NAME: usize = 4;
const FRAME_SIZES: usize = 16;
const FLAGS_1_18: usize = 37;
const DESCRIPTION_BYTES: u64 = 44;

const FLAG_TOP_FRAME: u8 = 1;
const FLAG_WRITES_STACK_POINTER: u8 = 2;

const MAX_FRAME_SIZES_BYTES: u64 = 8192;

/// A table that has no section of its own is looked for in this many pieces of the section that holds it.
const MAX_SEARCHED_PIECES: u64 = 1024;
const PIECE_BYTES: u64 = 64 * 1024;

pub struct GoTable {
    functions: SortedTable,
    names: u64,
    values: u64,
    flags_offset: usize,
    /// The bytes in which the table counts distances between instructions.
    instruction_unit: u64,
}

/// What the table says about one address.
pub enum GoFunction {
    /// The function begins a goroutine, a thread, a signal handler or the scheduler's use of a thread.
    Outermost,
    Ordinary {
        frame_bytes: u64,
    },
    /// The function runs a callback from C on the goroutine's stack. It makes a frame of its own size there, and
    /// puts the address at which the goroutine was suspended in place of a return address.
    Callback {
        frame_bytes: u64,
    },
    /// A signal has made the goroutine call the function, at an arbitrary instruction.
    Preemption {
        frame_bytes: u64,
    },
    /// The function can move to another stack.
    SwitchesStack {
        frame_bytes: u64,
    },
}

impl GoTable {
    /// Returns `None` unless the image has Go's table in a known version.
    pub fn find(image: &Image, sections: &Sections) -> Option<Self> {
        if let Some(section) =
            sections.find(b".gopclntab").or_else(|| sections.find(b".data.rel.ro.gopclntab"))
        {
            return Self::read(image, sections, section.sh_addr.get(Native));
        }
        // For a position-independent program, the system's linker merges the table into this section.
        let section = sections.find(b".data.rel.ro")?;
        for piece in 0..section.sh_size.get(Native).div_ceil(PIECE_BYTES).min(MAX_SEARCHED_PIECES) {
            let start = section.sh_addr.get(Native).wrapping_add(piece * PIECE_BYTES);
            let bytes = image.read(LinkAddress(start), PIECE_BYTES)?;
            if let Some(index) = bytes.as_chunks().0.iter().position(is_header) {
                return Self::read(image, sections, start.wrapping_add(8 * index as u64));
            }
        }
        None
    }

    fn read(image: &Image, sections: &Sections, start: u64) -> Option<Self> {
        let header = image.read(LinkAddress(start), HEADER_BYTES)?;
        header.first_chunk().filter(|bytes| is_header(bytes))?;
        let part = |offset| Some(start.wrapping_add(u64_at(&header, offset)?));
        let text_in_module = || {
            let module = sections.find(b".go.module")?.sh_addr.get(Native);
            u64_at(&image.read(LinkAddress(module.wrapping_add(TEXT_START_IN_MODULE)), 8)?, 0)
        };
        // lld leaves a relocated address out of the file.
        let is_set = |address: &u64| *address != 0;
        let text = u64_at(&header, TEXT_START).filter(is_set).or_else(text_in_module).filter(is_set)?;
        let rows = u32_at(&header, FUNCTION_COUNT)?;
        let functions = part(FUNCTIONS_OFFSET)?;
        Some(Self {
            functions: SortedTable::new(functions, rows, text, functions),
            names: part(NAMES_OFFSET)?,
            values: part(VALUES_OFFSET)?,
            flags_offset: FLAGS_1_18 + if u32_at(&header, 0)? == MAGIC_1_18 { 0 } else { 4 },
            instruction_unit: header[INSTRUCTION_UNIT].into(),
        })
    }

    /// Returns `None` if the address is in no Go function.
    pub fn look_up(&self, image: &Image, address: LinkAddress) -> Option<GoFunction> {
        let row = self.functions.search(image, address)?;
        let description = image.read(LinkAddress(row.entry), DESCRIPTION_BYTES)?;
        let sizes = u32_at(&description, FRAME_SIZES).filter(|offset| *offset != 0)?;
        let sizes = image.read(LinkAddress(self.values.wrapping_add(sizes.into())), MAX_FRAME_SIZES_BYTES)?;
        let frame_bytes =
            value_at(&sizes, (address.0 - row.function.0) / self.instruction_unit)?.try_into().ok()?;
        let flags = description.get(self.flags_offset)?;
        if flags & FLAG_TOP_FRAME != 0 {
            return Some(GoFunction::Outermost);
        }
        // The byte before the flags is 0 unless the runtime treats the function specially.
        let writes_stack_pointer = flags & FLAG_WRITES_STACK_POINTER != 0;
        if !writes_stack_pointer && description[self.flags_offset - 1] == 0 {
            return Some(GoFunction::Ordinary { frame_bytes });
        }
        let name =
            image.read(LinkAddress(self.names.wrapping_add(u32_at(&description, NAME)?.into())), 32)?;
        Some(match name.split(|byte| *byte == 0).next()? {
            // These leave the goroutine for good, and it may be running on another thread by now.
            b"runtime.mcall" | b"runtime.morestack" => GoFunction::Outermost,
            b"runtime.cgocallback" => GoFunction::Callback { frame_bytes },
            b"runtime.asyncPreempt" => GoFunction::Preemption { frame_bytes },
            _ if writes_stack_pointer => GoFunction::SwitchesStack { frame_bytes },
            _ => GoFunction::Ordinary { frame_bytes },
        })
    }
}

/// A header begins with its magic number, two zeros, the unit of instructions and the size of a pointer.
fn is_header(bytes: &[u8; 8]) -> bool {
    matches!(u32_at(bytes, 0), Some(MAGIC_1_18 | MAGIC_1_20)) && matches!(bytes[4..], [0, 0, 1 | 4, 8])
}

/// Returns the value that a list gives for a distance from its function's start.
///
/// The list has pairs of a change of the value, which begins at -1, and the length of code that the result holds
/// for. A change keeps its sign in its lowest bit, and a change of 0 ends the list.
fn value_at(mut list: &[u8], distance: u64) -> Option<i64> {
    let (mut value, mut end) = (-1, 0);
    while end <= distance {
        let change = i64::from(take_varint(&mut list).filter(|change| *change != 0)?);
        value += (change >> 1) ^ -(change & 1);
        end += u64::from(take_varint(&mut list)?);
    }
    Some(value)
}

fn take_varint(bytes: &mut &[u8]) -> Option<u32> {
    let mut value = 0;
    for shift in [0, 7, 14, 21, 28] {
        let byte = bytes.split_off_first()?;
        value |= u32::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}
