//! Names the places of one ELF file, by its symbols and its debug information.

use std::collections::{BTreeMap, BTreeSet};

use gimli::{BaseAddresses, EhFrame, NativeEndian, UnwindSection};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};
use perftap_common::recording::frame::FileOffset;

use super::locate::{self, Located};
use super::{Found, Named, demangled, dwarf};

/// What compilers append to the pieces and copies that they make of one function.
const CLONE_SUFFIXES: [&str; 7] =
    [".cold", ".part.", ".isra.", ".constprop.", ".lto_priv.", ".llvm.", ".localalias"];

pub fn name(located: &Located, offsets: &BTreeSet<FileOffset>) -> Result<Found, String> {
    let file =
        object::File::parse(&*located.bytes).map_err(|error| format!("its file cannot be read: {error}"))?;
    let debug_bytes = locate::debug_file(&file, &located.path);
    let debug = debug_bytes.as_deref().and_then(|bytes| object::File::parse(bytes).ok());
    let addresses: BTreeSet<u64> = offsets.iter().filter_map(|offset| link_address(&file, *offset)).collect();
    let (nests, table) = rayon::join(
        || dwarf::functions_at(debug.as_ref().unwrap_or(&file), &addresses),
        || Table::of([Some(&file), debug.as_ref()].into_iter().flatten(), &addresses),
    );
    let module = located.path.file_name().unwrap_or_default().to_string_lossy();
    let starts = std::cell::LazyCell::new(|| unwind_ranges(&file));
    let stripped = |address: u64| {
        let is_stub = file.sections().any(|section| {
            section.name().is_ok_and(|name| name.starts_with(".plt"))
                && (section.address()..section.address() + section.size()).contains(&address)
        });
        if is_stub {
            return Some("[plt]".into());
        }
        // Unwind entries outlast stripping, and still tell where each function begins and ends.
        let (start, _) = starts[..starts.partition_point(|range| range.0 <= address)]
            .last()
            .filter(|range| address < range.1)?;
        Some(table.starting_at(*start).unwrap_or_else(|| format!("{module}+{start:#x}")))
    };
    let functions = |address: u64| {
        let (outermost, inlined) = nests.get(&address).and_then(|nest| nest.functions.split_first()).unzip();
        let is_named = |name: &&String| !name.is_empty();
        // The symbol table has the name that callers use; debug information may have an internal one.
        let name = table
            .covering(address)
            .or_else(|| outermost.filter(is_named).cloned())
            .or_else(|| stripped(address))?;
        let functions =
            inlined.unwrap_or_default().iter().rev().filter(is_named).cloned().chain([name]).collect();
        Some(Named { functions, line: nests.get(&address).and_then(|nest| nest.line.clone()) })
    };
    let place =
        |offset: &FileOffset| (*offset, link_address(&file, *offset).and_then(functions).unwrap_or_default());
    // A copy keeps the headers of the sections that it leaves out.
    let info = [".debug_info", ".zdebug_info"].into_iter().find_map(|name| file.section_by_name(name));
    let lacks_debug = debug.is_none() && info.is_some_and(|info| info.file_range().is_none());
    Ok(Found { places: offsets.iter().map(place).collect(), lacks_debug })
}

fn link_address(file: &object::File<'_>, offset: FileOffset) -> Option<u64> {
    file.segments().find_map(|segment| {
        let (start, length) = segment.file_range();
        segment.address().checked_add(offset.0.checked_sub(start).filter(|within| *within < length)?)
    })
}

/// The start and end of every function that has an unwind entry, sorted.
fn unwind_ranges(file: &object::File<'_>) -> Vec<(u64, u64)> {
    let Some(section) = file.section_by_name(".eh_frame") else { return Vec::new() };
    let mut frames = EhFrame::new(section.data().unwrap_or_default(), NativeEndian);
    frames.set_address_size(if file.is_64() { 8 } else { 4 });
    let bases = BaseAddresses::default().set_eh_frame(section.address());
    let mut entries = frames.entries(&bases);
    let (mut ranges, mut cies) = (Vec::new(), BTreeMap::new());
    while let Ok(Some(entry)) = entries.next() {
        if let gimli::CieOrFde::Fde(partial) = entry {
            // A few serve all functions, and parsing one takes longer than the rest of an entry.
            let fde = partial.parse(|frames, bases, at| {
                cies.entry(at.0).or_insert_with(|| frames.cie_from_offset(bases, at)).clone()
            });
            ranges.extend(fde.map(|fde| (fde.initial_address(), fde.end_address())));
        }
    }
    ranges.sort_unstable();
    ranges
}

struct Entry<'a> {
    start: u64,
    size: u64,
    is_local: bool,
    name: &'a [u8],
}

/// The code symbols that hold one of the addresses to be named, or have no size. By address.
struct Table<'a>(Vec<Entry<'a>>);

impl<'a> Table<'a> {
    fn of<'b>(files: impl Iterator<Item = &'b object::File<'a>>, addresses: &BTreeSet<u64>) -> Self
    where
        'a: 'b,
    {
        let symbols = files.flat_map(|file| file.symbols().chain(file.dynamic_symbols()));
        let addresses = Vec::from_iter(addresses.iter().copied());
        let holds_one = |start: u64, size: u64| {
            addresses
                .get(addresses.partition_point(|address| *address < start))
                .is_some_and(|next| next - start < size)
        };
        let code = symbols.filter(|symbol| {
            (symbol.size() == 0 || holds_one(symbol.address(), symbol.size()))
                && !symbol.is_undefined()
                && matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Unknown)
        });
        let entries = code.filter_map(|symbol| {
            let name = symbol.name_bytes().ok().filter(|name| !name.is_empty())?;
            Some(Entry { start: symbol.address(), size: symbol.size(), is_local: symbol.is_local(), name })
        });
        let mut entries: Vec<Entry<'a>> = entries.collect();
        entries.sort_unstable_by_key(|entry| entry.start);
        Self(entries)
    }

    /// The innermost symbol whose extent holds `address`. One that merely comes before it is a neighbour.
    fn covering(&self, address: u64) -> Option<String> {
        let before = &self.0[..self.0.partition_point(|entry| entry.start <= address)];
        let start = before.iter().rfind(|entry| address - entry.start < entry.size)?.start;
        plainest(self.at(start).filter(|entry| address - start < entry.size))
    }

    /// Hand-written functions often have a symbol with no size.
    fn starting_at(&self, start: u64) -> Option<String> {
        plainest(self.at(start).filter(|entry| entry.size == 0))
    }

    fn at(&self, start: u64) -> impl Iterator<Item = &Entry<'a>> {
        self.0[self.0.partition_point(|entry| entry.start < start)..]
            .iter()
            .take_while(move |entry| entry.start == start)
    }
}

/// Of a function's aliases, the one that a programmer would have written.
fn plainest<'a>(aliases: impl Iterator<Item = &'a Entry<'a>>) -> Option<String> {
    let underscores = |name: &[u8]| name.iter().take_while(|byte| **byte == b'_').count();
    let entry = aliases
        .min_by_key(|entry| (underscores(entry.name), entry.is_local, entry.name.len(), entry.name))?;
    let name = String::from_utf8_lossy(entry.name);
    let suffixes = CLONE_SUFFIXES.iter().chain(&["@"]).filter_map(|suffix| {
        // Go's names have dots of their own, so a suffix must end the name or lead to a number.
        let (stem, rest) = name.split_once(suffix)?;
        (*suffix == "@" || !rest.starts_with(char::is_alphabetic)).then_some(stem.len())
    });
    let stem = &name[..suffixes.min().filter(|length| *length > 0).unwrap_or(name.len())];
    demangled(stem).or_else(|| Some(stem.into()))
}
