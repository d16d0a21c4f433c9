//! Symbolizes addresses of one ELF file, from its symbol tables, its DWARF, Go's table and its unwind entries.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use object::{Object, ObjectSection, ObjectSegment};
use perftap_common::recording::frame::FileOffset;

use super::debuginfod::Client;
use super::dwarf::{self, DwarfFiles, SplitFiles};
use super::symbol_table::SymbolTable;
use super::types::{
    AddressInfo, Detail, InlineStack, InlineStacks, ModuleSymbols, SourceLine, SourceOrigins, SymbolError,
};
use super::unwind_ranges::UnwindRanges;
use super::{go, locate, mini_debug_info};

/// The offsets to look up, each with the detail in which it is known already.
pub type WantedOffsets = BTreeMap<FileOffset, Detail>;

/// The result of looking addresses up in a module.
#[derive(Default)]
pub struct ElfSymbols {
    pub symbols: ModuleSymbols,
    /// Whether the file is an agent's copy that leaves out the module's debug information for its size.
    pub lacks_debug_info: bool,
    /// Whether some address is in a unit whose `.dwo` file was not found.
    pub lacks_split_units: bool,
}

/// A module's file, and the other files that its debug information is in.
pub(super) struct ElfFiles<'a> {
    module: &'a object::File<'a>,
    debug_file: Option<&'a object::File<'a>>,
    dwarf: Option<DwarfFiles<'a>>,
}

/// The machine code of one symbol.
pub(super) struct FunctionExtent {
    /// Its link-time addresses.
    pub extent: Range<u64>,
    pub name: Option<String>,
}

/// Finds the debug files of the module with these `bytes`, which the job had at `path`, and looks up those
/// offsets of which the files can say more than is known.
pub fn symbolize(
    bytes: &[u8],
    path: &Path,
    wanted: &WantedOffsets,
    debuginfod: &Client<'_>,
) -> Result<ElfSymbols, SymbolError> {
    with_files(bytes, path, debuginfod, |files| files.symbolize(path, wanted))
}

/// Finds the debug files of the module with these `bytes`, and returns what `read` makes of them.
pub(super) fn with_files<T>(
    bytes: &[u8],
    path: &Path,
    debuginfod: &Client<'_>,
    read: impl FnOnce(&ElfFiles<'_>) -> T,
) -> Result<T, SymbolError> {
    let module = object::File::parse(bytes).map_err(SymbolError::Malformed)?;
    let debug_bytes = locate::find_debug_file(&module, path, debuginfod);
    let debug_file = parse(debug_bytes.as_deref());
    let with_dwarf = debug_file.iter().chain([&module]).find(|file| locate::has_dwarf(file));
    let supplement_bytes = with_dwarf.and_then(|file| locate::find_supplement(file, debuginfod));
    let package_bytes = with_dwarf.and_then(|_| locate::find_package(path));
    let (supplement, package) = (parse(supplement_bytes.as_deref()), parse(package_bytes.as_deref()));
    let split = SplitFiles {
        package: package.as_ref(),
        find_objects: &|written| locate::find_split_objects(path, written),
    };
    let dwarf = with_dwarf.map(|main| DwarfFiles { main, supplement: supplement.as_ref(), split });
    Ok(read(&ElfFiles { module: &module, debug_file: debug_file.as_ref(), dwarf }))
}

/// Looks up offsets in a file that also serves as its own supplement and package, and opens no other.
#[cfg(any(test, feature = "fuzzing"))]
pub fn symbolize_alone(file: &object::File<'_>, wanted: &WantedOffsets) -> ElfSymbols {
    files_alone(file).symbolize(Path::new("module"), wanted)
}

#[cfg(any(test, feature = "fuzzing"))]
pub(super) fn files_alone<'a>(file: &'a object::File<'a>) -> ElfFiles<'a> {
    let split = SplitFiles { package: Some(file), find_objects: &|_| Vec::new() };
    let dwarf = Some(DwarfFiles { main: file, supplement: Some(file), split });
    ElfFiles { module: file, debug_file: None, dwarf }
}

fn parse(bytes: Option<&[u8]>) -> Option<object::File<'_>> {
    object::File::parse(bytes?).ok()
}

impl ElfFiles<'_> {
    pub fn symbolize(&self, path: &Path, wanted: &WantedOffsets) -> ElfSymbols {
        let Self { module, debug_file, dwarf } = *self;
        let detail = self.detail();
        let offsets = wanted.iter().filter(|(_, known)| **known < detail).map(|(offset, _)| *offset);
        let offsets = Vec::from_iter(offsets);
        let lacks_debug_info =
            debug_file.is_none() && dwarf.is_none() && locate::debug_info_section(module).is_some();
        if offsets.is_empty() {
            return ElfSymbols { lacks_debug_info, ..ElfSymbols::default() };
        }
        let addresses: BTreeSet<u64> =
            offsets.iter().filter_map(|offset| link_address(module, *offset)).collect();

        let mini_bytes = if self.has_symbol_table() { None } else { mini_debug_info::extract(module) };
        let mini_debug_file = parse(mini_bytes.as_deref());
        let with_symbols = Vec::from_iter([module].into_iter().chain(debug_file).chain(&mini_debug_file));
        let (mut inline_stacks, symbol_table) = rayon::join(
            || dwarf.map(|dwarf| dwarf::find_inline_stacks(dwarf, &addresses)).unwrap_or_default(),
            || SymbolTable::read(&with_symbols, &addresses),
        );
        add_go_stacks(module, &addresses, &mut inline_stacks);

        let lacks_split_units = inline_stacks.values().any(|stack| stack.lacks_split_unit);
        let resolver = AddressResolver {
            file: module,
            path,
            inline_stacks,
            symbol_table,
            unwind_ranges: UnwindRanges::new(module),
        };
        let resolve = |offset: FileOffset| {
            let address = link_address(module, offset);
            let stack = address.and_then(|address| resolver.inline_stacks.get(&address));
            let detail =
                if stack.is_some_and(|stack| stack.lacks_split_unit) { Detail::SomeDwarf } else { detail };
            let info = address.and_then(|address| resolver.resolve(address));
            (offset, AddressInfo { detail, ..info.unwrap_or_default() })
        };
        ElfSymbols {
            symbols: offsets.into_iter().map(resolve).collect(),
            lacks_debug_info,
            lacks_split_units,
        }
    }

    /// Returns the symbol that covers each of the link-time `addresses`, or else what Go's table or the unwind
    /// entries say of its function.
    pub fn find_functions(&self, addresses: &BTreeSet<u64>) -> BTreeMap<u64, FunctionExtent> {
        let mini_bytes = if self.has_symbol_table() { None } else { mini_debug_info::extract(self.module) };
        let mini_debug_file = parse(mini_bytes.as_deref());
        let with_symbols =
            Vec::from_iter([self.module].into_iter().chain(self.debug_file).chain(&mini_debug_file));
        let symbol_table = SymbolTable::read(&with_symbols, addresses);
        let go_table = LazyCell::new(|| go::find_table(self.module));
        let unwind_ranges = UnwindRanges::new(self.module);
        let mut functions = BTreeMap::new();
        for &address in addresses {
            let (extent, name) = if let Some(extent) = symbol_table.extent_covering(address) {
                (extent, symbol_table.functions_covering(address).into_iter().next())
            } else if let Some(function) = go_table.as_ref().and_then(|table| table.function_at(address)) {
                function
            } else if let Some(extent) = unwind_ranges.covering(address) {
                (extent.clone(), symbol_table.name_of_sizeless(extent.start))
            } else {
                continue;
            };
            functions.insert(address, FunctionExtent { extent, name });
        }
        functions
    }

    /// Returns what DWARF says of the source files of the code at the link-time `addresses`.
    pub fn find_source_origins(&self, addresses: &BTreeSet<u64>) -> SourceOrigins {
        self.dwarf.map(|dwarf| dwarf::find_source_origins(dwarf, addresses)).unwrap_or_default()
    }

    pub fn link_address(&self, offset: FileOffset) -> Option<u64> {
        link_address(self.module, offset)
    }

    /// Returns the most that these files can say.
    fn detail(&self) -> Detail {
        let has_mini_debug_info = self
            .module
            .section_by_name(mini_debug_info::SECTION)
            .is_some_and(|section| section.file_range().is_some());
        match self.dwarf {
            Some(DwarfFiles { main, supplement: None, .. })
                if matches!(main.gnu_debugaltlink(), Ok(Some(_))) =>
            {
                Detail::SomeDwarf
            }
            Some(_) => Detail::AllDwarf,
            None if self.has_symbol_table() || has_mini_debug_info || go::is_go(self.module) => {
                Detail::Symbols
            }
            None => Detail::Exports,
        }
    }

    fn has_symbol_table(&self) -> bool {
        self.debug_file.into_iter().chain([self.module]).any(|file| file.symbol_table().is_some())
    }
}

/// Adds what a Go program's own table says of the addresses that DWARF does not cover.
fn add_go_stacks(module: &object::File<'_>, addresses: &BTreeSet<u64>, stacks: &mut InlineStacks) {
    let table = LazyCell::new(|| go::find_table(module));
    for address in addresses {
        if !stacks.contains_key(address)
            && let Some(stack) = table.as_ref().and_then(|table| table.look_up(*address))
        {
            stacks.insert(*address, stack);
        }
    }
}

/// Combines what the parts of an ELF file say about an address.
struct AddressResolver<'a> {
    file: &'a object::File<'a>,
    path: &'a Path,
    inline_stacks: InlineStacks,
    symbol_table: SymbolTable<'a>,
    unwind_ranges: UnwindRanges<'a>,
}

impl AddressResolver<'_> {
    fn resolve(&self, address: u64) -> Option<AddressInfo> {
        // The symbol table has the name that callers use, where DWARF may have an internal one.
        let mut holders = self.symbol_table.functions_covering(address);
        // If several functions claim folded code, nothing says whose lines and inlined calls it has.
        let stack =
            self.inline_stacks.get(&address).filter(|stack| !(stack.is_ambiguous && holders.len() > 1));
        let (outermost, inlined) = stack.and_then(|stack| stack.functions.split_first()).unzip();
        let outermost = outermost.and_then(Option::as_ref);
        // Folded code is named after the function that its lines belong to.
        let described = holders.iter().position(|holder| Some(holder) == outermost).unwrap_or(0);
        let name = if holders.is_empty() {
            outermost.cloned().or_else(|| self.name_without_symbol(address))?
        } else {
            holders.remove(described)
        };
        let inlined = inlined.unwrap_or_default().iter().rev().flatten().cloned();
        Some(AddressInfo {
            functions: inlined.chain([name]).collect(),
            line: stack.and_then(|stack| stack.line.clone()),
            caller_lines: stack.map(caller_lines).unwrap_or_default(),
            shared_with: holders,
            ..AddressInfo::default()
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
        let start = self.unwind_ranges.covering(address)?.start;
        let module = self.path.file_name().unwrap_or_default().to_string_lossy();
        Some(self.symbol_table.name_of_sizeless(start).unwrap_or_else(|| format!("{module}+{start:#x}")))
    }
}

/// Returns the lines of the functions that hold inlined calls, innermost first. There are none if a function
/// without a name is left out, since they would then be given to the wrong ones.
fn caller_lines(stack: &InlineStack) -> Vec<Option<SourceLine>> {
    if stack.functions.iter().skip(1).any(Option::is_none) {
        return Vec::new();
    }
    stack.call_sites.iter().skip(1).rev().map(|site| site.line.clone()).collect()
}

/// Converts a file offset to the virtual address that the linker gave it, which symbols and DWARF use.
fn link_address(file: &object::File<'_>, offset: FileOffset) -> Option<u64> {
    file.segments().find_map(|segment| {
        let (start, length) = segment.file_range();
        let within = offset.0.checked_sub(start).filter(|within| *within < length)?;
        segment.address().checked_add(within)
    })
}
