//! Finds Go's table of functions in an ELF file, by way of the runtime's `moduledata`.
//!
//! That structure begins with a pointer to the table. It also has the two addresses that the table's offsets
//! count from: that of Go's code, which follows C's after an external link, and that of the inline trees.

use std::ops::Range;

use object::{Object, ObjectSection};

use super::image::Image;
use super::table::{Bases, Header, Table, Version};

/// The sections that can begin with the table. An external link of a PIE before Go 1.26 merges the second one
/// into [`MERGED_SECTION`].
const TABLE_SECTIONS: [&str; 2] = [".gopclntab", ".data.rel.ro.gopclntab"];
const MERGED_SECTION: &str = ".data.rel.ro";
/// The section that has only `moduledata`, from Go 1.26.
const OWN_SECTION: &str = ".go.module";

/// The positions of some words in `moduledata`.
const FUNCTION_NAMES_WORD: u64 = 1;
const MAX_PC_WORD: u64 = 21;
const TEXT_WORD: u64 = 22;
const GOFUNC_WORD_1_18: u64 = 38;
const GOFUNC_WORD_1_20: u64 = 40;
/// From Go 1.26, `gofunc` has no fixed position, but is the first of these that points into the table.
const GOFUNC_WORDS: Range<u64> = 38..56;

/// Returns whether the file was built by Go, and has the sections that are read here.
pub fn is_go(file: &object::File<'_>) -> bool {
    file.section_by_name(".go.buildinfo").is_some_and(|section| section.file_range().is_some())
}

/// Returns the table of a Go program, or `None` if it has none in a known format.
pub fn find_table<'a>(file: &object::File<'a>) -> Option<Table<'a>> {
    if !is_go(file) || !file.is_64() || !file.is_little_endian() {
        return None;
    }
    let image = Image::of(
        file,
        &[&TABLE_SECTIONS[..], &[MERGED_SECTION, OWN_SECTION, ".noptrdata", ".rodata"]].concat(),
    );
    let mut own_sections = TABLE_SECTIONS.iter().filter_map(|name| file.section_by_name(name));
    let (address, header) = match own_sections.next() {
        Some(section) => (section.address(), Header::parse(section.data().ok()?)?),
        None => {
            let section = file.section_by_name(MERGED_SECTION)?;
            let bytes = section.data().ok()?;
            let header_at =
                |at: usize| Some((section.address().checked_add(at as u64)?, Header::parse(&bytes[at..])?));
            (0..bytes.len()).step_by(8).find_map(header_at)?
        }
    };
    let bases = match header.version {
        // This version has addresses where later ones have offsets.
        Version::Go1_16 => Bases { text: 0, gofunc: 0 },
        _ => read_bases(file, &image, address, &header)?,
    };
    Some(Table::new(header, address, bases, image))
}

fn read_bases(file: &object::File<'_>, image: &Image<'_>, table: u64, header: &Header<'_>) -> Option<Bases> {
    let own_section = file.section_by_name(OWN_SECTION);
    let has_own_section = own_section.is_some();
    let section = own_section.or_else(|| file.section_by_name(".noptrdata"))?;
    let word = |start: u64, index: u64| image.pointer_at(start.checked_add(8 * index)?);
    let function_names = table.checked_add(header.function_names_offset)?;
    let end = section.address().checked_add(section.data().ok()?.len() as u64)?;
    let start = (section.address()..end).step_by(8).find(|start| {
        word(*start, 0) == Some(table) && word(*start, FUNCTION_NAMES_WORD) == Some(function_names)
    })?;

    let text = word(start, TEXT_WORD)?;
    // These differ if the linker has split the code into several sections, each with a base of its own.
    if text.checked_add(header.end_of_code()?) != word(start, MAX_PC_WORD) {
        return None;
    }
    let gofunc = match header.version {
        _ if has_own_section => {
            let is_in_table = |pointer: &u64| pointer.wrapping_sub(table) < header.bytes.len() as u64;
            GOFUNC_WORDS.filter_map(|index| word(start, index)).find(is_in_table)
        }
        Version::Go1_18 => word(start, GOFUNC_WORD_1_18),
        _ => word(start, GOFUNC_WORD_1_20),
    };
    Some(Bases { text, gofunc: gofunc? })
}
