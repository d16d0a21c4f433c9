//! Fuzzes the readers of programs and of symbols.

use std::collections::BTreeSet;
use std::path::Path;

use object::{Object, ObjectSection, SectionKind};
use perftap_common::recording::frame::FileOffset;

use crate::launch::program;
use crate::recording::symbols::{elf, kernel};

/// The number of offsets that are looked up in each section of code, at most.
const MAX_OFFSETS_PER_SECTION: u64 = 256;

/// Takes the bytes for a program that is about to be launched, and then for a module that has samples.
pub fn elf(bytes: &[u8]) {
    program::parse_shebang(bytes);
    program::obstacle_in_elf(bytes);

    let Ok(file) = object::File::parse(bytes) else { return };
    // The compressed sections of a file with a build id would be written to the user's cache.
    if let Ok(Some(_)) = file.build_id() {
        return;
    }
    let mut offsets = BTreeSet::new();
    for section in file.sections().filter(|section| section.kind() == SectionKind::Text) {
        let (start, length) = section.file_range().unwrap_or_default();
        let end = start.saturating_add(length.min(MAX_OFFSETS_PER_SECTION));
        offsets.extend((start..end).map(FileOffset));
    }
    // The file also serves as its own supplement, so that references into one are followed.
    let files = elf::ElfFiles { module: &file, debug_file: None, supplement: Some(&file) };
    assert!(elf::symbolize_parsed(&files, Path::new("module"), &offsets).symbols.keys().eq(&offsets));
}

/// Takes the bytes for `/proc/kallsyms`, and looks up addresses around each one that it lists.
pub fn kallsyms(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    for listed in text.split_whitespace().filter_map(|word| u64::from_str_radix(word, 16).ok()) {
        for address in [listed.wrapping_sub(1), listed, listed.wrapping_add(1)] {
            assert_ne!(kernel::function_at(bytes, address).as_deref(), Some(""));
        }
    }
}
