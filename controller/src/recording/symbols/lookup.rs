//! Symbolizes whole windows: looks up the addresses that their names files lack, and stores the results.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::time::Instant;

use perftap_common::process::Pid;
use perftap_common::recording::frame::{FileOffset, Identity, Location};
use rayon::prelude::*;

use super::elf::{self, ElfSymbols};
use super::types::{ModuleSymbols, SymbolError, WindowSymbols};
use super::{kernel, locate, names_file};
use crate::recording::merge::{MergedStacks, ModuleKey};
use crate::recording::read::RecordedWindow;

/// The addresses of one module that have to be looked up.
#[derive(Default)]
struct LookupRequest {
    offsets: BTreeSet<FileOffset>,
    /// Processes that had the module mapped, through which its file may be reached.
    mapped_by: BTreeSet<Pid>,
}

type LookupRequests<'a> = HashMap<&'a ModuleKey, LookupRequest>;
type Outcomes<'a> = HashMap<&'a ModuleKey, Result<ElfSymbols, SymbolError>>;

/// Returns the symbols of each window. Each module is opened once, however many of the windows need it.
pub fn symbolize_windows(windows: &[RecordedWindow]) -> Vec<WindowSymbols> {
    let mut symbols: Vec<WindowSymbols> =
        windows.iter().map(|window| names_file::read_all(&window.directory)).collect();
    let requests: Vec<LookupRequests<'_>> =
        windows.iter().zip(&symbols).map(|(window, stored)| find_unknown(&window.stacks, stored)).collect();

    let mut combined = LookupRequests::new();
    for (module, request) in requests.iter().flatten() {
        let sum = combined.entry(module).or_default();
        sum.offsets.extend(&request.offsets);
        sum.mapped_by.extend(&request.mapped_by);
    }
    let recordings: BTreeSet<PathBuf> =
        windows.iter().filter_map(|window| Some(window.directory.parent()?.into())).collect();
    let outcomes: Outcomes<'_> = combined
        .into_par_iter()
        .map(|(module, request)| (module, look_up(module, &request, &recordings)))
        .collect();

    for ((window, symbols), requests) in windows.iter().zip(&mut symbols).zip(&requests) {
        add_and_store(window, symbols, requests, &outcomes);
    }
    symbols
}

/// Returns the addresses in `stacks` that `stored` has no entry for, by module.
fn find_unknown<'a>(stacks: &'a MergedStacks, stored: &WindowSymbols) -> LookupRequests<'a> {
    let known: Vec<Option<&ModuleSymbols>> =
        stacks.modules.iter().map(|module| stored.modules.get(module)).collect();
    let mut unknown = vec![BTreeSet::new(); stacks.modules.len()];
    for location in &stacks.locations {
        if let Location::Native { module, offset } = location
            && known[*module as usize].is_none_or(|known| !known.contains_key(offset))
        {
            unknown[*module as usize].insert(*offset);
        }
    }
    let mut requests = LookupRequests::new();
    for (index, offsets) in unknown.into_iter().enumerate() {
        if !offsets.is_empty() {
            let mapped_by = stacks.mapped_by[index].clone();
            requests.insert(&stacks.modules[index], LookupRequest { offsets, mapped_by });
        }
    }
    requests
}

fn look_up(
    module: &ModuleKey,
    request: &LookupRequest,
    recordings: &BTreeSet<PathBuf>,
) -> Result<ElfSymbols, SymbolError> {
    let began = Instant::now();
    let outcome = match &module.identity {
        Identity::Boot(boot_id) => kernel::symbolize(boot_id, &request.offsets)
            .map(|symbols| ElfSymbols { symbols, lacks_debug_info: false }),
        _ => locate::find_module(module, &request.mapped_by, recordings)
            .and_then(|file| elf::symbolize(&file.bytes, &file.path, &request.offsets)),
    };
    log::debug!(
        "named {} addresses of {} in {:?}",
        request.offsets.len(),
        String::from_utf8_lossy(&module.path),
        began.elapsed()
    );
    outcome
}

/// Adds the outcomes of one window's `requests` to its `symbols`, and writes its names file if that gains any.
fn add_and_store(
    window: &RecordedWindow,
    symbols: &mut WindowSymbols,
    requests: &LookupRequests<'_>,
    outcomes: &Outcomes<'_>,
) {
    let mut has_new_symbols = false;
    let mut without_debug_info = Vec::new();
    for (module, request) in requests {
        match &outcomes[module] {
            Ok(found) if found.lacks_debug_info => without_debug_info.push((*module, request, found)),
            Ok(found) => {
                add_requested(symbols, module, request, found);
                has_new_symbols = true;
            }
            Err(error) => {
                symbols.failures.insert((*module).clone(), error.into());
            }
        }
    }
    if has_new_symbols && let Err(error) = names_file::write(&window.directory, symbols) {
        log::info!("cannot store names in {}: {error}", window.directory.display());
    }
    // These are added after the write, so that they are looked up again once the module's own file is back.
    without_debug_info.sort_by_key(|(module, ..)| &module.path);
    for (module, request, found) in without_debug_info {
        add_requested(symbols, module, request, found);
        symbols.warnings.push(format!(
            "{} has no source lines or inlined functions: its file has gone, and its debug information \
             was too large to copy; put that file back and report again",
            String::from_utf8_lossy(&module.path)
        ));
    }
}

/// Adds only the addresses in `request`, since `found` also has those of the other windows.
fn add_requested(
    symbols: &mut WindowSymbols,
    module: &ModuleKey,
    request: &LookupRequest,
    found: &ElfSymbols,
) {
    let requested =
        request.offsets.iter().filter_map(|offset| Some((*offset, found.symbols.get(offset)?.clone())));
    symbols.modules.entry(module.clone()).or_default().extend(requested);
}
