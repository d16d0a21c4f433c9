//! Plans the copy of a module: an ELF file with the module's headers, and with the contents of only
//! those sections that naming reads. The others become `SHT_NOBITS`, as in a separate debug file.

use object::NativeEndian as Native;
use object::elf::{self, SectionHeader64};
use object::read::elf::SectionHeader;

use crate::unwind::image::Image;

/// A module whose symbol tables and unwind entries take more than this gets no copy.
const MOST_SYMBOL_BYTES: u64 = 256 << 20;
/// Debug information that takes more than this is left out of the copy.
const MOST_DEBUG_BYTES: u64 = 32 << 20;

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

/// Bytes of the module, and where in the copy they go.
pub struct Piece {
    pub from: u64,
    pub to: u64,
    pub length: u64,
}

pub struct Extract {
    /// The copy begins with these.
    pub headers: Vec<u8>,
    pub pieces: Vec<Piece>,
    pub length: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Symbols,
    Debug,
    None,
}

fn use_of(section: &SectionHeader64<Native>, name: &[u8]) -> Use {
    let dwarf = name.strip_prefix(b".debug_").or_else(|| name.strip_prefix(b".zdebug_"));
    match section.sh_type(Native) {
        elf::SHT_NULL | elf::SHT_NOBITS => Use::None,
        elf::SHT_SYMTAB | elf::SHT_DYNSYM | elf::SHT_SYMTAB_SHNDX | elf::SHT_STRTAB | elf::SHT_NOTE => {
            Use::Symbols
        }
        // Unwind entries delimit stripped functions, and the links lead to separate debug files.
        _ if matches!(name, b".eh_frame" | b".gnu_debuglink" | b".gnu_debugaltlink") => Use::Symbols,
        _ if dwarf.is_some_and(|name| DEBUG_SECTIONS.contains(&name)) => Use::Debug,
        _ => Use::None,
    }
}

impl Extract {
    /// Fails with the reason why the module gets no copy.
    pub fn of(image: &Image) -> Result<Self, &'static str> {
        let sections = image.sections().ok_or("it has no section headers")?;
        let uses: Vec<Use> = sections.headers.iter().map(|s| use_of(s, sections.name(s))).collect();
        let bytes_of = |wanted| {
            let chosen = sections.headers.iter().zip(&uses).filter(|(_, used)| **used == wanted);
            chosen.fold(0_u64, |sum, (section, _)| sum.saturating_add(section.sh_size(Native)))
        };
        if bytes_of(Use::Symbols) > MOST_SYMBOL_BYTES {
            return Err("its symbol tables are too large");
        }
        let has_debug = bytes_of(Use::Debug) <= MOST_DEBUG_BYTES;

        let (mut header, mut sections) = (image.header, sections.headers);
        let segments = object::bytes_of_slice(&image.segments);
        let sections_at = size_of_val(&header) + segments.len();
        header.e_phoff.set(Native, size_of_val(&image.header) as u64);
        header.e_shoff.set(Native, sections_at as u64);
        let mut end = (sections_at + size_of_val(&sections[..])) as u64;
        let mut pieces = Vec::new();
        for (section, used) in sections.iter_mut().zip(uses) {
            if used == Use::Symbols || (used == Use::Debug && has_debug) {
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
