//! Finds the inlined functions and the source lines at a set of addresses, in DWARF.
//!
//! Only the compilation units that hold one of the addresses are opened, and each is walked once for all
//! of its addresses. The `addr2line` crate is not used because it opens every unit first, which for libc
//! takes several times as long as all the work here, and nearly every `stop` has samples in libc.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use foldhash::HashSet;
use gimli::{Abbreviation, AttributeValue, DebugInfoOffset, UnitOffset};
use memmap2::Mmap;
use rayon::prelude::*;

use super::debug_sections::DebugSections;
use super::demangle::{demangle, is_outlined, source_name};
use super::line_table::{self, DwarfReader};
use super::types::{CallSite, InlineStack, InlineStacks, SourceOrigins};

/// A function's name is at most a few references away from its entry, so a longer chain is a cycle.
const MAX_REFERENCES: usize = 8;

type CompilationUnit<'a> = gimli::Unit<DwarfReader<'a>>;

/// The files that hold a module's DWARF.
#[derive(Clone, Copy)]
pub struct DwarfFiles<'a> {
    pub main: &'a object::File<'a>,
    /// The file that `dwz` has moved shared entries to.
    pub supplement: Option<&'a object::File<'a>>,
    pub split: SplitFiles<'a>,
}

/// Where the units are that `-gsplit-dwarf` has left only a skeleton of.
#[derive(Clone, Copy)]
pub struct SplitFiles<'a> {
    /// The `.dwp` file, into which the units have been packed.
    pub package: Option<&'a object::File<'a>>,
    /// Maps the files that may be the `.dwo` file which the compiler wrote to a path.
    pub find_objects: &'a (dyn Fn(&Path) -> Vec<Mmap> + Sync),
}

/// Looks up link-time `addresses`. A unit that cannot be parsed is left out.
pub fn find_inline_stacks(files: DwarfFiles<'_>, addresses: &BTreeSet<u64>) -> InlineStacks {
    let sections = DebugSections::load(files.main);
    let supplement = files.supplement.map(DebugSections::load);
    let package = files.split.package.map(DebugSections::load_split);
    let info = DebugInfo::new(&sections, supplement.as_ref());
    let search_unit = |start: DebugInfoOffset| {
        let unit = info.open_unit(start)?;
        let unit_ranges = info.dwarf.unit_ranges(&unit).ok()?.flatten();
        let mut covered = unit_ranges.flat_map(|range| addresses_in(addresses, range)).peekable();
        covered.peek()?;
        let mut stacks = match unit.dwo_id {
            None => info.find_functions(&unit, addresses)?,
            Some(_) => info
                .search_package(&unit, package.as_ref(), addresses)
                .or_else(|| info.search_objects(&unit, files.split, addresses))
                // The line table is not split off, so the skeleton is enough for the lines.
                .unwrap_or_else(|| {
                    let lacking = || InlineStack { lacks_split_unit: true, ..InlineStack::default() };
                    covered.map(|address| (address, lacking())).collect()
                }),
        };
        line_table::fill_lines(unit.unit_ref(&info.dwarf), &mut stacks);
        Some(stacks)
    };
    info.units_to_search(addresses).into_par_iter().filter_map(search_unit).flatten_iter().collect()
}

/// Returns the source files of the units that hold one of the link-time `addresses`.
pub fn find_source_origins(files: DwarfFiles<'_>, addresses: &BTreeSet<u64>) -> SourceOrigins {
    let sections = DebugSections::load(files.main);
    let supplement = files.supplement.map(DebugSections::load);
    let info = DebugInfo::new(&sections, supplement.as_ref());
    let mut origins = SourceOrigins::new();
    for unit in info.units_to_search(addresses).into_iter().filter_map(|start| info.open_unit(start)) {
        let Ok(ranges) = info.dwarf.unit_ranges(&unit) else { continue };
        if ranges.map_while(Result::ok).any(|range| addresses_in(addresses, range).next().is_some()) {
            line_table::add_origins(unit.unit_ref(&info.dwarf), &mut origins);
        }
    }
    origins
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

    /// Looks for a skeleton's unit in a `.dwp` file, and returns its functions at the addresses.
    fn search_package(
        &self,
        skeleton: &CompilationUnit<'_>,
        package: Option<&DebugSections<'_>>,
        addresses: &BTreeSet<u64>,
    ) -> Option<InlineStacks> {
        let split = package?.to_package().ok()?.find_cu(skeleton.dwo_id?, &self.dwarf).ok()??;
        search_split(skeleton, split, addresses)
    }

    /// Looks for a skeleton's unit in its `.dwo` file, and returns its functions at the addresses.
    fn search_objects(
        &self,
        skeleton: &CompilationUnit<'a>,
        files: SplitFiles<'_>,
        addresses: &BTreeSet<u64>,
    ) -> Option<InlineStacks> {
        let to_path = |name: DwarfReader<'a>| Path::new(OsStr::from_bytes(name.slice()));
        let name = self.dwarf.attr_string(skeleton, skeleton.dwo_name().ok()??).ok()?;
        let path = skeleton.comp_dir.map_or(Path::new(""), to_path).join(to_path(name));
        (files.find_objects)(&path).iter().find_map(|bytes| {
            let sections = DebugSections::load_split(&object::File::parse(&**bytes).ok()?);
            let mut split = sections.to_dwarf();
            split.make_dwo(&self.dwarf);
            search_split(skeleton, split, addresses)
        })
    }

    /// Returns the functions at those `addresses` that are in the unit, without their lines.
    fn find_functions(&self, unit: &CompilationUnit<'a>, addresses: &BTreeSet<u64>) -> Option<InlineStacks> {
        let mut stacks = InlineStacks::new();
        let mut entries = unit.entries_raw(None).ok()?;
        while !entries.is_empty() {
            let offset = entries.next_offset();
            let Some(abbreviation) = entries.read_abbreviation().ok()? else { continue };
            entries.skip_attributes(abbreviation.attributes()).ok()?;
            if !is_function_with_code(abbreviation) {
                continue;
            }
            let entry = unit.entry(offset).ok()?;
            let ranges = self.dwarf.die_ranges(unit, &entry).ok()?;
            let call_position = || {
                let AttributeValue::FileIndex(file) = entry.attr_value(gimli::DW_AT_call_file)? else {
                    return None;
                };
                let line = entry.attr_value(gimli::DW_AT_call_line)?.udata_value()?;
                Some((file, u32::try_from(line).ok().filter(|line| *line > 0)?))
            };
            let name = std::cell::LazyCell::new(|| {
                self.function_name(unit, offset, MAX_REFERENCES).filter(|name| !name.is_empty())
            });
            // An entry comes before those inside it, so each stack is built from the outermost function in.
            for address in ranges.flatten().flat_map(|range| addresses_in(addresses, range)) {
                let stack = stacks.entry(address).or_default();
                if abbreviation.tag() == gimli::DW_TAG_subprogram {
                    stack.is_ambiguous |= !stack.functions.is_empty();
                    stack.functions.clear();
                    stack.call_sites.clear();
                }
                stack.call_sites.push(CallSite { position: call_position(), line: None });
                stack.functions.push((*name).clone());
            }
        }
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
        let plain_name = || {
            let name = read_string(gimli::DW_AT_name)?;
            if is_outlined(&name) {
                return Some(source_name(&name));
            }
            // gfortran gives no linkage name to a module's private procedure.
            let module =
                fortran_module_of(unit, offset).and_then(|module| self.dwarf.attr_string(unit, module).ok());
            Some(match module {
                Some(module) => format!("{}::{name}", module.to_string_lossy()),
                None => name.into_owned(),
            })
        };
        // A linkage name is used only if it is mangled. In C it is an alias, such as `__GI___libc_write`.
        linkage_name
            .and_then(|name| demangle(&name))
            .or_else(|| follow_reference(gimli::DW_AT_abstract_origin))
            .or_else(|| follow_reference(gimli::DW_AT_specification))
            .or_else(plain_name)
    }

    /// Returns the name of the entry at an offset in `.debug_info`, which may be in any unit.
    fn function_name_at(&self, offset: DebugInfoOffset, references_left: usize) -> Option<String> {
        let (start, unit) = self.unit_index().range(..=offset).next_back()?;
        let unit = unit.get_or_init(|| self.open_unit(*start).map(Box::new)).as_ref()?;
        self.function_name(unit, UnitOffset(offset.0 - start.0), references_left)
    }
}

/// Returns the functions at the addresses, if `split` has the very unit that `skeleton` stands for. A `.dwo` file
/// that a later build has written has another id.
fn search_split(
    skeleton: &CompilationUnit<'_>,
    split: gimli::Dwarf<DwarfReader<'_>>,
    addresses: &BTreeSet<u64>,
) -> Option<InlineStacks> {
    let info = DebugInfo { dwarf: split, unit_index: OnceLock::new(), supplement: None };
    let mut units = info.unit_index().keys().filter_map(|start| info.open_unit(*start));
    let mut unit = units.find(|unit| unit.dwo_id == skeleton.dwo_id)?;
    unit.copy_relocated_attributes(skeleton);
    info.find_functions(&unit, addresses)
}

/// Returns the name of the Fortran module that directly holds the entry at an offset, if one does.
fn fortran_module_of<'a>(
    unit: &CompilationUnit<'a>,
    offset: UnitOffset,
) -> Option<AttributeValue<DwarfReader<'a>>> {
    const FORTRAN: [gimli::DwLang; 4] = [
        gimli::DW_LANG_Fortran90,
        gimli::DW_LANG_Fortran95,
        gimli::DW_LANG_Fortran03,
        gimli::DW_LANG_Fortran08,
    ];
    let mut tree = unit.entries_tree(None).ok()?;
    let root = tree.root().ok()?;
    let AttributeValue::Language(language) = root.entry().attr_value(gimli::DW_AT_language)? else {
        return None;
    };
    if !FORTRAN.contains(&language) {
        return None;
    }
    let mut children = root.children();
    while let Some(child) = children.next().ok()? {
        if child.entry().tag() != gimli::DW_TAG_module {
            continue;
        }
        let name = child.entry().attr_value(gimli::DW_AT_name);
        let mut members = child.children();
        while let Some(member) = members.next().ok()? {
            if member.entry().offset() == offset {
                return name;
            }
        }
    }
    None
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
