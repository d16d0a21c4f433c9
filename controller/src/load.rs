//! Loads windows of a recording: reads their files, symbolizes their addresses, and builds the model of each.

use std::path::Path;

use anyhow::{Context, Result, bail};
use perftap_common::process;
use perftap_common::recording::{WindowNumber, directory, dump as recorded};

use crate::analysis::{self, Dump, Window};
use crate::recording::merge::StackMerger;
use crate::recording::read::{self, ReadOptions, RecordedWindow};
use crate::recording::symbols::{self, Downloads, WindowSymbols};
use crate::support::console;

/// Loads the windows with these numbers. Of several windows, those that `--keep` has removed meanwhile
/// are left out.
///
/// The symbols that are looked up are stored in each window's directory, so that the window can then be
/// read on any machine.
pub fn load_windows(
    recording: &Path,
    numbers: &[WindowNumber],
    options: &ReadOptions,
) -> Result<Vec<Window>> {
    load(recording, numbers, options, Downloads::Allowed)
}

/// Does the same with only those debug files that are at hand, for a caller that must not wait.
pub fn load_windows_without_downloads(
    recording: &Path,
    numbers: &[WindowNumber],
    options: &ReadOptions,
) -> Result<Vec<Window>> {
    load(recording, numbers, options, Downloads::CachedOnly)
}

fn load(
    recording: &Path,
    numbers: &[WindowNumber],
    options: &ReadOptions,
    downloads: Downloads,
) -> Result<Vec<Window>> {
    let symbolized = read_and_symbolize(recording, numbers, options, downloads)?;
    if let Some(filter) = options.filter.describe()
        && !symbolized.iter().any(|(recorded, _)| recorded.matches_filter)
    {
        bail!("there is no {filter} in the chosen windows; `perftap report` shows what they have");
    }
    let build = |(recorded, symbols)| analysis::build_window(recorded, &symbols, &options.filter);
    let windows: Vec<Window> = symbolized.into_iter().map(build).collect();
    if options.filter.wall.is_some() && !windows.iter().any(Window::has_off_cpu_time) {
        bail!("--wall needs time off the CPU, which was not measured; start the window with --off-cpu");
    }
    if options.filter.gpu && windows.iter().all(|window| window.gpu.is_none()) {
        bail!("--gpu needs a trace of the GPU, which was not taken; launch the job with `perftap run --gpu`");
    }
    Ok(windows)
}

/// Symbolizes the parts of a dump that has just been taken on this host.
pub fn load_dump(mut parts: Vec<recorded::Dump>) -> Dump {
    let mut merger = StackMerger::default();
    for part in &mut parts {
        merger.add_dump(part);
    }
    let stacks = merger.finish();
    let symbols = symbols::symbolize_stacks(&stacks);
    analysis::build_dump(&process::host(), parts, stacks, &symbols)
}

/// Loads a window that may still be open. Returns `None` if it has been removed, which can happen at any moment.
pub fn load_live_window(recording: &Path, number: WindowNumber, options: &ReadOptions) -> Option<Window> {
    let (recorded, symbols) =
        read_and_symbolize(recording, &[number], options, Downloads::CachedOnly).ok()?.pop()?;
    Some(analysis::build_window(recorded, &symbols, &options.filter))
}

/// Looks up and stores the symbols of the window files that this host has written, since no other host
/// may have the binaries.
pub fn store_local_symbols(recording: &Path, numbers: &[WindowNumber]) -> Result<()> {
    let mut numbers = numbers.to_vec();
    numbers.retain(|number| directory::window_path(recording, *number).exists());
    let options = ReadOptions { is_local_only: true, ..ReadOptions::default() };
    // Every node of a job does this at once, so only the controller that reports downloads debug files.
    read_and_symbolize(recording, &numbers, &options, Downloads::CachedOnly)?;
    Ok(())
}

fn read_and_symbolize(
    recording: &Path,
    numbers: &[WindowNumber],
    options: &ReadOptions,
    downloads: Downloads,
) -> Result<Vec<(RecordedWindow, WindowSymbols)>> {
    let paths =
        numbers.iter().flat_map(|number| directory::window_files(recording, *number).unwrap_or_default());
    let progress = console::progress(|| paths.filter_map(|path| Some(path.metadata().ok()?.len())).sum());
    let mut windows = Vec::new();
    for number in numbers {
        match read::read_window(recording, *number, options, &progress) {
            Ok(window) => windows.push(window),
            Err(error) if windows.is_empty() && Some(number) == numbers.last() => {
                return Err(error).context(format!("cannot read window {number} of {}", recording.display()));
            }
            Err(error) => log::info!("window {number} has been removed: {error}"),
        }
    }
    progress.set_message("naming");
    let symbols = symbols::symbolize_windows(&windows, downloads, &progress);
    Ok(windows.into_iter().zip(symbols).collect())
}
