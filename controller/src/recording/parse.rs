//! Parses the files of one window in parallel, a batch at a time.

use std::io;
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use perftap_common::process;
use perftap_common::recording::{WindowNumber, directory};
use rayon::prelude::*;

use super::container::describe_unreadable;
use super::filter::Filter;
use super::generated_code::name_generated_code;
use super::label;
use super::stretch::{self, Bounds, Interpolation};
use super::window_file::{self, ParsedFile, ReadError};
use crate::support::files;

/// The number of files that are parsed at once, at most. It bounds the number of samples in memory.
const MAX_BATCH_FILES: usize = 16;

/// What a window's directory has.
#[derive(Default)]
pub struct Listing {
    pub paths: Vec<PathBuf>,
    /// The label in the window's label file.
    pub label: Option<String>,
    /// Why the directory cannot be read.
    pub damage: Option<String>,
    /// Why the label file cannot be read.
    pub warning: Option<String>,
    /// The stretch that the filter asks for.
    pub bounds: Option<Bounds>,
}

/// The outcome of reading a window file that has yet to be merged.
pub struct PendingFile {
    pub path: PathBuf,
    pub outcome: Result<ParsedFile, ReadError>,
    pub matches_filter: bool,
    /// This is `None` if the file lies outside the stretch that the filter asks for.
    pub interpolation: Option<Interpolation>,
}

impl Listing {
    /// This fails only if the window has been removed.
    pub fn read(recording: &Path, number: WindowNumber, filter: &Filter) -> io::Result<Self> {
        let window_directory = directory::window_path(recording, number);
        let paths = match directory::window_files(recording, number) {
            Ok(paths) => paths,
            Err(error) if files::is_removed(&window_directory, &error) => return Err(error),
            Err(error) => {
                return Ok(Self {
                    damage: Some(describe_unreadable(&window_directory, &error)),
                    ..Self::default()
                });
            }
        };
        let bounds = filter.stretch.and_then(|stretch| stretch.bounds_in(&paths));
        let mut listing = Self { paths, bounds, ..Self::default() };
        match label::read_label_file(&window_directory) {
            Ok(label) => listing.label = label,
            Err(error) => {
                listing.warning = Some(describe_unreadable(&label::label_path(&window_directory), &error));
            }
        }
        Ok(listing)
    }

    /// Leaves only the files that this host has written.
    pub fn retain_local(&mut self) {
        let host = process::host();
        self.paths.retain(|path| directory::is_of_host(path, &host));
    }

    /// Hands each batch to `take` while the next is parsed. This fails only if a file has been removed, as `--keep`
    /// does with whole windows.
    pub fn parse(
        &self,
        filter: &Filter,
        progress: &ProgressBar,
        mut take: impl FnMut(Vec<PendingFile>) + Send,
    ) -> io::Result<()> {
        let parse_one = |path: &PathBuf| parse_file(path, filter, self.bounds.as_ref(), progress);
        // A single file is not worth the handover to another thread.
        if let [only] = &self.paths[..] {
            take(vec![parse_one(only)?]);
            return Ok(());
        }
        let parse = |batch: &[PathBuf]| batch.par_iter().map(parse_one).collect::<io::Result<Vec<_>>>();
        let mut batches = self.paths.chunks(MAX_BATCH_FILES.min(2 * rayon::current_num_threads()));
        let mut parsed = parse(batches.next().unwrap_or_default())?;
        for batch in batches {
            let ((), next) = rayon::join(|| take(parsed), || parse(batch));
            parsed = next?;
        }
        take(parsed);
        Ok(())
    }
}

fn parse_file(
    path: &Path,
    filter: &Filter,
    bounds: Option<&Bounds>,
    progress: &ProgressBar,
) -> io::Result<PendingFile> {
    match window_file::read(path, progress) {
        Err(ReadError::Io(error)) if files::is_removed(path, &error) => Err(error),
        Err(error) => Ok(PendingFile {
            path: path.into(),
            outcome: Err(error),
            matches_filter: false,
            interpolation: None,
        }),
        Ok((mut file, bytes)) => {
            name_generated_code(path, &mut file);
            Ok(PendingFile::new(path, file, &bytes, filter, bounds))
        }
    }
}

impl PendingFile {
    /// Cuts the `file` that was parsed from `bytes` to the `bounds`, if there are any.
    pub fn new(
        path: &Path,
        mut file: ParsedFile,
        bytes: &[u8],
        filter: &Filter,
        bounds: Option<&Bounds>,
    ) -> Self {
        let interpolation = match bounds {
            Some(bounds) => stretch::cut(&mut file.contents, bytes, &bounds.unix_ns),
            None => Some(Interpolation::default()),
        };
        let matches_filter = interpolation.is_some() && filter.matches(&file.contents);
        Self { path: path.into(), outcome: Ok(file), matches_filter, interpolation }
    }
}
