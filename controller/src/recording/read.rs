//! Reads the window files of one window in parallel, and merges each as it comes in.

use std::io;
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use perftap_common::process;
use perftap_common::recording::codec::{Flaw, HeaderError};
use perftap_common::recording::window_file::{WindowFile, WindowFileError};
use perftap_common::recording::{WindowNumber, directory};
use rayon::prelude::*;

use super::container::describe_unreadable;
use super::filter::Filter;
use super::generated_code::name_generated_code;
use super::label;
use super::merge::{FileSamples, MergedStacks, StackMerger};
use super::window_file::{self, ParsedFile, ReadError};
use crate::support::files;

/// The number of files that are parsed at once, at most. It bounds the number of samples in memory.
const MAX_BATCH_FILES: usize = 16;

/// What to take from a window's files.
#[derive(Clone, Default)]
pub struct ReadOptions {
    pub filter: Filter,
    /// Whether to keep each sample and each call of a region with its time, which takes memory for each.
    pub keeps_timeline: bool,
    /// Whether to keep how the samples are spread over time, which a diff needs.
    pub keeps_time_slices: bool,
    /// Whether to read only the files that this host has written.
    pub is_local_only: bool,
}

/// All that was read of one window.
pub struct RecordedWindow {
    pub number: WindowNumber,
    pub directory: PathBuf,
    /// The label in the window's label file, which overrides the one in its window files.
    pub label: Option<String>,
    /// The window files, in the order in which they began.
    pub files: Vec<MergedFile>,
    pub stacks: MergedStacks,
    pub problems: ReadProblems,
    /// Whether any file has the threads and the region that the filter names.
    pub matches_filter: bool,
}

/// A window file whose stacks and samples have been moved into the window's [`MergedStacks`].
pub struct MergedFile {
    /// The rest of the file. Its start time has been converted to the controller's clock.
    pub contents: WindowFile,
    pub samples: FileSamples,
    pub is_being_written: bool,
}

/// What could not be read of a window.
#[derive(Default)]
pub struct ReadProblems {
    /// A message for each window file that cannot be read, wholly or in part.
    pub damage: Vec<String>,
    /// The number of window files whose writer did not get as far as the end of the header.
    pub empty_files: usize,
    /// A message for each other file that cannot be read. The window is complete without those.
    pub warnings: Vec<String>,
}

/// Reads a window. This fails only if the window has been removed; all else goes into its `problems`.
pub fn read_window(
    recording: &Path,
    number: WindowNumber,
    options: &ReadOptions,
    progress: &ProgressBar,
) -> io::Result<RecordedWindow> {
    let window_directory = directory::window_path(recording, number);
    let mut builder = WindowBuilder::new(options);
    let mut paths = match directory::window_files(recording, number) {
        Ok(paths) => paths,
        Err(error) if files::is_removed(&window_directory, &error) => return Err(error),
        Err(error) => {
            builder.problems.damage.push(describe_unreadable(&window_directory, &error));
            return Ok(builder.finish(number, window_directory));
        }
    };
    match label::read_label_file(&window_directory) {
        Ok(label) => builder.label = label,
        Err(error) => {
            builder.problems.warnings.push(describe_unreadable(&label::label_path(&window_directory), &error))
        }
    }
    if options.is_local_only {
        let prefix = directory::host_prefix(&process::host()) + "-";
        paths.retain(|path| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        });
    }

    // Each batch is merged while the next one is parsed.
    let mut batches = paths.chunks(MAX_BATCH_FILES.min(2 * rayon::current_num_threads()));
    let parse = |batch| parse_batch(batch, &options.filter, progress);
    let mut parsed = parse(batches.next().unwrap_or_default())?;
    for batch in batches {
        let ((), next) = rayon::join(|| builder.add_batch(parsed), || parse(batch));
        parsed = next?;
    }
    builder.add_batch(parsed);
    Ok(builder.finish(number, window_directory))
}

/// The outcome of reading a window file that has yet to be merged.
pub struct PendingFile<'a> {
    pub path: &'a Path,
    pub outcome: Result<ParsedFile, ReadError>,
    pub matches_filter: bool,
}

/// Parses some files in parallel. This fails only if one has been removed, as `--keep` does with whole windows.
fn parse_batch<'a>(
    paths: &'a [PathBuf],
    filter: &Filter,
    progress: &ProgressBar,
) -> io::Result<Vec<PendingFile<'a>>> {
    let parse = |path: &'a PathBuf| match window_file::read(path, progress) {
        Err(ReadError::Io(error)) if files::is_removed(path, &error) => Err(error),
        mut outcome => {
            if let Ok(file) = &mut outcome {
                name_generated_code(path, file);
            }
            let matches_filter = outcome.as_ref().is_ok_and(|file| filter.matches(&file.contents));
            Ok(PendingFile { path, outcome, matches_filter })
        }
    };
    match paths {
        // A single file is not worth the handover to another thread.
        [only] => Ok(vec![parse(only)?]),
        _ => paths.par_iter().map(parse).collect(),
    }
}

/// Collects parsed window files into a [`RecordedWindow`]. It does no I/O.
pub struct WindowBuilder<'a> {
    filter: &'a Filter,
    merger: StackMerger,
    label: Option<String>,
    files: Vec<MergedFile>,
    problems: ReadProblems,
    matches_filter: bool,
}

impl<'a> WindowBuilder<'a> {
    pub fn new(options: &'a ReadOptions) -> Self {
        Self {
            filter: &options.filter,
            merger: StackMerger::new(options.keeps_timeline, options.keeps_time_slices, &options.filter),
            label: None,
            files: Vec::new(),
            problems: ReadProblems::default(),
            matches_filter: false,
        }
    }

    pub fn add_batch(&mut self, batch: Vec<PendingFile<'_>>) {
        for PendingFile { path, outcome, matches_filter } in batch {
            self.matches_filter |= matches_filter;
            match outcome {
                Ok(file) => self.add_file(path, file),
                Err(error) => self.add_error(path, &error),
            }
        }
    }

    fn add_file(&mut self, path: &Path, ParsedFile { mut contents, is_being_written }: ParsedFile) {
        if let Some(Flaw::Damaged { offset }) = contents.flaw {
            self.problems.damage.push(format!(
                "{} is damaged at byte {offset}, so only what comes before is shown; restore it from a copy",
                path.display()
            ));
        }
        if let Some(clock) = contents.clock {
            let start_unix_ns = &mut contents.begin.start_unix_ns;
            *start_unix_ns = start_unix_ns.saturating_add_signed(clock.ahead_ns.saturating_neg());
        }
        let samples = self.merger.add_file(&mut contents, self.filter);
        self.files.push(MergedFile { contents, samples, is_being_written });
    }

    fn add_error(&mut self, path: &Path, error: &ReadError) {
        let shown = path.display();
        let message = match error {
            ReadError::Format(WindowFileError::Header(HeaderError::Short)) => {
                self.problems.empty_files += 1;
                return;
            }
            ReadError::Format(WindowFileError::Header(HeaderError::Version(_))) => {
                format!("{shown} cannot be read: {error}")
            }
            ReadError::Format(_) => {
                format!("{shown} is damaged: {error}; restore it from a copy, or remove it")
            }
            ReadError::Io(error) => describe_unreadable(path, error),
        };
        self.problems.damage.push(message);
    }

    pub fn finish(mut self, number: WindowNumber, directory: PathBuf) -> RecordedWindow {
        self.files.sort_by_key(|file| file.contents.begin.start_unix_ns);
        RecordedWindow {
            number,
            directory,
            label: self.label,
            files: self.files,
            stacks: self.merger.finish(),
            problems: self.problems,
            matches_filter: self.matches_filter,
        }
    }
}
