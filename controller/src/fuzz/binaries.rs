//! Fuzzes the readers of programs and of symbols.

use object::{Object, ObjectSection, SectionKind};
use perftap_common::recording::frame::FileOffset;

use crate::launch::program;
use crate::recording::symbols::{Detail, ModuleSymbols, demangle, elf, kernel, machine_code};

/// The number of offsets that are looked up in each section of code, at most.
const MAX_OFFSETS_PER_SECTION: u64 = 256;

/// Takes the bytes for a program that is about to be launched, and then for a module that has samples.
pub fn elf(bytes: &[u8]) {
    program::parse_shebang(bytes);
    program::obstacle_in_elf(bytes);
    symbolize_code(bytes);
}

/// Looks up the beginning of each section of code in a module.
pub(super) fn symbolize_code(bytes: &[u8]) -> ModuleSymbols {
    // The compressed sections of a file with a build id would be written to the user's cache.
    let file = object::File::parse(bytes).ok().filter(|file| !matches!(file.build_id(), Ok(Some(_))));
    let Some(file) = file else { return ModuleSymbols::new() };
    let mut wanted = elf::WantedOffsets::new();
    for section in file.sections().filter(|section| section.kind() == SectionKind::Text) {
        let (start, length) = section.file_range().unwrap_or_default();
        let end = start.saturating_add(length.min(MAX_OFFSETS_PER_SECTION));
        wanted.extend((start..end).map(|offset| (FileOffset(offset), Detail::Nothing)));
    }
    let symbols = elf::symbolize_alone(&file, &wanted).symbols;
    machine_code::read_alone(&file, bytes, wanted.keys().copied());
    assert!(symbols.keys().eq(wanted.keys()));
    symbols
}

/// Takes the bytes for the name of a symbol.
pub fn symbol_name(bytes: &[u8]) {
    demangle::source_name(&String::from_utf8_lossy(bytes));
}

/// Takes the bytes for `/proc/kallsyms`, and looks up addresses around each one that it lists.
pub fn kallsyms(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    for listed in text.split_whitespace().filter_map(|word| u64::from_str_radix(word, 16).ok()) {
        let addresses = [listed.wrapping_sub(1), listed, listed.wrapping_add(1)].map(FileOffset);
        let symbols = kernel::look_up_all(bytes, &addresses.into());
        assert!(symbols.values().flat_map(|info| &info.functions).all(|name| !name.is_empty()));
    }
}
