//! Plans the copy of a module: an ELF file with the module's headers, and with the contents of only
//! those sections that symbolization reads. The others become `SHT_NOBITS`, as in a separate debug file.

use object::NativeEndian as Native;
use object::elf::{self, SectionHeader64};
use object::read::elf::SectionHeader;

use crate::unwind::image::{Image, Sections};

/// A module whose symbol tables and unwind entries take more than this gets no copy.
const MAX_SYMBOL_BYTES: u64 = 256 << 20;
/// Debug information that takes more than this is left out of the copy.
const MAX_DEBUG_BYTES: u64 = 32 << 20;

/// The DWARF sections that give inlined functions and source lines.
const DEBUG_SECTIONS: [&[u8]; 10] = [
    b"abbrev",
    b"addr",
    b"aranges",
    b"info",
    b"line",
    b"line_str",
    b"ranges",
    b"rnglists",
    b"str",
    b"str_offsets",
];

/// The other sections that lead to names. Unwind entries delimit stripped functions, the links lead to separate
/// debug files, `.gnu_debugdata` is a compressed symbol table, and the rest are Go's.
const SYMBOL_SECTIONS: [&[u8]; 8] = [
    b".eh_frame",
    b".gnu_debuglink",
    b".gnu_debugaltlink",
    b".gnu_debugdata",
    b".gopclntab",
    b".data.rel.ro.gopclntab",
    b".go.module",
    b".go.buildinfo",
];

/// Before 1.26, Go leaves its module data and its trees of inlined calls among the program's other data.
const OLD_GO_SECTIONS: [&[u8]; 3] = [b".noptrdata", b".rodata", b".data.rel.ro"];

/// The reason why a module gets no copy.
#[derive(Debug, thiserror::Error)]
pub enum ExtractError {
    #[error("it has no section headers")]
    NoSections,
    #[error("its symbol tables are too large")]
    TooLarge,
}

/// A range of bytes, with its offset in the module and its offset in the copy.
pub struct Piece {
    pub from: u64,
    pub to: u64,
    pub length: u64,
}

/// The layout of a copy.
pub struct Extract {
    /// The file header, the program headers and the section headers, with which the copy begins.
    pub headers: Vec<u8>,
    pub pieces: Vec<Piece>,
    pub length: u64,
}

/// What symbolization needs a section for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Symbols,
    Debug,
    None,
}

/// Whether Go has built a module, and where that version keeps what describes its functions.
#[derive(Clone, Copy, PartialEq, Eq)]
enum GoLayout {
    NotGo,
    InOwnSections,
    AmongData,
}

impl GoLayout {
    fn of(sections: &Sections) -> Self {
        let has = |name: &[u8]| sections.headers.iter().any(|section| sections.name(section) == name);
        if !has(b".go.buildinfo") {
            Self::NotGo
        } else if has(b".go.module") {
            Self::InOwnSections
        } else {
            Self::AmongData
        }
    }
}

fn purpose_of(section: &SectionHeader64<Native>, name: &[u8], go: GoLayout) -> Purpose {
    let dwarf = name.strip_prefix(b".debug_").or_else(|| name.strip_prefix(b".zdebug_"));
    match section.sh_type(Native) {
        elf::SHT_NULL | elf::SHT_NOBITS => Purpose::None,
        elf::SHT_SYMTAB | elf::SHT_DYNSYM | elf::SHT_SYMTAB_SHNDX | elf::SHT_STRTAB | elf::SHT_NOTE => {
            Purpose::Symbols
        }
        _ if SYMBOL_SECTIONS.contains(&name) => Purpose::Symbols,
        // In a position-independent program, lld leaves the pointers in Go's tables to the relocations.
        _ if go != GoLayout::NotGo && name == b".rela.dyn" => Purpose::Symbols,
        _ if go == GoLayout::AmongData && OLD_GO_SECTIONS.contains(&name) => Purpose::Symbols,
        _ if dwarf.is_some_and(|name| DEBUG_SECTIONS.contains(&name)) => Purpose::Debug,
        _ => Purpose::None,
    }
}

impl Extract {
    pub fn of(image: &Image) -> Result<Self, ExtractError> {
        let sections = image.sections().ok_or(ExtractError::NoSections)?;
        let go = GoLayout::of(&sections);
        let purposes: Vec<Purpose> =
            sections.headers.iter().map(|section| purpose_of(section, sections.name(section), go)).collect();
        let bytes_of = |wanted| {
            let chosen = sections.headers.iter().zip(&purposes).filter(|(_, purpose)| **purpose == wanted);
            chosen.fold(0_u64, |sum, (section, _)| sum.saturating_add(section.sh_size(Native)))
        };
        if bytes_of(Purpose::Symbols) > MAX_SYMBOL_BYTES {
            return Err(ExtractError::TooLarge);
        }
        let has_debug = bytes_of(Purpose::Debug) <= MAX_DEBUG_BYTES;

        let (mut header, mut sections) = (image.header, sections.headers);
        let segments = object::bytes_of_slice(&image.segments);
        let sections_at = size_of_val(&header) + segments.len();
        header.e_phoff.set(Native, size_of_val(&image.header) as u64);
        header.e_shoff.set(Native, sections_at as u64);
        let mut end = (sections_at + size_of_val(&sections[..])) as u64;
        let mut pieces = Vec::new();
        for (section, purpose) in sections.iter_mut().zip(purposes) {
            if purpose == Purpose::Symbols || (purpose == Purpose::Debug && has_debug) {
                let (to, length) = (end.next_multiple_of(8), section.sh_size(Native));
                pieces.push(Piece { from: section.sh_offset(Native), to, length });
                section.sh_offset.set(Native, to);
                end = to + length;
            } else if section.sh_type(Native) != elf::SHT_NULL {
                section.sh_type.set(Native, elf::SHT_NOBITS);
            }
        }
        let headers = [object::bytes_of(&header), segments, object::bytes_of_slice(&sections)].concat();
        Ok(Self { headers, pieces, length: end })
    }
}
