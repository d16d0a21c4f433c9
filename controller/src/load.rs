//! Loads windows of a recording: reads their files, symbolizes their addresses, and builds the model of each.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use indicatif::ProgressBar;
use perftap_common::process;
use perftap_common::recording::{WindowNumber, directory, dump as recorded};

use crate::analysis::{self, Dump, Window, WindowMerger};
use crate::recording::filter::Filter;
use crate::recording::merge::StackMerger;
use crate::recording::read::{self, ReadOptions, RecordedWindow};
use crate::recording::read_many;
use crate::recording::symbols::{self, Downloads, WindowSymbols};
use crate::support::console;
use crate::support::units::time;

/// Loads the windows with these numbers. Of several windows, those that `--keep` has removed meanwhile
/// are left out, as are those that have nothing of the filter's stretch.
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
    check_matches(&options.filter, symbolized.iter().any(|(recorded, _)| recorded.contents.matches_filter))?;
    let build = |(recorded, symbols)| analysis::build_window(recorded, &symbols, &options.filter);
    let windows: Vec<Window> = symbolized.into_iter().map(build).collect();
    check_weights(&options.filter, &windows)?;
    Ok(windows)
}

/// Loads the windows as one. It fails if they were measured in ways that do not add up.
pub fn load_merged(recording: &Path, numbers: &[WindowNumber], options: &ReadOptions) -> Result<Window> {
    if numbers.len() == 1 {
        return load_windows(recording, numbers, options)?.pop().context("no window was read");
    }
    let (window, obstacle) = merge(recording, numbers, options)?;
    match obstacle {
        Some(obstacle) => bail!("the windows cannot be merged: {obstacle}; choose like ones with -w"),
        None => Ok(window),
    }
}

/// Loads the windows as one for the sake of its parts, which are right even if the windows do not add up.
pub fn load_overview(recording: &Path, numbers: &[WindowNumber], filter: &Filter) -> Result<Window> {
    let options = ReadOptions { filter: filter.clone(), ..ReadOptions::default() };
    Ok(merge(recording, numbers, &options)?.0)
}

/// Also returns the reason why the sums would mislead, if they would.
fn merge(
    recording: &Path,
    numbers: &[WindowNumber],
    options: &ReadOptions,
) -> Result<(Window, Option<String>)> {
    let options = ReadOptions { keeps_timeline: false, ..options.clone() };
    let progress = progress_of(recording, numbers);
    let (mut merger, mut matches_filter, mut longest_ns) = (WindowMerger::default(), false, None);
    let recorded = read_many::read_windows(recording, numbers, &options, &progress, |contents, weights| {
        matches_filter |= contents.matches_filter;
        match contents.length_outside_stretch_ns() {
            None => merger.add(contents, weights),
            length_ns => longest_ns = length_ns.max(longest_ns),
        }
    });
    if merger.is_empty() {
        return Err(longest_ns.map_or_else(
            || anyhow!("the chosen windows of {} have been removed", recording.display()),
            |length_ns| outside_stretch(numbers, length_ns),
        ));
    }
    check_matches(&options.filter, matches_filter)?;
    progress.set_message("naming");
    let symbols = symbols::symbolize_merged(recording, &recorded, &progress);
    let obstacle = merger.obstacle().map(str::to_owned);
    let window = merger.finish(recorded.stacks, &symbols, &options.filter);
    check_weights(&options.filter, std::slice::from_ref(&window))?;
    Ok((window, obstacle))
}

fn check_matches(filter: &Filter, matches_some_window: bool) -> Result<()> {
    match filter.describe() {
        Some(filter) if !matches_some_window => {
            bail!("there is no {filter} in the chosen windows; `perftap report` shows what they have")
        }
        _ => Ok(()),
    }
}

/// Fails if the filter weighs stacks by something that no window has measured.
fn check_weights(filter: &Filter, windows: &[Window]) -> Result<()> {
    if filter.wall.is_some() && !windows.iter().any(Window::has_off_cpu_time) {
        bail!("--wall needs time off the CPU, which was not measured; start the window with --off-cpu");
    }
    if filter.gpu && windows.iter().all(|window| window.gpu.is_none()) {
        bail!("--gpu needs a trace of the GPU, which was not taken; launch the job with `perftap run --gpu`");
    }
    Ok(())
}

fn outside_stretch(numbers: &[WindowNumber], longest_ns: u64) -> anyhow::Error {
    let (subject, length) = match numbers {
        [only] => (format!("window {only} has nothing"), "it lasts"),
        _ => ("no chosen window has anything".into(), "the longest lasts"),
    };
    anyhow!(
        "{subject} in that stretch: {length} {}; give times within it, the earlier one first",
        time(longest_ns)
    )
}

fn progress_of(recording: &Path, numbers: &[WindowNumber]) -> ProgressBar {
    let paths =
        numbers.iter().flat_map(|number| directory::window_files(recording, *number).unwrap_or_default());
    console::progress(|| paths.filter_map(|path| Some(path.metadata().ok()?.len())).sum())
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
    let progress = progress_of(recording, numbers);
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
    let longest_ns = windows.iter().filter_map(|window| window.contents.length_outside_stretch_ns()).max();
    windows.retain(|window| window.contents.length_outside_stretch_ns().is_none());
    if let Some(length_ns) = longest_ns.filter(|_| windows.is_empty()) {
        return Err(outside_stretch(numbers, length_ns));
    }
    progress.set_message("naming");
    let symbols = symbols::symbolize_windows(&windows, downloads, &progress);
    Ok(windows.into_iter().zip(symbols).collect())
}
