//! Reads one window, and merges each of its files as it comes in.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{io, mem};

use indicatif::ProgressBar;
use perftap_common::process::ProcessId;
use perftap_common::recording::codec::{Flaw, HeaderError};
use perftap_common::recording::frame::{Begin, Ending};
use perftap_common::recording::window_file::{WindowFile, WindowFileError};
use perftap_common::recording::{WindowNumber, directory};

use super::container::describe_unreadable;
use super::filter::Filter;
use super::heading;
use super::merge::{FileSamples, MergedStacks, StackMerger};
pub use super::parse::{Listing, PendingFile};
use super::stretch::{Bounds, Interpolation};
use super::window_file::{ParsedFile, ReadError};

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
    pub directory: PathBuf,
    pub contents: WindowContents,
    pub stacks: MergedStacks,
}

/// All that was read of one window but its stacks.
pub struct WindowContents {
    pub number: WindowNumber,
    /// The label in the window's label file, which overrides the one in its window files.
    pub label: Option<String>,
    /// The window files, in the order in which they began.
    pub files: Vec<MergedFile>,
    pub problems: ReadProblems,
    /// Whether any file has the threads and the region that the filter names.
    pub matches_filter: bool,
    /// This is `None` unless the files have been cut to a stretch.
    pub cut: Option<Cut>,
}

/// What has come of cutting a window to a stretch.
#[derive(Default)]
pub struct Cut {
    pub window_start_unix_ns: u64,
    /// The latest end of a file that lies outside the stretch.
    pub outside_end_unix_ns: u64,
    /// The number of agents whose recording breaks off before the stretch.
    pub broken_off: usize,
    pub interpolation: Interpolation,
}

impl WindowContents {
    pub fn empty(number: WindowNumber) -> Self {
        let problems = ReadProblems::default();
        Self { number, label: None, files: Vec::new(), problems, matches_filter: false, cut: None }
    }

    /// Returns the length of a window that has nothing of the stretch which was asked for.
    pub fn length_outside_stretch_ns(&self) -> Option<u64> {
        let cut = self.cut.as_ref().filter(|_| self.files.is_empty())?;
        Some(cut.outside_end_unix_ns.saturating_sub(cut.window_start_unix_ns))
    }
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
    let mut listing = Listing::read(recording, number, &options.filter)?;
    if options.is_local_only {
        listing.retain_local();
    }
    let mut builder = WindowBuilder::new(options);
    listing.parse(&options.filter, progress, |batch| builder.add_batch(batch))?;
    let contents = builder.end_window(number, listing);
    let directory = directory::window_path(recording, number);
    Ok(RecordedWindow { directory, contents, stacks: builder.merger.finish() })
}

/// Collects parsed window files into windows, whose stacks all go into one merger. It does no I/O.
pub struct WindowBuilder<'a> {
    filter: &'a Filter,
    pub merger: StackMerger,
    contents: WindowContents,
    interpolation: Interpolation,
    outside: Vec<OutsideFile>,
}

/// A file that has nothing of the stretch.
struct OutsideFile {
    host: String,
    process: ProcessId,
    unix_ns: Range<u64>,
    ending: Option<Ending>,
}

impl<'a> WindowBuilder<'a> {
    pub fn new(options: &'a ReadOptions) -> Self {
        Self {
            filter: &options.filter,
            merger: StackMerger::new(options.keeps_timeline, options.keeps_time_slices, &options.filter),
            contents: WindowContents::empty(WindowNumber(0)),
            interpolation: Interpolation::default(),
            outside: Vec::new(),
        }
    }

    pub fn add_batch(&mut self, batch: Vec<PendingFile>) {
        for PendingFile { path, outcome, matches_filter, interpolation } in batch {
            self.contents.matches_filter |= matches_filter;
            match outcome {
                Ok(file) => self.add_file(&path, file, interpolation),
                Err(error) => self.add_error(&path, &error),
            }
        }
    }

    fn add_file(&mut self, path: &Path, file: ParsedFile, interpolation: Option<Interpolation>) {
        let ParsedFile { mut contents, is_being_written } = file;
        if let Some(Flaw::Damaged { offset }) = contents.flaw {
            self.contents.problems.damage.push(format!(
                "{} is damaged at byte {offset}, so only what comes before is shown; restore it from a copy",
                path.display()
            ));
        }
        contents.begin.start_unix_ns = heading::corrected_start_unix_ns(&contents);
        let Some(interpolation) = interpolation else {
            let Begin { host, process, start_unix_ns, .. } = contents.begin;
            let unix_ns = start_unix_ns..start_unix_ns.saturating_add(contents.elapsed_ns.unwrap_or(0));
            self.outside.push(OutsideFile { host, process, unix_ns, ending: contents.ending });
            return;
        };
        self.interpolation.add(interpolation);
        let samples = self.merger.add_file(&mut contents, self.filter);
        self.contents.files.push(MergedFile { contents, samples, is_being_written });
    }

    fn add_error(&mut self, path: &Path, error: &ReadError) {
        let shown = path.display();
        let message = match error {
            ReadError::Format(WindowFileError::Header(HeaderError::Short)) => {
                self.contents.problems.empty_files += 1;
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
        self.contents.problems.damage.push(message);
    }

    /// Returns the window of the files that have been added since the last call.
    pub fn end_window(&mut self, number: WindowNumber, listing: Listing) -> WindowContents {
        let mut contents = mem::replace(&mut self.contents, WindowContents::empty(number));
        (contents.number, contents.label) = (number, listing.label);
        contents.files.sort_by_key(|file| file.contents.begin.start_unix_ns);
        contents.problems.damage.extend(listing.damage);
        contents.problems.warnings.extend(listing.warning);
        let (interpolation, outside) = (mem::take(&mut self.interpolation), mem::take(&mut self.outside));
        if let Some(Bounds { window_start_unix_ns, unix_ns }) = listing.bounds {
            let (later, earlier): (Vec<_>, Vec<_>) =
                outside.iter().partition(|file| file.unix_ns.start >= unix_ns.end);
            close_continued_files(&mut contents.files, &later);
            contents.cut = Some(Cut {
                window_start_unix_ns,
                outside_end_unix_ns: outside.iter().map(|file| file.unix_ns.end).max().unwrap_or(0),
                broken_off: earlier
                    .iter()
                    .filter(|file| matches!(file.ending, None | Some(Ending::Aborted)))
                    .count(),
                interpolation,
            });
        }
        contents
    }
}

/// A stretch can end in the gap between two files of one agent, as at an `exec`. The earlier file must then not seem
/// to have no successor. `files` are sorted by their start.
fn close_continued_files(files: &mut [MergedFile], later: &[&OutsideFile]) {
    let mut continued: BTreeSet<_> = later.iter().map(|file| (file.host.clone(), file.process)).collect();
    for MergedFile { contents, .. } in files.iter_mut().rev() {
        let is_continued = continued.remove(&(contents.begin.host.clone(), contents.begin.process));
        if is_continued && contents.ending == Some(Ending::Suspended) {
            contents.ending = Some(Ending::Stopped);
        }
    }
}
