//! Finds inlined functions and source lines in DWARF.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use addr2line::Context;
use gimli::{Abbreviations, Dwarf, EndianSlice, NativeEndian, SectionId};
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

type Reader<'a> = EndianSlice<'a, NativeEndian>;

struct Sections<'a>(HashMap<SectionId, Cow<'a, [u8]>>);

impl<'a> Sections<'a> {
    fn of(file: &object::File<'a>) -> Self {
        let load = |id: SectionId| Some((id, file.section_by_name(id.name())?.uncompressed_data().ok()?));
        Self(NEEDED.into_par_iter().filter_map(load).collect())
    }

    fn dwarf(&self) -> Dwarf<Reader<'_>> {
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
    let context = |only: Option<&BTreeSet<u64>>| {
        let mut dwarf = sections.dwarf();
        supplement.iter().for_each(|supplement| dwarf.set_sup(supplement.dwarf()));
        only.into_iter().for_each(|wanted| hide_other_units(&mut dwarf, wanted));
        Context::from_dwarf(dwarf).ok()
    };
    let narrow = context(Some(&addresses.iter().flatten().copied().collect()));
    // After link-time optimization a function's name can be in a unit that we have hidden.
    let whole = LazyCell::new(|| context(None));
    let at = |address: u64| look_up(narrow.as_ref()?, address).or_else(|| look_up(whole.as_ref()?, address));
    addresses.iter().map(|address| address.and_then(at).unwrap_or_default()).collect()
}

fn look_up(context: &Context<Reader<'_>>, address: u64) -> Option<Vec<Symbol>> {
    let mut frames = context.find_frames(address).skip_all_loads().ok()?;
    let mut symbols = Vec::new();
    while let Some(frame) = frames.next().ok()? {
        let name = frame.function.and_then(|function| Some(function.demangle().ok()?.into_owned()));
        let source = frame.location.and_then(|at| Some((at.file?.to_owned(), at.line?)));
        symbols.push(Symbol { name: name.unwrap_or_default(), source });
    }
    Some(symbols)
}

/// addr2line opens every unit up front, and libc has two thousand: two thirds of the time that it
/// takes to name it. A unit whose abbreviations are given as empty is passed over at once.
fn hide_other_units(dwarf: &mut Dwarf<Reader<'_>>, wanted: &BTreeSet<u64>) {
    let mut is_wanted = HashMap::new();
    let mut headers = dwarf.debug_aranges.headers();
    while let Ok(Some(header)) = headers.next() {
        let mut ranges = header.entries().flatten().map(|entry| entry.range());
        let holds_one =
            ranges.any(|range| wanted.range(range.begin..).next().is_some_and(|at| *at < range.end));
        *is_wanted.entry(header.debug_info_offset()).or_default() |= holds_one;
    }
    // Units can share abbreviations, and a unit that lists no ranges may hold anything.
    let mut is_needed = HashMap::new();
    for unit in dwarf.units().map_while(Result::ok) {
        let is_wanted = unit.debug_info_offset().and_then(|at| is_wanted.get(&at).copied()).unwrap_or(true);
        *is_needed.entry(unit.debug_abbrev_offset()).or_insert(false) |= is_wanted;
    }
    let empty = Arc::new(Abbreviations::default());
    for (offset, _) in is_needed.into_iter().filter(|(_, is_needed)| !is_needed) {
        dwarf.abbreviations_cache.set::<Reader<'_>>(offset, Arc::clone(&empty));
    }
}
