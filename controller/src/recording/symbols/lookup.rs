//! Symbolizes whole windows: looks up the addresses that their names files lack, and stores the results.
//!
//! An address that was stored without all its debug information is looked up again if that has come since.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Instant;

use indicatif::ProgressBar;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{Identity, Location};
use rayon::prelude::*;

use super::debuginfod::{Client, Downloads};
use super::elf::{self, ElfSymbols, WantedOffsets};
use super::types::{Detail, ModuleSymbols, SymbolError, WindowSymbols, add_if_better};
use super::{kernel, locate, names_file};
use crate::recording::merge::{MergedStacks, ModuleKey};
use crate::recording::read::RecordedWindow;
use crate::recording::read_many::RecordedWindows;

/// The addresses of one module that have to be looked up.
#[derive(Clone, Default)]
struct LookupRequest {
    offsets: WantedOffsets,
    /// Whether some of the offsets have never been looked up. If none is new, the module's file may be missing.
    has_new_offsets: bool,
    /// Processes that had the module mapped, through which its file may be reached.
    mapped_by: BTreeSet<Pid>,
}

type LookupRequests<'a> = HashMap<&'a ModuleKey, LookupRequest>;
type Outcomes<'a> = HashMap<&'a ModuleKey, Result<ElfSymbols, SymbolError>>;

/// Returns the symbols of each window. Each module is opened once, however many of the windows need it.
///
/// `progress` is erased if a download has to show its own.
pub fn symbolize_windows(
    windows: &[RecordedWindow],
    downloads: Downloads,
    progress: &ProgressBar,
) -> Vec<WindowSymbols> {
    let mut symbols: Vec<WindowSymbols> =
        windows.iter().map(|window| names_file::read_all(&window.directory)).collect();
    let requests: Vec<LookupRequests<'_>> =
        windows.iter().zip(&symbols).map(|(window, stored)| find_wanted(&window.stacks, stored)).collect();

    let mut combined = LookupRequests::new();
    for (module, request) in requests.iter().flatten() {
        let sum = combined.entry(module).or_default();
        for (offset, known) in &request.offsets {
            let least_known = sum.offsets.entry(*offset).or_insert(*known);
            *least_known = (*least_known).min(*known);
        }
        sum.mapped_by.extend(&request.mapped_by);
    }
    let recordings: BTreeSet<PathBuf> =
        windows.iter().filter_map(|window| Some(window.directory.parent()?.into())).collect();
    let debuginfod = Client::new(downloads, progress);
    let shared = LazyLock::new(|| recordings.first().map(|recording| names_file::read_all(recording)));
    let look_up_or_take_shared = |module: &ModuleKey, request: &LookupRequest| {
        look_up(module, request, &recordings, &debuginfod).or_else(|error| {
            let stored = shared.as_ref().and_then(|shared| shared.modules.get(module));
            let has_all =
                |stored: &&ModuleSymbols| request.offsets.keys().all(|offset| stored.contains_key(offset));
            let symbols = stored.filter(has_all).ok_or(error)?.clone();
            Ok(ElfSymbols { symbols, ..ElfSymbols::default() })
        })
    };
    let outcomes: Outcomes<'_> = combined
        .into_par_iter()
        .map(|(module, request)| (module, look_up_or_take_shared(module, &request)))
        .collect();
    debuginfod.finish();

    for ((window, symbols), requests) in windows.iter().zip(&mut symbols).zip(&requests) {
        if add_outcomes(symbols, requests, &outcomes)
            && let Err(error) = names_file::write(&window.directory, symbols)
        {
            log::info!("cannot store names in {}: {error}", window.directory.display());
        }
    }
    symbols
}

/// Returns the symbols of many windows that have been merged.
///
/// Reading and writing a names file for each of thousands of windows would take longer than all else. So these symbols
/// are stored once, in the recording's own directory, and a window's file is read only for an address that is not there.
pub fn symbolize_merged(
    recording: &Path,
    windows: &RecordedWindows,
    progress: &ProgressBar,
) -> WindowSymbols {
    let stacks = &windows.stacks;
    let mut symbols = names_file::read_all(recording);
    let is_unknown = |location: &Location| match location {
        Location::Native { module, offset } => {
            let known = symbols.modules.get(&stacks.modules[*module as usize]);
            !known.is_some_and(|known| known.contains_key(offset))
        }
        _ => false,
    };
    let read_new_names = |(directory, locations): &(PathBuf, Range<usize>)| {
        let mut unknown =
            stacks.locations[locations.clone()].iter().filter(|location| is_unknown(location)).peekable();
        let mut found = Vec::new();
        if unknown.peek().is_some() {
            let mut stored = names_file::read_all(directory);
            for location in unknown {
                if let Location::Native { module, offset } = location {
                    let module = &stacks.modules[*module as usize];
                    let info = stored.modules.get_mut(module).and_then(|stored| stored.remove(offset));
                    found.extend(info.map(|info| (module, *offset, info)));
                }
            }
        }
        found
    };
    let found: Vec<_> = windows.new_locations.par_iter().flat_map_iter(read_new_names).collect();
    let mut has_gained = !found.is_empty();
    for (module, offset, info) in found {
        add_if_better(symbols.modules.entry(module.clone()).or_default(), offset, info);
    }

    let requests = find_wanted(stacks, &symbols);
    let (recordings, debuginfod) =
        (BTreeSet::from([recording.into()]), Client::new(Downloads::Allowed, progress));
    let outcomes = look_up_all(&requests, &recordings, &debuginfod);
    debuginfod.finish();
    has_gained |= add_outcomes(&mut symbols, &requests, &outcomes);
    if has_gained && let Err(error) = names_file::write(recording, &symbols) {
        log::info!("cannot store names in {}: {error}", recording.display());
    }
    symbols
}

/// Returns the symbols of stacks that are in no recording. It downloads and stores nothing.
pub fn symbolize_stacks(stacks: &MergedStacks) -> WindowSymbols {
    let mut symbols = WindowSymbols::default();
    let requests = find_wanted(stacks, &symbols);
    let progress = ProgressBar::hidden();
    let debuginfod = Client::new(Downloads::CachedOnly, &progress);
    let outcomes = look_up_all(&requests, &BTreeSet::new(), &debuginfod);
    add_outcomes(&mut symbols, &requests, &outcomes);
    symbols
}

/// Returns the addresses in `stacks` that `stored` lacks, or has in less than full detail, by module.
fn find_wanted<'a>(stacks: &'a MergedStacks, stored: &WindowSymbols) -> LookupRequests<'a> {
    let known: Vec<Option<&ModuleSymbols>> =
        stacks.modules.iter().map(|module| stored.modules.get(module)).collect();
    let mut wanted = vec![LookupRequest::default(); stacks.modules.len()];
    for location in &stacks.locations {
        let Location::Native { module, offset } = location else { continue };
        let index = *module as usize;
        // The kernel has only one list of symbols.
        let can_improve = !matches!(stacks.modules[index].identity, Identity::Boot(_));
        match known[index].and_then(|known| known.get(offset)) {
            None => {
                wanted[index].offsets.insert(*offset, Detail::Nothing);
                wanted[index].has_new_offsets = true;
            }
            Some(info) if can_improve && info.detail < Detail::AllDwarf => {
                wanted[index].offsets.insert(*offset, info.detail);
            }
            Some(_) => {}
        }
    }
    let mut requests = LookupRequests::new();
    for (index, mut request) in wanted.into_iter().enumerate() {
        // A search through thousands of processes is not repeated in every report.
        if request.has_new_offsets {
            request.mapped_by = stacks.mapped_by[index].clone();
        }
        if !request.offsets.is_empty() {
            requests.insert(&stacks.modules[index], request);
        }
    }
    requests
}

fn look_up_all<'a>(
    requests: &LookupRequests<'a>,
    recordings: &BTreeSet<PathBuf>,
    debuginfod: &Client<'_>,
) -> Outcomes<'a> {
    requests
        .par_iter()
        .map(|(module, request)| (*module, look_up(module, request, recordings, debuginfod)))
        .collect()
}

fn look_up(
    module: &ModuleKey,
    request: &LookupRequest,
    recordings: &BTreeSet<PathBuf>,
    debuginfod: &Client<'_>,
) -> Result<ElfSymbols, SymbolError> {
    let began = Instant::now();
    let outcome = match &module.identity {
        Identity::Boot(boot_id) => kernel::symbolize(boot_id, &request.offsets.keys().copied().collect())
            .map(|symbols| ElfSymbols { symbols, ..ElfSymbols::default() }),
        _ => locate::find_module(module, &request.mapped_by, recordings, debuginfod)
            .and_then(|file| elf::symbolize(&file.bytes, &file.path, &request.offsets, debuginfod)),
    };
    log::debug!(
        "named {} addresses of {} in {:?}",
        outcome.as_ref().map_or(0, |found| found.symbols.len()),
        String::from_utf8_lossy(&module.path),
        began.elapsed()
    );
    outcome
}

/// Adds the outcomes of one window's `requests` to its `symbols`. Returns whether that has gained any.
fn add_outcomes(symbols: &mut WindowSymbols, requests: &LookupRequests<'_>, outcomes: &Outcomes<'_>) -> bool {
    let mut has_new_symbols = false;
    let mut warnings = Vec::new();
    for (module, request) in requests {
        match &outcomes[module] {
            Ok(found) => {
                has_new_symbols |= add_requested(symbols, module, request, found);
                warnings.extend(describe_missing_debug_info(module, found));
            }
            Err(error) if request.has_new_offsets => {
                symbols.failures.insert((*module).clone(), error.into());
            }
            Err(_) => {}
        }
    }
    warnings.sort();
    symbols.warnings.extend(warnings);
    has_new_symbols
}

/// Adds only the addresses in `request`, since `found` also has those of the other windows. Returns whether
/// `symbols` has gained anything.
fn add_requested(
    symbols: &mut WindowSymbols,
    module: &ModuleKey,
    request: &LookupRequest,
    found: &ElfSymbols,
) -> bool {
    let known = symbols.modules.entry(module.clone()).or_default();
    let mut has_gained = false;
    for offset in request.offsets.keys() {
        if let Some(info) = found.symbols.get(offset) {
            has_gained |= add_if_better(known, *offset, info.clone());
        }
    }
    has_gained
}

fn describe_missing_debug_info(module: &ModuleKey, found: &ElfSymbols) -> Option<String> {
    let path = String::from_utf8_lossy(&module.path);
    if found.lacks_debug_info {
        return Some(format!(
            "{path} has no source lines or inlined functions: its file has gone, and its debug information \
             was too large to copy; put that file back and report again"
        ));
    }
    found.lacks_split_units.then(|| {
        format!(
            "{path} lacks inlined functions: it was built with -gsplit-dwarf, and some of its .dwo files are \
             missing or of another build; put them or its .dwp file beside it, and report again"
        )
    })
}
