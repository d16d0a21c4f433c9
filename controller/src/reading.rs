//! Reads the files of one window, and finds out whether each is still being written.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use perftap_common::control::parse_label;
use perftap_common::process;
use perftap_common::recording::codec::{Flaw, HeaderError};
use perftap_common::recording::frame::Ending;
use perftap_common::recording::part::{Part, PartError};
use perftap_common::recording::{WindowNumber, directory};
use rayon::prelude::*;

use crate::filter::Filter;
use crate::merge::{Digest, Merged};

/// An outside agent closes its window just after its job has ended, when a script already asks for it.
const CLOSING_PATIENCE: Duration = Duration::from_secs(2);

pub struct Recorded {
    pub number: WindowNumber,
    pub directory: PathBuf,
    /// In the order in which they began.
    pub parts: Vec<RecordedPart>,
    /// What is wrong with files, or parts of files, that cannot be read.
    pub damage: Vec<String>,
    /// Files whose writer never got as far as its first frame.
    pub stillborn: usize,
    /// One that it has been given since it opened.
    pub label: Option<String>,
    pub merged: Merged,
    /// Whether any file has what the filter names.
    pub has_chosen: bool,
}

pub struct RecordedPart {
    /// With its times on the controller's clock, and its samples taken out.
    pub part: Part,
    pub digest: Digest,
    pub is_being_written: bool,
}

/// What to take from a window's files.
#[derive(Clone, Default)]
pub struct Choice {
    pub filter: Filter,
    /// Each sample's time too, which takes memory for each.
    pub has_moments: bool,
    /// How the samples are spread over time, for a diff.
    pub has_blocks: bool,
    /// Only the files that this machine has written.
    pub is_own_share: bool,
}

impl Recorded {
    pub fn read(
        output: &Path,
        number: WindowNumber,
        choice: &Choice,
        progress: &ProgressBar,
    ) -> io::Result<Self> {
        let directory = directory::window_path(output, number);
        let mut recorded = Self {
            number,
            label: later_label(&directory),
            directory,
            parts: Vec::new(),
            merged: Merged::default(),
            damage: Vec::new(),
            stillborn: 0,
            has_chosen: false,
        };
        let mut paths = directory::parts(output, number)?;
        let own = directory::host_prefix(&process::host()) + "-";
        paths.retain(|path| {
            !choice.is_own_share
                || path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(own.as_bytes()))
        });
        let read = |path: &PathBuf| ReadFile::of(path, &choice.filter, progress);
        // A few at a time, so that few files' samples are ever in memory. The next are read meanwhile.
        let mut batches = paths.chunks(2 * rayon::current_num_threads().min(8));
        let mut files = match batches.next() {
            Some([only]) => vec![read(only)?],
            first => first.unwrap_or_default().par_iter().map(read).collect::<io::Result<_>>()?,
        };
        for batch in batches {
            let next = || batch.par_iter().map(read).collect::<io::Result<_>>();
            files = rayon::join(|| recorded.add_all(files, choice), next).1?;
        }
        recorded.add_all(files, choice);
        recorded.merged.finish();
        recorded.parts.sort_by_key(|recorded| recorded.part.begin.start_unix_ns);
        Ok(recorded)
    }

    fn add_all(&mut self, files: Vec<ReadFile>, choice: &Choice) {
        files.into_iter().for_each(|file| self.add(file, choice));
    }

    fn add(&mut self, file: ReadFile, choice: &Choice) {
        self.has_chosen |= file.has_chosen;
        let shown = file.path.display();
        match file.outcome {
            Ok(mut read) => {
                if let Some(Flaw::Damaged { offset }) = read.part.flaw {
                    self.damage.push(format!("{shown} is damaged at byte {offset}, so only what comes before is shown; restore it from a copy"));
                }
                let (begin, ahead_ns) =
                    (&mut read.part.begin, read.part.clock.map_or(0, |clock| clock.ahead_ns));
                begin.start_unix_ns = begin.start_unix_ns.saturating_add_signed(ahead_ns.saturating_neg());
                read.digest = self.merged.add(&mut read.part, choice.has_moments, choice.has_blocks);
                self.parts.push(read);
            }
            Err(PartError::Header(HeaderError::Short)) => self.stillborn += 1,
            Err(error @ PartError::Header(HeaderError::Version(_))) => {
                self.damage.push(format!("{shown} cannot be read: {error}"))
            }
            Err(error) => {
                self.damage.push(format!("{shown} is damaged: {error}; restore it from a copy, or remove it"))
            }
        }
    }
}

/// One that is yet to be merged.
struct ReadFile {
    path: PathBuf,
    outcome: Result<RecordedPart, PartError>,
    has_chosen: bool,
}

impl ReadFile {
    fn of(path: &Path, filter: &Filter, progress: &ProgressBar) -> io::Result<Self> {
        let mut outcome = read_settled(path, progress)?;
        let has_chosen = outcome.as_mut().is_ok_and(|read| filter.apply(&mut read.part));
        Ok(Self { path: path.into(), outcome, has_chosen })
    }
}

/// In a window's directory.
pub const LABEL_FILE: &str = "label";

pub fn later_label(directory: &Path) -> Option<String> {
    parse_label(&fs::read_to_string(directory.join(LABEL_FILE)).ok()?).ok()
}

fn read_settled(path: &Path, progress: &ProgressBar) -> io::Result<Result<RecordedPart, PartError>> {
    let began = Instant::now();
    loop {
        let bytes = fs::read(path)?;
        let part = match Part::read_with(&bytes, |length| progress.inc(length as u64)) {
            Ok(part) => part,
            Err(error) => return Ok(Err(error)),
        };
        if matches!(part.ending, Some(Ending::Stopped | Ending::JobEnded))
            || part.begin.host != process::host()
        {
            return Ok(Ok(RecordedPart { part, digest: Digest::default(), is_being_written: false }));
        }
        let is_being_written = part.begin.writer.is_running();
        // A writer that has gone may have finished the file just after we read it.
        let is_closing = if is_being_written {
            !part.begin.process.is_running()
        } else {
            fs::metadata(path)?.len() != bytes.len() as u64
        };
        if !is_closing || began.elapsed() > CLOSING_PATIENCE {
            return Ok(Ok(RecordedPart { part, digest: Digest::default(), is_being_written }));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
