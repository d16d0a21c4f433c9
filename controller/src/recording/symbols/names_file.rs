//! Reads and writes names files, which keep the symbols that have been looked up beside a window's files.
//!
//! Each host writes its own, as `HOST.names`. It has the recording's container format, with one recording
//! frame for each module, and those are deflated together. With those files a window can be read where its binaries are absent.

use std::io::{self, Read};
use std::path::Path;

use flate2::Compression;
use flate2::bufread::{DeflateDecoder, DeflateEncoder};
use perftap_common::process;
use perftap_common::recording::codec::{self, Frames, RawFrame};
use perftap_common::recording::directory::host_prefix;
use perftap_common::recording::frame::FileOffset;
use serde::{Deserialize, Serialize};

use super::demangle::source_name;
use super::types::{AddressInfo, Detail, ModuleSymbols, SourceLine, WindowSymbols, add_if_better};
use crate::recording::container;
use crate::recording::merge::ModuleKey;
use crate::support::files;

const EXTENSION: &str = "names";

/// The kind of the recording frame that holds a [`ModuleKey`], its [`ModuleSymbols`], and an [`Addition`] for
/// each of those. The first release wrote no additions. It is no longer written.
const MODULE_FRAME: u8 = 1;

/// The kind of the recording frame that holds a deflated names file, whose own frames are all of modules.
const DEFLATED_FRAME: u8 = 2;

/// The kind of the recording frame that holds [`ModuleColumns`].
const COLUMNS_FRAME: u8 = 3;

/// A frame that claims to grow more than this many times is damaged. Real names grow about sixfold.
const MAX_GROWTH: usize = 200;

/// The fields of an [`AddressInfo`] that its own encoding leaves out.
#[derive(Serialize, Deserialize)]
struct Addition {
    detail: Detail,
    shared_with: Vec<String>,
    caller_lines: Vec<Option<SourceLine>>,
}

/// The symbols of one module, with a list for each field. Neighbouring addresses mostly have the same function and
/// file, so this deflates better than a list of addresses does.
#[derive(Serialize, Deserialize)]
struct ModuleColumns {
    module: ModuleKey,
    /// The distance of each offset from the one before.
    distances: Vec<u64>,
    functions: Vec<Vec<String>>,
    files: Vec<Option<String>>,
    /// There is one for each file that is present.
    line_numbers: Vec<u32>,
    additions: Vec<Addition>,
}

impl ModuleColumns {
    fn of(module: &ModuleKey, addresses: &ModuleSymbols) -> Self {
        let previous = [0].into_iter().chain(addresses.keys().map(|offset| offset.0));
        let lines = || addresses.values().map(|info| info.line.as_ref());
        Self {
            module: module.clone(),
            distances: addresses.keys().zip(previous).map(|(offset, previous)| offset.0 - previous).collect(),
            functions: addresses.values().map(|info| info.functions.clone()).collect(),
            files: lines().map(|line| Some(line?.file.clone())).collect(),
            line_numbers: lines().flatten().map(|line| line.number).collect(),
            additions: addresses.values().map(Addition::of).collect(),
        }
    }

    fn add_to(self, symbols: &mut WindowSymbols) {
        let known = symbols.modules.entry(self.module).or_default();
        let (mut offset, mut line_numbers) = (0_u64, self.line_numbers.into_iter());
        let rows = self.distances.into_iter().zip(self.functions).zip(self.files).zip(self.additions);
        for (((distance, functions), file), Addition { detail, shared_with, caller_lines }) in rows {
            offset = offset.wrapping_add(distance);
            let line = file.and_then(|file| Some(SourceLine { file, number: line_numbers.next()? }));
            let info = AddressInfo { functions, line, caller_lines, shared_with, detail };
            add_if_better(known, FileOffset(offset), info);
        }
    }
}

impl Addition {
    fn of(info: &AddressInfo) -> Self {
        Self {
            detail: info.detail,
            shared_with: info.shared_with.clone(),
            caller_lines: info.caller_lines.clone(),
        }
    }

    /// Works out the detail of an address that was stored without it.
    fn infer(info: &AddressInfo) -> Self {
        let detail = match info {
            AddressInfo { line: Some(_), .. } => Detail::AllDwarf,
            _ if info.is_named() => Detail::Symbols,
            _ => Detail::Nothing,
        };
        Self { detail, shared_with: Vec::new(), caller_lines: Vec::new() }
    }
}

/// Reads the names files of all hosts.
pub fn read_all(window_directory: &Path) -> WindowSymbols {
    let mut symbols = WindowSymbols::default();
    let paths = std::fs::read_dir(window_directory).into_iter().flatten().flatten().map(|entry| entry.path());
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION)) {
        match container::read(&path) {
            Ok(file) => parse_into(&mut symbols, &file.bytes),
            Err(error) if files::is_removed(&path, &error) => {}
            Err(error) => symbols.warnings.push(container::describe_unreadable(&path, &error)),
        }
    }
    symbols
}

/// Adds the contents of a names file to `symbols`. Damaged parts are skipped, and are then looked up again.
pub fn parse_into(symbols: &mut WindowSymbols, file: &[u8]) {
    let Ok(frames) = Frames::of(file) else { return };
    for frame in frames.flatten() {
        if frame.kind != DEFLATED_FRAME {
            add_module(symbols, &frame);
        } else if let Some(inflated) = inflate(&frame)
            && let Ok(frames) = Frames::of(&inflated)
        {
            for frame in frames.flatten() {
                add_module(symbols, &frame);
            }
        }
    }
}

fn inflate(frame: &RawFrame<'_>) -> Option<Vec<u8>> {
    let deflated: &[u8] = frame.decode().ok()?;
    let mut inflated = Vec::new();
    DeflateDecoder::new(deflated)
        .take((deflated.len() * MAX_GROWTH) as u64)
        .read_to_end(&mut inflated)
        .ok()?;
    Some(inflated)
}

fn add_module(symbols: &mut WindowSymbols, frame: &RawFrame<'_>) {
    if frame.kind == MODULE_FRAME {
        add_plain_module(symbols, frame);
    } else if frame.kind == COLUMNS_FRAME
        && let Ok(columns) = frame.decode::<ModuleColumns>()
    {
        columns.add_to(symbols);
    }
}

fn add_plain_module(symbols: &mut WindowSymbols, frame: &RawFrame<'_>) {
    let decoded = frame
        .decode::<(ModuleKey, ModuleSymbols, Vec<Addition>)>()
        .or_else(|_| frame.decode().map(|(module, addresses)| (module, addresses, Vec::new())));
    let Ok((module, addresses, additions)) = decoded else { return };
    let known = symbols.modules.entry(module).or_default();
    let mut additions = additions.into_iter();
    for (offset, mut info) in addresses {
        let Addition { detail, shared_with, caller_lines } = additions.next().unwrap_or_else(|| {
            rename_as_now(&mut info);
            Addition::infer(&info)
        });
        add_if_better(known, offset, AddressInfo { detail, shared_with, caller_lines, ..info });
    }
}

/// The first release kept Fortran's mangling and some of the compilers' suffixes. A diff must not take such a
/// name for that of another function.
fn rename_as_now(info: &mut AddressInfo) {
    if !info.is_named() {
        return;
    }
    for name in &mut info.functions {
        *name = source_name(name.split_once(" [clone ").map_or(name, |(function, _)| function));
    }
}

/// Replaces this host's names file.
pub fn write(window_directory: &Path, symbols: &WindowSymbols) -> io::Result<()> {
    let mut bytes = codec::header();
    for (module, addresses) in &symbols.modules {
        codec::append(&mut bytes, COLUMNS_FRAME, &ModuleColumns::of(module, addresses));
    }
    let mut deflated = Vec::new();
    DeflateEncoder::new(&bytes[..], Compression::default()).read_to_end(&mut deflated)?;
    // Names that are more alike than a reader would believe are stored as they are.
    if bytes.len() <= deflated.len() * MAX_GROWTH {
        bytes = codec::header();
        codec::append(&mut bytes, DEFLATED_FRAME, &deflated);
    }
    let name = format!("{}.{EXTENSION}", host_prefix(&process::host()));
    files::replace(&window_directory.join(name), &bytes, files::PRIVATE)
}

#[cfg(test)]
mod tests {
    use perftap_common::recording::frame::Identity;

    use super::*;

    #[test]
    fn names_are_read_as_they_were_stored_however_well_they_compress() {
        for (name_bytes, is_deflated) in [(20, true), (20_000, false)] {
            let info = |offset: u64| AddressInfo {
                functions: vec!["f".repeat(name_bytes)],
                line: (!offset.is_multiple_of(3))
                    .then(|| SourceLine { file: "f.c".into(), number: offset as u32 }),
                shared_with: vec!["g".into()],
                ..AddressInfo::default()
            };
            let addresses: ModuleSymbols =
                (0..100).map(|offset| (FileOffset(offset * offset), info(offset))).collect();
            let module = ModuleKey { path: b"/job".into(), identity: Identity::Unknown };
            let symbols = WindowSymbols { modules: [(module, addresses)].into(), ..WindowSymbols::default() };
            let directory = tempfile::tempdir().unwrap();
            write(directory.path(), &symbols).unwrap();
            assert_eq!(read_all(directory.path()).modules, symbols.modules);
            let file = directory.path().read_dir().unwrap().next().unwrap().unwrap();
            assert_eq!(file.metadata().unwrap().len() < 1000, is_deflated);
        }
    }

    #[test]
    fn the_names_that_the_first_release_stored_are_read_as_they_would_be_found_now() {
        let stored = [
            "__solver_MOD_relax._omp_fn.0",
            "grid::relax(long) [clone ._omp_fn.0]",
            "main",
            "libm.so.6+0x10",
        ];
        let info = |name: &str| AddressInfo { functions: vec![name.into()], ..AddressInfo::default() };
        let addresses: ModuleSymbols = (0..).map(FileOffset).zip(stored.map(info)).collect();
        let module = ModuleKey { path: b"/job".into(), identity: Identity::Unknown };
        let mut file = codec::header();
        codec::append(&mut file, MODULE_FRAME, &(&module, addresses));
        let mut symbols = WindowSymbols::default();
        parse_into(&mut symbols, &file);
        let names = Vec::from_iter(symbols.modules[&module].values().map(|info| &*info.functions[0]));
        assert_eq!(names, ["solver::relax", "grid::relax(long)", "main", "libm.so.6+0x10"]);
    }
}
