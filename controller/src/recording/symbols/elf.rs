//! Symbolizes addresses of one ELF file, from its symbol tables, its DWARF and its unwind entries.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use gimli::{BaseAddresses, EhFrame, NativeEndian, UnwindSection};
use object::{Object, ObjectSection, ObjectSegment};
use perftap_common::recording::frame::FileOffset;

use super::dwarf::{self, InlineStacks};
use super::locate;
use super::symbol_table::SymbolTable;
use super::types::{AddressInfo, ModuleSymbols, SymbolError};

/// The result of looking addresses up in a module.
pub struct ElfSymbols {
    pub symbols: ModuleSymbols,
    /// Whether the file is an agent's copy that leaves out the module's debug information for its size.
    pub lacks_debug_info: bool,
}

/// A module's file, and the other files that its debug information is in.
pub struct ElfFiles<'a> {
    pub module: &'a object::File<'a>,
    pub debug_file: Option<&'a object::File<'a>>,
    /// The file that `dwz` has moved shared DWARF entries to.
    pub supplement: Option<&'a object::File<'a>>,
}

/// Finds the debug files of the module with these `bytes`, which the job had at `path`, and looks up file
/// offsets in it.
pub fn symbolize(
    bytes: &[u8],
    path: &Path,
    offsets: &BTreeSet<FileOffset>,
) -> Result<ElfSymbols, SymbolError> {
    let module = object::File::parse(bytes).map_err(SymbolError::Malformed)?;
    let debug_bytes = locate::find_debug_file(&module, path);
    let debug_file = debug_bytes.as_deref().and_then(|bytes| object::File::parse(bytes).ok());
    let supplement_bytes = locate::find_supplement(debug_file.as_ref().unwrap_or(&module));
    let supplement = supplement_bytes.as_deref().and_then(|bytes| object::File::parse(bytes).ok());
    let files =
        ElfFiles { module: &module, debug_file: debug_file.as_ref(), supplement: supplement.as_ref() };
    Ok(symbolize_parsed(&files, path, offsets))
}

/// Looks up file offsets in a module whose files have all been found. The result has an entry for each offset.
pub fn symbolize_parsed(files: &ElfFiles<'_>, path: &Path, offsets: &BTreeSet<FileOffset>) -> ElfSymbols {
    let ElfFiles { module, debug_file, supplement } = *files;
    let addresses: BTreeSet<u64> =
        offsets.iter().filter_map(|offset| link_address(module, *offset)).collect();
    let (inline_stacks, symbol_table) = rayon::join(
        || dwarf::find_inline_stacks(debug_file.unwrap_or(module), supplement, &addresses),
        || SymbolTable::read(module, debug_file, &addresses),
    );
    let resolver =
        AddressResolver { file: module, path, inline_stacks, symbol_table, unwind_ranges: OnceCell::new() };
    let resolve = |offset: FileOffset| resolver.resolve(link_address(module, offset)?);
    let symbols = offsets.iter().map(|offset| (*offset, resolve(*offset).unwrap_or_default())).collect();

    // A copy keeps the headers of the sections whose contents it leaves out.
    let debug_info =
        [".debug_info", ".zdebug_info"].into_iter().find_map(|name| module.section_by_name(name));
    let lacks_debug_info =
        debug_file.is_none() && debug_info.is_some_and(|section| section.file_range().is_none());
    ElfSymbols { symbols, lacks_debug_info }
}

/// Combines what the parts of an ELF file say about an address.
struct AddressResolver<'a> {
    file: &'a object::File<'a>,
    path: &'a Path,
    inline_stacks: InlineStacks,
    symbol_table: SymbolTable<'a>,
    /// These are read only if some address has no name, as in a stripped file.
    unwind_ranges: OnceCell<Vec<Range<u64>>>,
}

impl AddressResolver<'_> {
    fn resolve(&self, address: u64) -> Option<AddressInfo> {
        let stack = self.inline_stacks.get(&address);
        let (outermost, inlined) = stack.and_then(|stack| stack.functions.split_first()).unzip();
        // The symbol table has the name that callers use, where DWARF may have an internal one.
        let name = self
            .symbol_table
            .name_covering(address)
            .or_else(|| outermost?.clone())
            .or_else(|| self.name_without_symbol(address))?;
        let inlined = inlined.unwrap_or_default().iter().rev().flatten().cloned();
        Some(AddressInfo {
            functions: inlined.chain([name]).collect(),
            line: stack.and_then(|stack| stack.line.clone()),
            shared_with: Vec::new(),
        })
    }

    /// Names an address that neither a sized symbol nor DWARF covers, as `[plt]` or `MODULE+0xSTART`.
    fn name_without_symbol(&self, address: u64) -> Option<String> {
        let is_in_plt = self.file.sections().any(|section| {
            section.name().is_ok_and(|name| name.starts_with(".plt"))
                && address.checked_sub(section.address()).is_some_and(|within| within < section.size())
        });
        if is_in_plt {
            return Some("[plt]".into());
        }
        // Unwind entries outlast stripping, and still tell where each function begins and ends.
        let ranges = self.unwind_ranges.get_or_init(|| read_unwind_ranges(self.file));
        let before = &ranges[..ranges.partition_point(|range| range.start <= address)];
        let start = before.last().filter(|range| range.contains(&address))?.start;
        let module = self.path.file_name().unwrap_or_default().to_string_lossy();
        Some(self.symbol_table.name_of_sizeless(start).unwrap_or_else(|| format!("{module}+{start:#x}")))
    }
}

/// Converts a file offset to the virtual address that the linker gave it, which symbols and DWARF use.
fn link_address(file: &object::File<'_>, offset: FileOffset) -> Option<u64> {
    file.segments().find_map(|segment| {
        let (start, length) = segment.file_range();
        let within = offset.0.checked_sub(start).filter(|within| *within < length)?;
        segment.address().checked_add(within)
    })
}

/// Returns the address range of every function that has an entry in `.eh_frame`, sorted.
fn read_unwind_ranges(file: &object::File<'_>) -> Vec<Range<u64>> {
    let Some(section) = file.section_by_name(".eh_frame") else { return Vec::new() };
    let mut eh_frame = EhFrame::new(section.data().unwrap_or_default(), NativeEndian);
    eh_frame.set_address_size(if file.is_64() { 8 } else { 4 });
    let bases = BaseAddresses::default().set_eh_frame(section.address());
    let mut entries = eh_frame.entries(&bases);
    let mut ranges = Vec::new();
    // A few CIEs serve all functions, and parsing one takes longer than parsing an FDE, so they are cached.
    let mut cies = BTreeMap::new();
    while let Ok(Some(entry)) = entries.next() {
        let gimli::CieOrFde::Fde(partial) = entry else { continue };
        let fde = partial.parse(|eh_frame, bases, offset| {
            cies.entry(offset.0).or_insert_with(|| eh_frame.cie_from_offset(bases, offset)).clone()
        });
        if let Ok(fde) = fde {
            ranges.push(fde.initial_address()..fde.end_address());
        }
    }
    ranges.sort_unstable_by_key(|range| (range.start, range.end));
    ranges
}
