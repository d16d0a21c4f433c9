//! Reads the files of one window, and finds out whether each is still being written.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use perftap_common::clock;
use perftap_common::control::{Session, parse_label};
use perftap_common::process::{self, ProcessId};
use perftap_common::recording::codec::{Flaw, HeaderError};
use perftap_common::recording::frame::{Begin, Ending};
use perftap_common::recording::part::{Part, PartError};
use perftap_common::recording::{WindowNumber, directory};
use rayon::prelude::*;

use super::filter::Filter;
use super::merge::{Digest, Merged};
use crate::support::files;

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
    /// What is wrong with files that the window is whole without.
    pub warnings: Vec<String>,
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
    /// Fails only if the window has been removed. What cannot be read of it is in `damage`.
    pub fn read(
        output: &Path,
        number: WindowNumber,
        choice: &Choice,
        progress: &ProgressBar,
    ) -> io::Result<Self> {
        let directory = directory::window_path(output, number);
        let mut recorded = Self {
            number,
            label: None,
            warnings: Vec::new(),
            directory,
            parts: Vec::new(),
            merged: Merged::default(),
            damage: Vec::new(),
            stillborn: 0,
            has_chosen: false,
        };
        let mut paths = match directory::parts(output, number) {
            Ok(paths) => paths,
            Err(error) if is_removed(&recorded.directory, &error) => return Err(error),
            Err(error) => {
                recorded.damage.push(unreadable(&recorded.directory, &error));
                recorded.merged.finish();
                return Ok(recorded);
            }
        };
        match later_label(&recorded.directory) {
            Ok(label) => recorded.label = label,
            Err(error) => recorded.warnings.push(unreadable(&recorded.directory.join(LABEL_FILE), &error)),
        }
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
        let outcome = match file.outcome {
            Ok(outcome) => outcome,
            Err(error) => return self.damage.push(unreadable(&file.path, &error)),
        };
        match outcome {
            Ok(mut read) => {
                if let Some(Flaw::Damaged { offset }) = read.part.flaw {
                    self.damage.push(format!("{shown} is damaged at byte {offset}, so only what comes before is shown; restore it from a copy"));
                }
                let (begin, ahead_ns) =
                    (&mut read.part.begin, read.part.clock.map_or(0, |clock| clock.ahead_ns));
                begin.start_unix_ns = begin.start_unix_ns.saturating_add_signed(ahead_ns.saturating_neg());
                read.digest = self.merged.add_chosen(
                    &mut read.part,
                    &choice.filter,
                    choice.has_moments,
                    choice.has_blocks,
                );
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
    outcome: io::Result<Result<RecordedPart, PartError>>,
    has_chosen: bool,
}

impl ReadFile {
    fn of(path: &Path, filter: &Filter, progress: &ProgressBar) -> io::Result<Self> {
        let outcome = match read_settled(path, progress) {
            Err(error) if is_removed(path, &error) => return Err(error),
            outcome => outcome,
        };
        let has_chosen = outcome.iter().flatten().any(|read| filter.matches(&read.part));
        Ok(Self { path: path.into(), outcome, has_chosen })
    }
}

/// In a window's directory.
pub const LABEL_FILE: &str = "label";

pub fn later_label(directory: &Path) -> io::Result<Option<String>> {
    /// This is more than any label has, so a longer file is refused as one.
    const MOST_BYTES: u64 = 4096;
    let path = directory.join(LABEL_FILE);
    let text = match files::open_regular(&path) {
        Err(error) if is_removed(&path, &error) => return Ok(None),
        file => io::read_to_string(file?.take(MOST_BYTES))?,
    };
    parse_label(&text).map(Some).map_err(|_| io::Error::other("it holds no label"))
}

/// A link that leads nowhere is not found either, but it is still there.
pub fn is_removed(path: &Path, error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound && !path.is_symlink()
}

pub fn unreadable(path: &Path, error: &io::Error) -> String {
    let remedy = match error.kind() {
        io::ErrorKind::PermissionDenied => "a recording is private to the user who made it",
        _ => "restore it from a copy, or remove it",
    };
    format!("{} cannot be read: {error}; {remedy}", path.display())
}

fn read_settled(path: &Path, progress: &ProgressBar) -> io::Result<Result<RecordedPart, PartError>> {
    let began = Instant::now();
    loop {
        let file = files::read_framed(path)?;
        let part = match Part::read_with(&file.bytes, |length| progress.inc(length as u64)) {
            Ok(part) => Part { flaw: part.flaw.or(file.cut_at), ..part },
            Err(error) => return Ok(Err(error)),
        };
        if matches!(part.ending, Some(Ending::Stopped | Ending::JobEnded | Ending::Aborted))
            || part.begin.host != process::host()
        {
            return Ok(Ok(RecordedPart { part, digest: Digest::default(), is_being_written: false }));
        }
        let is_being_written = part.begin.writer.is_running();
        // A writer that has gone may have finished the file just after we read it.
        let is_closing = if is_being_written {
            !part.begin.process.is_running() && !has_survivor(&part.begin)
        } else {
            fs::metadata(path)?.len() != file.file_length
        };
        if !is_closing || began.elapsed() > CLOSING_PATIENCE {
            return Ok(Ok(RecordedPart { part, digest: Digest::default(), is_being_written }));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Returns whether the job goes on after its first process, as a daemon does.
fn has_survivor(begin: &Begin) -> bool {
    // A helper such as Python's resource tracker outlives its job by a moment, and is waited for.
    let age_ns = clock::unix_ns().saturating_sub(begin.start_unix_ns);
    if begin.joined_late && age_ns < clock::nanos(CLOSING_PATIENCE) {
        return false;
    }
    let mut slots =
        Session::all_live().into_iter().flat_map(|session| session.members).map(|member| member.slot);
    slots.any(|slot| slot.process == begin.process && slot.survivor.is_some_and(ProcessId::is_running))
}
