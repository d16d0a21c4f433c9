//! Finds inlined functions and source lines in DWARF.

use std::borrow::Cow;
use std::collections::HashMap;

use gimli::{Dwarf, EndianSlice, NativeEndian, SectionId};
use object::{Object, ObjectSection};
use rayon::prelude::*;

use super::{Symbol, locate};

/// The sections that names and lines need. The others can be large, and slow to inflate.
const NEEDED: [SectionId; 10] = [
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

struct Sections<'a>(HashMap<SectionId, Cow<'a, [u8]>>);

impl<'a> Sections<'a> {
    fn of(file: &object::File<'a>) -> Self {
        let load = |id: SectionId| Some((id, file.section_by_name(id.name())?.uncompressed_data().ok()?));
        Self(NEEDED.into_par_iter().filter_map(load).collect())
    }

    fn dwarf(&self) -> Dwarf<EndianSlice<'_, NativeEndian>> {
        let section = |id| EndianSlice::new(self.0.get(&id).map_or(&[][..], |data| data), NativeEndian);
        let Ok(dwarf) = Dwarf::load(|id| Ok::<_, std::convert::Infallible>(section(id)));
        dwarf
    }
}

/// For each address, its functions from the innermost out. A function with no name has an empty one.
pub fn functions_at(file: &object::File<'_>, addresses: &[Option<u64>]) -> Vec<Vec<Symbol>> {
    let sections = Sections::of(file);
    let supplement_bytes = locate::supplement(file);
    let supplement = supplement_bytes.as_deref().and_then(|bytes| object::File::parse(bytes).ok());
    let supplement = supplement.as_ref().map(Sections::of);
    let mut dwarf = sections.dwarf();
    supplement.iter().for_each(|supplement| dwarf.set_sup(supplement.dwarf()));
    let context = addr2line::Context::from_dwarf(dwarf).ok();
    let functions = |address: &Option<u64>| {
        let mut frames = context.as_ref()?.find_frames((*address)?).skip_all_loads().ok()?;
        let mut symbols = Vec::new();
        while let Some(frame) = frames.next().ok()? {
            let name = frame.function.and_then(|function| Some(function.demangle().ok()?.into_owned()));
            let source = frame.location.and_then(|at| Some((at.file?.to_owned(), at.line?)));
            symbols.push(Symbol { name: name.unwrap_or_default(), source });
        }
        Some(symbols)
    };
    addresses.iter().map(|address| functions(address).unwrap_or_default()).collect()
}
