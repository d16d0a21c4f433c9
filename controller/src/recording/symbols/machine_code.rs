//! Reads the functions around some sampled addresses from their module: their instructions, each with its source
//! line, and what the debug information says of their source files.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::time::SystemTime;

use indicatif::ProgressBar;
use object::{Object, ObjectSection};
use perftap_common::recording::frame::{FileOffset, Identity};

use super::call_targets::name_targets;
use super::debuginfod::{Client, Downloads};
use super::disassembler::{Decoded, InstructionSet, Target};
use super::elf::{self, ElfFiles};
use super::locate;
use super::types::{AddressInfo, Detail, NoCode, SourceOrigins};
use crate::recording::merge::ModuleKey;

/// No more code than this is decoded, since a small function can be inlined into thousands of large ones.
const MAX_CODE_BYTES: u64 = 1 << 20;

pub struct ModuleCode {
    pub functions: Result<Vec<FunctionCode>, NoCode>,
    pub sources: SourceOrigins,
    /// When the module's own file was written, if that is here.
    pub modified: Option<SystemTime>,
}

/// The instructions of one symbol. A function has several if the compiler has split or copied it.
pub struct FunctionCode {
    pub instructions: Vec<Instruction>,
}

pub struct Instruction {
    /// The address that the linker gave it, which objdump shows.
    pub address: u64,
    /// Its bytes in the module's file.
    pub offsets: Range<FileOffset>,
    pub text: String,
    /// The function that it calls or jumps to, if that is another one and has a name.
    pub callee: Option<String>,
    /// Whether another instruction of the same symbol jumps to it.
    pub is_jump_target: bool,
    pub info: AddressInfo,
}

/// Reads the symbols that cover `offsets`. If they are too large, those of the first offsets are preferred.
pub fn read_code(module: &ModuleKey, offsets: &[FileOffset], recording: &Path) -> ModuleCode {
    let without_files =
        |why| ModuleCode { functions: Err(why), sources: SourceOrigins::new(), modified: None };
    if matches!(module.identity, Identity::Boot(_)) {
        return without_files(NoCode::Kernel);
    }
    let progress = ProgressBar::hidden();
    let debuginfod = Client::new(Downloads::Allowed, &progress);
    let executable = locate::find_executable(module, &debuginfod);
    // The recording's copy may have debug information that the module's own file lacks.
    let described = locate::find_module(module, &BTreeSet::new(), &[recording.into()].into(), &debuginfod);
    let (bytes, path) = match (&described, &executable) {
        (Ok(file), _) | (_, Ok(file)) => (&file.bytes, &file.path),
        (Err(_), Err(why)) => {
            debuginfod.finish();
            return without_files(*why);
        }
    };
    let code = elf::with_files(bytes, path, &debuginfod, |files| {
        let addresses = Vec::from_iter(offsets.iter().filter_map(|offset| files.link_address(*offset)));
        let functions = match &executable {
            Ok(executable) => read_functions(files, &executable.bytes, path, &addresses),
            Err(why) => Err(*why),
        };
        let sources = files.find_source_origins(&addresses.into_iter().collect());
        ModuleCode { functions, sources, modified: locate::modified_time(module) }
    });
    debuginfod.finish();
    code.unwrap_or_else(|_| without_files(NoCode::Unreadable))
}

/// Reads the functions at some offsets of a file with these `bytes`, and opens no other.
#[cfg(any(test, feature = "fuzzing"))]
pub fn read_alone(file: &object::File<'_>, bytes: &[u8], offsets: impl Iterator<Item = FileOffset>) {
    let files = elf::files_alone(file);
    let addresses = Vec::from_iter(offsets.filter_map(|offset| files.link_address(offset)));
    let _ = read_functions(&files, bytes, Path::new("module"), &addresses);
    files.find_source_origins(&addresses.into_iter().collect());
}

fn read_functions(
    files: &ElfFiles<'_>,
    executable: &[u8],
    path: &Path,
    addresses: &[u64],
) -> Result<Vec<FunctionCode>, NoCode> {
    let executable = object::File::parse(executable).map_err(|_| NoCode::Unreadable)?;
    let instruction_set = InstructionSet::of(executable.architecture()).ok_or(NoCode::OtherArchitecture)?;
    let mut symbols = Vec::new();
    for extent in choose_extents(files, addresses)? {
        let (start, code) = read_extent(&executable, &extent).ok_or(NoCode::Unreadable)?;
        symbols.push(DecodedSymbol {
            instructions: instruction_set.decode(code, extent.start),
            extent,
            start,
        });
    }

    let mut wanted = elf::WantedOffsets::new();
    let mut targets = BTreeSet::new();
    for symbol in &symbols {
        for instruction in &symbol.instructions {
            wanted.insert(symbol.offset_of(instruction), Detail::Nothing);
            targets.extend(symbol.outside_target(instruction));
        }
    }
    let infos = files.symbolize(path, &wanted).symbols;
    let callees = name_targets(files, &executable, instruction_set, &targets);
    Ok(symbols.iter().map(|symbol| symbol.describe(&infos, &callees)).collect())
}

/// Returns the extents of the symbols that cover `addresses`, in that order, as far as the limit allows.
fn choose_extents(files: &ElfFiles<'_>, addresses: &[u64]) -> Result<Vec<Range<u64>>, NoCode> {
    let functions = files.find_functions(&addresses.iter().copied().collect());
    let mut extents: Vec<Range<u64>> = Vec::new();
    let mut bytes_left = MAX_CODE_BYTES;
    for function in addresses.iter().filter_map(|address| functions.get(address)) {
        let Range { start, end } = function.extent;
        if !extents.iter().any(|other| other.start < end && start < other.end)
            && let Some(rest) = end.checked_sub(start).and_then(|length| bytes_left.checked_sub(length))
        {
            bytes_left = rest;
            extents.push(start..end);
        }
    }
    if functions.is_empty() {
        Err(NoCode::NoExtent)
    } else if extents.is_empty() {
        Err(NoCode::TooLarge)
    } else {
        Ok(extents)
    }
}

/// Returns the code at some link-time addresses, and its offset in the file.
fn read_extent<'a>(executable: &object::File<'a>, extent: &Range<u64>) -> Option<(FileOffset, &'a [u8])> {
    let length = extent.end - extent.start;
    executable.sections().filter(|section| section.kind() == object::SectionKind::Text).find_map(|section| {
        let code = section.data_range(extent.start, length).ok()??;
        let (section_start, _) = section.file_range()?;
        Some((FileOffset(section_start + (extent.start - section.address())), code))
    })
}

struct DecodedSymbol {
    extent: Range<u64>,
    start: FileOffset,
    instructions: Vec<Decoded>,
}

impl DecodedSymbol {
    fn offset_of(&self, instruction: &Decoded) -> FileOffset {
        FileOffset(self.start.0 + (instruction.address - self.extent.start))
    }

    /// Returns the instruction's target, unless that is within this symbol. A recursive call leads to its start.
    fn outside_target(&self, instruction: &Decoded) -> Option<Target> {
        let is_inside = |address: u64| self.extent.start < address && address < self.extent.end;
        instruction.target.filter(|target| !matches!(target, Target::Code(address) if is_inside(*address)))
    }

    fn describe(
        &self,
        infos: &BTreeMap<FileOffset, AddressInfo>,
        callees: &BTreeMap<Target, String>,
    ) -> FunctionCode {
        let targets: BTreeSet<Target> =
            self.instructions.iter().filter_map(|decoded| decoded.target).collect();
        let mut instructions = Vec::new();
        for decoded in &self.instructions {
            let offset = self.offset_of(decoded);
            instructions.push(Instruction {
                address: decoded.address,
                offsets: offset..FileOffset(offset.0 + decoded.length),
                text: decoded.text.clone(),
                callee: self.outside_target(decoded).and_then(|target| callees.get(&target).cloned()),
                is_jump_target: targets.contains(&Target::Code(decoded.address)),
                info: infos.get(&offset).cloned().unwrap_or_default(),
            });
        }
        FunctionCode { instructions }
    }
}
