//! Finds the source lines of a few addresses in the line table of one DWARF compilation unit.

use std::collections::HashMap;
use std::path::Path;

use gimli::{EndianSlice, FileEntry, LineProgramHeader, LineRow, NativeEndian, UnitRef};

use super::types::{InlineStacks, SourceLine, SourceOrigin, SourceOrigins};

pub type DwarfReader<'a> = EndianSlice<'a, NativeEndian>;

/// Runs the unit's line program once, and sets the lines of each stack whose address it covers. If the program
/// is damaged, the lines before the damage are kept.
pub fn fill_lines(unit: UnitRef<'_, DwarfReader<'_>>, stacks: &mut InlineStacks) {
    let Some(program) = unit.line_program.clone() else { return };
    let mut rows = program.rows();
    let mut paths_by_file: HashMap<u64, Option<String>> = HashMap::new();
    // A row covers the addresses up to the next row's, so its extent is known only one row later.
    let mut previous_row: Option<LineRow> = None;
    // The addresses are few, so most rows need only a comparison with the next one that is wanted.
    let mut next_wanted: Option<u64> = None;
    while let Ok(Some((header, row))) = rows.next_row() {
        let mut needs_next_wanted = previous_row.is_none();
        if next_wanted.is_some_and(|wanted| wanted < row.address())
            && let Some(covering) = &previous_row
            && covering.address() < row.address()
        {
            let path = paths_by_file
                .entry(covering.file_index())
                .or_insert_with(|| source_path(unit, header, covering.file(header)?));
            let number = covering.line().and_then(|line| u32::try_from(line.get()).ok());
            let found = path.clone().zip(number).map(|(file, number)| SourceLine { file, number });
            for (_, stack) in stacks.range_mut(covering.address()..row.address()) {
                // lld drops the entry of a function that it has folded, but keeps its lines.
                stack.is_ambiguous |= stack.line.is_some() && stack.line != found;
                stack.line.clone_from(&found);
            }
            needs_next_wanted = true;
        }
        if needs_next_wanted {
            next_wanted = match row.address() {
                // A sequence at 0 is that of a function which the linker has dropped.
                0 => None,
                address => stacks.range(address..).next().map(|(wanted, _)| *wanted),
            };
        }
        previous_row = if row.end_sequence() { None } else { Some(*row) };
    }
    let header = rows.header();
    for site in stacks.values_mut().flat_map(|stack| &mut stack.call_sites) {
        let Some((file, number)) = site.position else { continue };
        let path = paths_by_file.entry(file).or_insert_with(|| source_path(unit, header, header.file(file)?));
        site.line = path.clone().map(|file| SourceLine { file, number });
    }
}

/// Adds the files of the unit's line table to `origins`, unless those have them with a checksum.
pub fn add_origins(unit: UnitRef<'_, DwarfReader<'_>>, origins: &mut SourceOrigins) {
    let Some(header) = unit.line_program.as_ref().map(|program| program.header()) else { return };
    let directory =
        unit.comp_dir.map(|directory| directory.to_string_lossy().into_owned()).unwrap_or_default();
    for file in header.file_names() {
        let Some(path) = source_path(unit, header, file) else { continue };
        // An assembler writes zeros for a file that the compiler gave it no checksum of.
        let md5 = Some(*file.md5()).filter(|md5| header.file_has_md5() && *md5 != [0; 16]);
        // A relative path that begins with the directory of a reproducible build, such as `./nptl`, is complete.
        let is_complete = Path::new(&path).starts_with(&directory);
        let compilation_directory = if is_complete { "" } else { &directory }.into();
        if origins.get(&path).is_none_or(|known| known.md5.is_none()) {
            origins.insert(path, SourceOrigin { compilation_directory, md5 });
        }
    }
}

/// Returns the path of a source file as the compiler gave it, which may be relative.
fn source_path<'a>(
    unit: UnitRef<'_, DwarfReader<'a>>,
    header: &LineProgramHeader<DwarfReader<'a>>,
    file: &FileEntry<DwarfReader<'a>>,
) -> Option<String> {
    let read_string = |value| Some(unit.attr_string(value).ok()?.to_string_lossy().into_owned());
    let directory = file.directory(header).and_then(read_string).unwrap_or_default();
    Some(Path::new(&directory).join(read_string(file.path_name())?).to_string_lossy().into_owned())
}
