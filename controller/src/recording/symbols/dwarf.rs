//! Finds the inlined functions and the source lines at some addresses, in DWARF.
//!
//! Only the units that hold one of the addresses are opened, and each is walked once for all of
//! them. A general index of the file takes longer than a `stop` may.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::OnceLock;

use foldhash::{HashSet, HashSetExt};
use gimli::{AttributeValue, DebugInfoOffset, EndianSlice, NativeEndian, SectionId, UnitOffset};
use rayon::prelude::*;

use super::{Named, demangled, inflated, locate};

/// The sections that names need. The others can be large, and slow to inflate.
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

/// A name is at most a few references away; more means a cycle.
const MOST_REFERENCES: usize = 8;

type Reader<'a> = EndianSlice<'a, NativeEndian>;
type Unit<'a> = gimli::Unit<Reader<'a>>;

/// The functions at each address, from the outermost in, and its line. One that has no name has an empty one.
pub type Nests = BTreeMap<u64, Named>;

pub fn functions_at(file: &object::File<'_>, addresses: &BTreeSet<u64>) -> Nests {
    let sections = Sections::of(file);
    let supplement_bytes = locate::supplement(file);
    let supplement = supplement_bytes.as_deref().and_then(|bytes| object::File::parse(bytes).ok());
    let supplement = supplement.as_ref().map(Sections::of);
    let info = Info::new(&sections, supplement.as_ref());
    let walk = |start: DebugInfoOffset| info.walk(&info.open(start)?, addresses);
    info.units_holding(addresses).into_par_iter().filter_map(walk).flatten_iter().collect()
}

struct Sections<'a>(HashMap<SectionId, inflated::Bytes<'a>>);

impl<'a> Sections<'a> {
    fn of(file: &object::File<'a>) -> Self {
        let load = |id: SectionId| Some((id, inflated::section(file, id.name())?));
        Self(NEEDED.into_par_iter().filter_map(load).collect())
    }

    fn dwarf(&self) -> gimli::Dwarf<Reader<'_>> {
        let section =
            |id| EndianSlice::new(self.0.get(&id).map_or(&[][..], |data| (**data).as_ref()), NativeEndian);
        let Ok(dwarf) = gimli::Dwarf::load(|id| Ok::<_, std::convert::Infallible>(section(id)));
        dwarf
    }
}

/// By their starts. Each is opened when it is first needed.
type Units<'a> = BTreeMap<DebugInfoOffset, OnceLock<Option<Box<Unit<'a>>>>>;

struct Info<'a> {
    dwarf: gimli::Dwarf<Reader<'a>>,
    /// Listing them touches all of the largest section, and few files need it.
    units: OnceLock<Units<'a>>,
    supplement: Option<Box<Self>>,
}

impl<'a> Info<'a> {
    fn new(sections: &'a Sections<'_>, supplement: Option<&'a Sections<'_>>) -> Self {
        let mut dwarf = sections.dwarf();
        supplement.into_iter().for_each(|supplement| dwarf.set_sup(supplement.dwarf()));
        let supplement = supplement.map(|supplement| Box::new(Self::new(supplement, None)));
        Self { dwarf, units: OnceLock::new(), supplement }
    }

    fn units(&self) -> &Units<'a> {
        self.units.get_or_init(|| {
            let starts =
                self.dwarf.units().map_while(Result::ok).filter_map(|header| header.debug_info_offset());
            starts.map(|start| (start, OnceLock::new())).collect()
        })
    }

    /// Those that `.debug_aranges` gives for the addresses. Not every compiler lists its units
    /// there, so for an address that none holds, also all that are not listed.
    fn units_holding(&self, addresses: &BTreeSet<u64>) -> BTreeSet<DebugInfoOffset> {
        let (mut listed, mut holding, mut held) = (HashSet::new(), BTreeSet::new(), BTreeSet::new());
        let mut headers = self.dwarf.debug_aranges.headers();
        while let Ok(Some(header)) = headers.next() {
            listed.insert(header.debug_info_offset());
            for address in header.entries().flatten().flat_map(|entry| within(addresses, entry.range())) {
                holding.insert(header.debug_info_offset());
                held.insert(address);
            }
        }
        if held.len() < addresses.len() {
            holding.extend(self.units().keys().filter(|start| !listed.contains(start)));
        }
        holding
    }

    fn open(&self, start: DebugInfoOffset) -> Option<Unit<'a>> {
        self.dwarf.unit(self.dwarf.debug_info.header_from_offset(start).ok()?).ok()
    }

    /// The unit that holds `offset`, and where in it that is.
    fn unit_at(&self, offset: DebugInfoOffset) -> Option<(&Unit<'a>, UnitOffset)> {
        let (start, opened) = self.units().range(..=offset).next_back()?;
        Some((
            opened.get_or_init(|| self.open(*start).map(Box::new)).as_ref()?,
            UnitOffset(offset.0 - start.0),
        ))
    }

    fn walk(&self, unit: &Unit<'a>, addresses: &BTreeSet<u64>) -> Option<Nests> {
        self.dwarf
            .unit_ranges(unit)
            .ok()?
            .flatten()
            .find(|range| within(addresses, *range).next().is_some())?;
        let mut nests = Nests::new();
        let mut entries = unit.entries_raw(None).ok()?;
        while !entries.is_empty() {
            let offset = entries.next_offset();
            let Some(abbreviation) = entries.read_abbreviation().ok()? else { continue };
            entries.skip_attributes(abbreviation.attributes()).ok()?;
            let is_inlined = abbreviation.tag() == gimli::DW_TAG_inlined_subroutine;
            let has_code = |spec: &gimli::AttributeSpecification| {
                matches!(spec.name(), gimli::DW_AT_low_pc | gimli::DW_AT_ranges)
            };
            if !(is_inlined || abbreviation.tag() == gimli::DW_TAG_subprogram)
                || !abbreviation.attributes().iter().any(has_code)
            {
                continue;
            }
            let ranges = self.dwarf.die_ranges(unit, &unit.entry(offset).ok()?).ok()?;
            let mut name = None;
            // An entry comes before those inside it.
            for address in ranges.flatten().flat_map(|range| within(addresses, range)) {
                let nest = &mut nests.entry(address).or_default().functions;
                nest.truncate(if is_inlined { nest.len() } else { 0 });
                nest.push(
                    name.get_or_insert_with(|| self.name(unit, offset, MOST_REFERENCES).unwrap_or_default())
                        .clone(),
                );
            }
        }
        self.add_lines(unit, &mut nests);
        Some(nests)
    }

    fn add_lines(&self, unit: &Unit<'a>, nests: &mut Nests) -> Option<()> {
        let mut rows = unit.line_program.clone()?.rows();
        let mut paths: HashMap<u64, Option<String>> = HashMap::new();
        let mut last: Option<gimli::LineRow> = None;
        // The addresses are few, so most rows need only a look at the next one.
        let mut next = None;
        while let Some((header, row)) = rows.next_row().ok()? {
            match last {
                Some(last)
                    if next.is_some_and(|next| next < row.address()) && last.address() < row.address() =>
                {
                    let path = paths
                        .entry(last.file_index())
                        .or_insert_with(|| self.path(unit, header, last.file(header)?));
                    let line = path.clone().zip(last.line().and_then(|line| line.get().try_into().ok()));
                    nests
                        .range_mut(last.address()..row.address())
                        .for_each(|(_, named)| named.line.clone_from(&line));
                }
                Some(_) => {
                    last = Some(*row).filter(|row| !row.end_sequence());
                    continue;
                }
                None => {}
            }
            // A sequence at 0 is that of a function which the linker has dropped.
            next = nests
                .range(row.address()..)
                .next()
                .map(|(address, _)| *address)
                .filter(|_| row.address() != 0);
            last = Some(*row).filter(|row| !row.end_sequence());
        }
        Some(())
    }

    fn path(
        &self,
        unit: &Unit<'a>,
        header: &gimli::LineProgramHeader<Reader<'a>>,
        file: &gimli::FileEntry<Reader<'a>>,
    ) -> Option<String> {
        let text = |value| Some(self.dwarf.attr_string(unit, value).ok()?.to_string_lossy().into_owned());
        let directory = file.directory(header).and_then(text).unwrap_or_default();
        Some(std::path::Path::new(&directory).join(text(file.path_name())?).to_string_lossy().into_owned())
    }

    /// The fullest name that an entry has, or that the entries it refers to have.
    fn name(&self, unit: &Unit<'a>, offset: UnitOffset, references_left: usize) -> Option<String> {
        let entry = unit.entry(offset).ok()?;
        let text = |attribute| {
            Some(self.dwarf.attr_string(unit, entry.attr_value(attribute)?).ok()?.to_string_lossy())
        };
        let referred = |attribute| {
            let (info, (unit, offset)) = match entry.attr_value(attribute)? {
                AttributeValue::UnitRef(offset) => (self, (unit, offset)),
                AttributeValue::DebugInfoRef(offset) => (self, self.unit_at(offset)?),
                AttributeValue::DebugInfoRefSup(offset) => {
                    self.supplement.as_deref().and_then(|s| Some((s, s.unit_at(offset)?)))?
                }
                _ => return None,
            };
            info.name(unit, offset, references_left.checked_sub(1)?)
        };
        let linked = [gimli::DW_AT_linkage_name, gimli::DW_AT_MIPS_linkage_name].into_iter().find_map(text);
        // In C that is an assembler's alias, such as __GI___libc_write.
        linked
            .and_then(|name| demangled(&name))
            .or_else(|| {
                [gimli::DW_AT_abstract_origin, gimli::DW_AT_specification].into_iter().find_map(referred)
            })
            .or_else(|| text(gimli::DW_AT_name).map(Cow::into_owned))
    }
}

/// A range at 0 is that of a function which the linker has dropped.
fn within(addresses: &BTreeSet<u64>, range: gimli::Range) -> impl Iterator<Item = u64> {
    addresses
        .range(range.begin..)
        .copied()
        .take_while(move |address| range.begin != 0 && *address < range.end)
}
