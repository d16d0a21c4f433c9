//! Fuzzes the whole way from a window's files to its reports, its exports and a diff.
//!
//! A fuzzer would never find a recording frame's length and checksum, so the input leaves them out. It is
//! divided into sections by [`FILE_SEPARATOR`]. The first section has flags of `perftap diff`, one on each
//! line, which give the filter and `--fail-if`. Each other is a window file or a names file. Its recording
//! frames are divided by [`FRAME_SEPARATOR`], and each consists of its kind and its payload.

use std::io;
use std::path::{Path, PathBuf};

use perftap_common::recording::WindowNumber;
use perftap_common::recording::codec::{self, Frames};
use perftap_common::recording::window_file::WindowFile;

use super::options::parse_arguments;
use crate::analysis::{self, Window, WindowMerger, calls, diff, fail_if};
use crate::cli::arguments::Verb;
use crate::output::export::Format;
use crate::output::json::{DiffJson, ReportJson};
use crate::output::text::breakdown::{self, Breakdown};
use crate::output::text::tables::TableOptions;
use crate::output::{html, records, text};
use crate::recording::read::{Listing, PendingFile, ReadOptions, RecordedWindow, WindowBuilder};
use crate::recording::symbols::{WindowSymbols, names_file};
use crate::recording::window_file::ParsedFile;
use crate::support::terminal::Style;

const FILE_SEPARATOR: &[u8] = b"<file>";
const FRAME_SEPARATOR: &[u8] = b"<frame>";

const MAX_ROWS: usize = 5;
const STYLE: Style = Style { colour: false };

/// Builds one window from all of the input's files and one from half of them, renders both, and compares them.
pub fn window(bytes: &[u8]) {
    let sections = split(bytes, FILE_SEPARATOR);
    let mut options = ReadOptions { keeps_timeline: true, keeps_time_slices: true, ..ReadOptions::default() };
    let mut conditions = Vec::new();
    if let Some(Verb::Diff(args)) = parse_arguments(&["diff", "1", "2"], sections[0]) {
        options.filter = args.filter.filter();
        conditions = args.fail_if;
    }
    let files: Vec<Vec<u8>> = sections[1..].iter().map(|section| to_container(section)).collect();
    let windows = [build(&files, &options), build(&files[files.len() / 2..], &options)];
    render_reports(&windows);

    let merged = build_merged(&files, &options);
    text::summary::render(&merged, STYLE);
    text::trends::render(&merged, &TableOptions::default(), STYLE);
    text::diff::render(&diff::compare_windows([&merged, &windows[1]]), MAX_ROWS, STYLE);

    let diff = diff::compare_windows([&windows[0], &windows[1]]);
    text::diff::render(&diff, MAX_ROWS, STYLE);
    serde_json::to_writer(io::sink(), &DiffJson::of(&diff)).expect("a diff has a JSON form");
    write_page(&windows, Some(&diff)).expect("a diff has a page");
    for condition in conditions {
        if let Ok(condition) = fail_if::parse(&condition, &diff) {
            let _ = fail_if::check(&condition, &diff);
        }
    }
}

/// Returns the input that stands for these flags and these real files.
pub fn encode_input(flags: &str, files: &[Vec<u8>]) -> Vec<u8> {
    let mut sections = vec![flags.as_bytes().to_vec()];
    for frames in files.iter().filter_map(|file| Frames::of(file).ok()) {
        let frames: Vec<Vec<u8>> =
            frames.flatten().map(|frame| [&[frame.kind], frame.payload].concat()).collect();
        sections.push(frames.join(FRAME_SEPARATOR));
    }
    sections.join(FILE_SEPARATOR)
}

/// Returns the file that a section of the input stands for, with valid lengths and checksums.
fn to_container(section: &[u8]) -> Vec<u8> {
    let mut file = codec::header();
    for frame in split(section, FRAME_SEPARATOR) {
        if let Some(payload_length) = frame.len().checked_sub(1) {
            let checked = [&(payload_length as u32).to_le_bytes(), frame].concat();
            file.extend(crc32fast::hash(&checked).to_le_bytes());
            file.extend(checked);
        }
    }
    file
}

/// Splits `bytes` at each `separator`. The result is never empty.
fn split<'a>(mut bytes: &'a [u8], separator: &[u8]) -> Vec<&'a [u8]> {
    let mut pieces = Vec::new();
    while let Some(at) = bytes.windows(separator.len()).position(|candidate| candidate == separator) {
        pieces.push(&bytes[..at]);
        bytes = &bytes[at + separator.len()..];
    }
    pieces.push(bytes);
    pieces
}

/// Builds a window as `load` does, but from memory.
fn build(files: &[Vec<u8>], options: &ReadOptions) -> Window {
    let (mut builder, mut symbols) = (WindowBuilder::new(options), WindowSymbols::default());
    let listing = add_files(&mut builder, &mut symbols, files, options);
    let contents = builder.end_window(WindowNumber(1), listing);
    let recorded = RecordedWindow { directory: PathBuf::new(), contents, stacks: builder.merger.finish() };
    analysis::build_window(recorded, &symbols, &options.filter)
}

/// Merges enough windows for a scatter, which have all of the files and half of them in turn.
fn build_merged(files: &[Vec<u8>], options: &ReadOptions) -> Window {
    let options = ReadOptions { filter: options.filter.clone(), ..ReadOptions::default() };
    let (mut builder, mut symbols) = (WindowBuilder::new(&options), WindowSymbols::default());
    builder.merger.expect_several_windows();
    let mut merger = WindowMerger::default();
    for index in 0..diff::MIN_WINDOWS_FOR_SCATTER {
        let listing = add_files(&mut builder, &mut symbols, &files[index % 2 * files.len() / 2..], &options);
        let weights = builder.merger.end_window();
        merger.add(builder.end_window(WindowNumber(index as u32), listing), weights);
    }
    merger.finish(builder.merger.finish(), &symbols, &options.filter)
}

/// What is no window file is taken for a names file.
fn add_files(
    builder: &mut WindowBuilder<'_>,
    symbols: &mut WindowSymbols,
    files: &[Vec<u8>],
    options: &ReadOptions,
) -> Listing {
    let mut listing = Listing::default();
    for bytes in files {
        let Ok(contents) = WindowFile::read(bytes) else {
            names_file::parse_into(symbols, bytes);
            continue;
        };
        let start_unix_ns = contents.begin.start_unix_ns;
        let end_unix_ns = || start_unix_ns.saturating_add(contents.elapsed_ns.unwrap_or(0));
        listing.bounds = listing
            .bounds
            .or(options.filter.stretch.map(|stretch| stretch.bounds(start_unix_ns, end_unix_ns)));
        let file = ParsedFile { is_being_written: contents.ending.is_none(), contents };
        let pending =
            PendingFile::new(Path::new("window-file"), file, bytes, &options.filter, listing.bounds.as_ref());
        builder.add_batch(vec![pending]);
    }
    listing
}

/// Renders the first window in every way, and both where a format has a form for several.
fn render_reports(windows: &[Window; 2]) {
    let window = &windows[0];
    let tables = TableOptions { top: Some(MAX_ROWS), ..Default::default() };
    text::summary::render_in_depth(window, &tables, STYLE);
    text::overview::render(windows, &TableOptions::default(), STYLE);
    for breakdown in Breakdown::ALL {
        breakdown::render(window, *breakdown, &tables, STYLE);
    }
    if let Some(hottest) = analysis::hotness::by_function(&window.profile).first() {
        let callers_and_callees = calls::callers_and_callees(&window.profile, hottest.index);
        text::calls::render_callers_and_callees(&callers_and_callees, MAX_ROWS, STYLE);
        text::calls::render_lines_of(&callers_and_callees, &tables, STYLE);
    }
    if let Some(dump) = &window.dump {
        text::dump::render(dump, STYLE);
    }
    records::Window::of(window);
    serde_json::to_writer(io::sink(), &ReportJson::new("fuzz", windows)).expect("a window has a JSON form");
    write_page(windows, None).expect("a window has a page");
    for format in Format::ALL {
        let _ = format.write(windows, false, &mut io::sink());
    }
    for format in [Format::Folded, Format::Pprof] {
        let _ = format.write(windows, true, &mut io::sink());
    }
}

fn write_page(windows: &[Window], diff: Option<&diff::Diff<'_>>) -> io::Result<()> {
    let page = html::Page {
        windows,
        diff,
        overview: None,
        function: None,
        top: MAX_ROWS,
        breakdowns: Breakdown::ALL,
    };
    html::write(&page, &mut io::sink())
}
