//! Recognises CPython in an ELF file, and finds its version and its runtime state.

use std::ops::Range;

use object::NativeEndian as Native;
use object::elf::{self, Sym64};
use object::read::elf::{ProgramHeader, SectionHeader, Sym};

use super::layout::{DEBUG_OFFSET_WORDS, KNOWN_VERSIONS, Layout};
use crate::code::address_space::Mapping;
use crate::unwind::image::{Image, LinkAddress, Sections};

/// The low byte of `Py_Version` is below this in an alpha or a beta, whose structures may yet change.
const RELEASE_CANDIDATE: u64 = 0xc0;

/// A CPython whose structures are not known.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0}: its functions are not named, since perftap reads the releases of Python 3.{oldest} to 3.{newest}; use one of \
     those, or from 3.12 on run it with `-X perf`",
    oldest = KNOWN_VERSIONS.start(),
    newest = KNOWN_VERSIONS.end()
)]
pub struct UnknownVersion(String);

/// An interpreter in a process. In a [`Binary`], its addresses are those of the file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interpreter {
    pub layout: Layout,
    /// The address of `_PyRuntime`.
    pub runtime: u64,
    /// The address of `PyCode_Type`, unless the file has no symbols.
    pub code_type: Option<u64>,
    /// The code of `_PyEval_EvalFrameDefault`, without any parts that the compiler has moved elsewhere.
    pub eval: Range<u64>,
    /// The addresses of the whole file.
    pub image: Range<u64>,
}

/// The executable or the library that holds an interpreter.
pub struct Binary {
    linked: Interpreter,
    /// The end of each executable segment in the file, with its address less its offset.
    code_segments: Vec<(u64, u64)>,
}

impl Binary {
    /// Returns `None` if the file holds no CPython. Unless `is_likely`, it is taken for one only if it has the
    /// section that CPython has had since 3.10, which is quicker to look for than a symbol.
    pub fn recognise(image: &Image, name: &str, is_likely: bool) -> Option<Result<Self, UnknownVersion>> {
        let sections = image.sections()?;
        let section = sections.find(b".PyRuntime");
        if section.is_none() && !is_likely {
            return None;
        }
        let symbols = Symbols::read(image, &sections).unwrap_or_default();
        let address_of = |symbol| symbols.find(symbol).map(|range| range.start);
        let Some(runtime) = address_of("_PyRuntime").or(section.map(|section| section.sh_addr(Native)))
        else {
            return address_of("PyEval_EvalFrameEx").map(|_| Err(UnknownVersion(name.into())));
        };
        let debug_offsets = read_words(image, runtime).filter(|words| words[0].to_ne_bytes() == *b"xdebugpy");
        let version = debug_offsets.map(|words| words[1]);
        let version = version.or_else(|| Some(read_words::<1>(image, address_of("Py_Version")?)?[0]));
        let minor = match version {
            Some(version) if version & 0xff < RELEASE_CANDIDATE => None,
            Some(version) => Some((version >> 16) as u8),
            // These functions came with 3.10 and 3.9.
            None if address_of("Py_NewRef").is_some() => Some(10),
            None if address_of("PyFrame_GetCode").is_some() => Some(9),
            None => minor_version_in(name),
        };
        let Some(layout) = minor.and_then(|minor| Layout::of(minor, debug_offsets.as_ref())) else {
            return Some(Err(UnknownVersion(name.into())));
        };

        let (mut lowest, mut highest, mut code_segments) = (u64::MAX, 0, Vec::new());
        for segment in image.segments.iter().filter(|segment| segment.p_type(Native) == elf::PT_LOAD) {
            let (address, offset) = (segment.p_vaddr(Native), segment.p_offset(Native));
            lowest = lowest.min(address);
            highest = highest.max(address.saturating_add(segment.p_memsz(Native)));
            if segment.p_flags(Native).0 & elf::PF_X.0 != 0 {
                code_segments
                    .push((offset.saturating_add(segment.p_filesz(Native)), address.wrapping_sub(offset)));
            }
        }
        let linked = Interpreter {
            layout,
            runtime,
            code_type: address_of("PyCode_Type"),
            eval: symbols.find("_PyEval_EvalFrameDefault").unwrap_or_default(),
            image: lowest..highest,
        };
        Some(Ok(Self { linked, code_segments }))
    }

    /// Returns the interpreter of a process in which `code` maps some of this file's code.
    pub fn loaded_at(&self, code: &Mapping) -> Option<Interpreter> {
        let (_, shift) = self.code_segments.iter().find(|(end, _)| code.offset.0 < *end)?;
        let bias = code.start.0.wrapping_sub(code.offset.0.wrapping_add(*shift));
        let moved = |range: &Range<u64>| range.start.wrapping_add(bias)..range.end.wrapping_add(bias);
        Some(Interpreter {
            layout: self.linked.layout,
            runtime: self.linked.runtime.wrapping_add(bias),
            code_type: self.linked.code_type.map(|address| address.wrapping_add(bias)),
            eval: moved(&self.linked.eval),
            image: moved(&self.linked.image),
        })
    }
}

/// Returns the 11 of a name such as `libpython3.11.so.1.0`.
fn minor_version_in(name: &str) -> Option<u8> {
    let (_, rest) = name.split_once("python3.")?;
    rest.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}

fn read_words<const N: usize>(image: &Image, address: u64) -> Option<[u64; N]> {
    const { assert!(N <= DEBUG_OFFSET_WORDS) };
    let bytes = image.read(LinkAddress(address), 8 * N as u64)?;
    Some(bytes.as_chunks().0.first_chunk::<N>()?.map(u64::from_ne_bytes))
}

/// The dynamic symbols, which even a stripped interpreter exports for its extension modules.
#[derive(Default)]
struct Symbols {
    entries: Vec<u8>,
    names: Vec<u8>,
}

impl Symbols {
    fn read(image: &Image, sections: &Sections) -> Option<Self> {
        let read = |name: &[u8]| {
            let section = sections.find(name)?;
            image.read(LinkAddress(section.sh_addr(Native)), section.sh_size(Native))
        };
        Some(Self { entries: read(b".dynsym")?, names: read(b".dynstr")? })
    }

    /// Returns the addresses of a symbol that the file defines.
    fn find(&self, name: &str) -> Option<Range<u64>> {
        let entries: &[Sym64<Native>] = object::slice_from_all_bytes(&self.entries).ok()?;
        let entry = entries.iter().find(|entry| {
            let rest = self.names.get(entry.st_name(Native) as usize..).unwrap_or_default();
            rest.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b"\0"))
                && !entry.is_undefined(Native)
        })?;
        Some(entry.st_value(Native)..entry.st_value(Native).saturating_add(entry.st_size(Native)))
    }
}

#[cfg(test)]
impl Interpreter {
    pub fn example() -> Self {
        Self { layout: Layout::of(12, None).unwrap(), runtime: 0, code_type: None, eval: 0..0, image: 0..0 }
    }
}
