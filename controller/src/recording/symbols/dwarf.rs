//! Finds the inlined functions and the source lines at a set of addresses, in DWARF.
//!
//! Only the compilation units that hold one of the addresses are opened, and each is walked once for all
//! of its addresses. The `addr2line` crate is not used because it opens every unit first, which for libc
//! takes several times as long as all the work here, and nearly every `stop` has samples in libc.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::OnceLock;

use foldhash::HashSet;
use gimli::{
    Abbreviation, AttributeValue, DebugInfoOffset, EndianSlice, NativeEndian, SectionId, UnitOffset,
};
use rayon::prelude::*;

use super::demangle::demangle;
use super::line_table::{self, DwarfReader};
use super::section_cache::{self, SectionBytes};
use super::types::SourceLine;

/// The sections that symbolization needs. The others can be large, and slow to decompress.
const NEEDED_SECTIONS: [SectionId; 10] = [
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

/// A function's name is at most a few references away from its entry, so a longer chain is a cycle.
const MAX_REFERENCES: usize = 8;

type CompilationUnit<'a> = gimli::Unit<DwarfReader<'a>>;

/// What DWARF says of one address.
#[derive(Default)]
pub struct InlineStack {
    /// The function that holds the address, and then those that are inlined there, outermost first. An
    /// entry is `None` if the function has no name.
    pub functions: Vec<Option<String>>,
    pub line: Option<SourceLine>,
}

/// The inline stack at each address that DWARF covers.
pub type InlineStacks = BTreeMap<u64, InlineStack>;

/// Looks up link-time `addresses` in the DWARF of `file`, which may refer to a `supplement`. A unit that
/// cannot be parsed is left out.
pub fn find_inline_stacks(
    file: &object::File<'_>,
    supplement: Option<&object::File<'_>>,
    addresses: &BTreeSet<u64>,
) -> InlineStacks {
    let sections = DebugSections::load(file);
    let supplement = supplement.map(DebugSections::load);
    let info = DebugInfo::new(&sections, supplement.as_ref());
    let search_unit = |start: DebugInfoOffset| info.search_unit(&info.open_unit(start)?, addresses);
    info.units_to_search(addresses).into_par_iter().filter_map(search_unit).flatten_iter().collect()
}

/// The decompressed [`NEEDED_SECTIONS`] of one file.
struct DebugSections<'a>(HashMap<SectionId, SectionBytes<'a>>);

impl<'a> DebugSections<'a> {
    fn load(file: &object::File<'a>) -> Self {
        let load_one = |id: SectionId| Some((id, section_cache::load_section(file, id.name())?));
        Self(NEEDED_SECTIONS.into_par_iter().filter_map(load_one).collect())
    }

    fn to_dwarf(&self) -> gimli::Dwarf<DwarfReader<'_>> {
        let contents = |id| self.0.get(&id).map_or(&[][..], |bytes| (**bytes).as_ref());
        let Ok(dwarf) =
            gimli::Dwarf::load(|id| Ok::<_, Infallible>(EndianSlice::new(contents(id), NativeEndian)));
        dwarf
    }
}

/// All units of a file, by their start. Each is opened when a reference first leads into it.
type UnitIndex<'a> = BTreeMap<DebugInfoOffset, OnceLock<Option<Box<CompilationUnit<'a>>>>>;

/// The DWARF of one file, and of its supplementary file if it has one.
struct DebugInfo<'a> {
    dwarf: gimli::Dwarf<DwarfReader<'a>>,
    /// This is built on first use, since that touches all of the largest section and few files need it.
    unit_index: OnceLock<UnitIndex<'a>>,
    supplement: Option<Box<Self>>,
}

impl<'a> DebugInfo<'a> {
    fn new(sections: &'a DebugSections<'_>, supplement: Option<&'a DebugSections<'_>>) -> Self {
        let mut dwarf = sections.to_dwarf();
        if let Some(supplement) = supplement {
            dwarf.set_sup(supplement.to_dwarf());
        }
        let supplement = supplement.map(|supplement| Box::new(Self::new(supplement, None)));
        Self { dwarf, unit_index: OnceLock::new(), supplement }
    }

    fn unit_index(&self) -> &UnitIndex<'a> {
        self.unit_index.get_or_init(|| {
            let headers = self.dwarf.units().map_while(Result::ok);
            headers.filter_map(|header| Some((header.debug_info_offset()?, OnceLock::new()))).collect()
        })
    }

    /// Returns the units that `.debug_aranges` gives for the addresses. Not every compiler lists its units
    /// there, so if some address is in none of them, all units that are not listed are returned too.
    fn units_to_search(&self, addresses: &BTreeSet<u64>) -> BTreeSet<DebugInfoOffset> {
        let mut listed_units = HashSet::default();
        let mut units = BTreeSet::new();
        let mut covered_addresses = BTreeSet::new();
        let mut headers = self.dwarf.debug_aranges.headers();
        while let Ok(Some(header)) = headers.next() {
            listed_units.insert(header.debug_info_offset());
            for entry in header.entries().flatten() {
                for address in addresses_in(addresses, entry.range()) {
                    units.insert(header.debug_info_offset());
                    covered_addresses.insert(address);
                }
            }
        }
        if covered_addresses.len() < addresses.len() {
            units.extend(self.unit_index().keys().filter(|start| !listed_units.contains(start)));
        }
        units
    }

    fn open_unit(&self, start: DebugInfoOffset) -> Option<CompilationUnit<'a>> {
        self.dwarf.unit(self.dwarf.debug_info.header_from_offset(start).ok()?).ok()
    }

    /// Returns the inline stacks of those `addresses` that are in the unit.
    fn search_unit(&self, unit: &CompilationUnit<'a>, addresses: &BTreeSet<u64>) -> Option<InlineStacks> {
        let mut unit_ranges = self.dwarf.unit_ranges(unit).ok()?.flatten();
        if !unit_ranges.any(|range| addresses_in(addresses, range).next().is_some()) {
            return None;
        }
        let mut stacks = InlineStacks::new();
        let mut entries = unit.entries_raw(None).ok()?;
        while !entries.is_empty() {
            let offset = entries.next_offset();
            let Some(abbreviation) = entries.read_abbreviation().ok()? else { continue };
            entries.skip_attributes(abbreviation.attributes()).ok()?;
            if !is_function_with_code(abbreviation) {
                continue;
            }
            let ranges = self.dwarf.die_ranges(unit, &unit.entry(offset).ok()?).ok()?;
            let name = std::cell::LazyCell::new(|| {
                self.function_name(unit, offset, MAX_REFERENCES).filter(|name| !name.is_empty())
            });
            // An entry comes before those inside it, so each stack is built from the outermost function in.
            for address in ranges.flatten().flat_map(|range| addresses_in(addresses, range)) {
                let functions = &mut stacks.entry(address).or_default().functions;
                if abbreviation.tag() == gimli::DW_TAG_subprogram {
                    functions.clear();
                }
                functions.push((*name).clone());
            }
        }
        let lines = stacks.iter_mut().map(|(address, stack)| (*address, &mut stack.line)).collect();
        line_table::fill_lines(unit.unit_ref(&self.dwarf), lines);
        Some(stacks)
    }

    /// Returns the most qualified name that an entry has, or that the entries which it refers to have.
    fn function_name(
        &self,
        unit: &CompilationUnit<'a>,
        offset: UnitOffset,
        references_left: usize,
    ) -> Option<String> {
        let entry = unit.entry(offset).ok()?;
        let read_string = |attribute| {
            Some(self.dwarf.attr_string(unit, entry.attr_value(attribute)?).ok()?.to_string_lossy())
        };
        let follow_reference = |attribute| {
            let references_left = references_left.checked_sub(1)?;
            match entry.attr_value(attribute)? {
                AttributeValue::UnitRef(offset) => self.function_name(unit, offset, references_left),
                AttributeValue::DebugInfoRef(offset) => self.function_name_at(offset, references_left),
                AttributeValue::DebugInfoRefSup(offset) => {
                    self.supplement.as_ref()?.function_name_at(offset, references_left)
                }
                _ => None,
            }
        };
        let linkage_name =
            [gimli::DW_AT_linkage_name, gimli::DW_AT_MIPS_linkage_name].into_iter().find_map(read_string);
        // A linkage name is used only if it is mangled. In C it is an alias, such as `__GI___libc_write`.
        linkage_name
            .and_then(|name| demangle(&name))
            .or_else(|| follow_reference(gimli::DW_AT_abstract_origin))
            .or_else(|| follow_reference(gimli::DW_AT_specification))
            .or_else(|| read_string(gimli::DW_AT_name).map(Cow::into_owned))
    }

    /// Returns the name of the entry at an offset in `.debug_info`, which may be in any unit.
    fn function_name_at(&self, offset: DebugInfoOffset, references_left: usize) -> Option<String> {
        let (start, unit) = self.unit_index().range(..=offset).next_back()?;
        let unit = unit.get_or_init(|| self.open_unit(*start).map(Box::new)).as_ref()?;
        self.function_name(unit, UnitOffset(offset.0 - start.0), references_left)
    }
}

/// Returns whether entries of this form are functions, inlined or not, that have machine code.
fn is_function_with_code(abbreviation: &Abbreviation) -> bool {
    let gives_address = |name| matches!(name, gimli::DW_AT_low_pc | gimli::DW_AT_ranges);
    matches!(abbreviation.tag(), gimli::DW_TAG_subprogram | gimli::DW_TAG_inlined_subroutine)
        && abbreviation.attributes().iter().any(|attribute| gives_address(attribute.name()))
}

/// Returns the addresses in a range. A range at 0 has none, since it is that of a function which the linker
/// has dropped.
fn addresses_in(addresses: &BTreeSet<u64>, range: gimli::Range) -> impl Iterator<Item = u64> {
    addresses
        .range(range.begin..)
        .copied()
        .take_while(move |address| range.begin != 0 && *address < range.end)
}
