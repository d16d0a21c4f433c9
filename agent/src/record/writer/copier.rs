//! Copies the symbols of sampled modules into the recording, so that a window can be named after a
//! deploy has replaced its files. The bytes are only copied here; the controller makes the names.
//!
//! The control thread does the work, in steps that are short enough for it to answer commands in
//! between. Its time and I/O are already kept out of the job's figures.

use std::collections::VecDeque;
use std::fs::{DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use perftap_common::clock;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{Identity, Module};
use perftap_common::recording::{WindowNumber, copies};

use super::Output;
use super::extract::Extract;
use super::libraries::Libraries;
use super::lists::{self, Pruning};
use super::writing::{self, Writing};
use crate::code::modules::{open_if, paths_to};
use crate::kernel::Linux;
use crate::runtime::diagnostics::note;
use crate::unwind::image::{Image, Source};

/// A step copies this much, which takes a few milliseconds. Opening a file counts as `FILE_BYTES`.
const STEP_BYTES: u64 = 4 << 20;
const FILE_BYTES: u64 = 128 << 10;
/// On a slow file system a step ends after this long, however little it has done.
const STEP_TIMEOUT_NS: u64 = 50_000_000;
/// The job's `exit` or `exec` waits while this much more is copied. The timeout is for a slow disk or
/// an overloaded machine.
const FINISH_BYTES: u64 = 128 << 20;
const FINISH_TIMEOUT_NS: u64 = 1_000_000_000;
/// We look again after this long at a copy that another agent is writing, since that one may die.
const RETRY_DELAY_NS: u64 = 1_000_000_000;

/// An agent copies no more than this for one window.
const MOST_BYTES_A_WINDOW: u64 = 1 << 30;
const MOST_QUEUED: usize = 4096;
/// Modules further back in the queue are opened again when their turn comes.
const MOST_QUEUED_FILES: usize = 32;

/// A module that has no copy yet.
struct Queued {
    module: Module,
    /// Where its copy goes.
    path: PathBuf,
    file: Option<Arc<File>>,
    due_ns: u64,
}

#[derive(Default)]
// RENAME: ModuleCopier
pub struct Copier {
    libraries: Libraries,
    /// The session's last window when they were last checked; `None` until they first have been.
    libraries_as_of: Option<Option<WindowNumber>>,
    /// In the order in which they are due.
    queue: VecDeque<Queued>,
    writing: Option<Writing>,
    pruning: Option<Pruning>,
    /// The latest window and its recording, and how much has been copied since it was first seen.
    window: Option<(PathBuf, WindowNumber)>,
    bytes_copied: u64,
    /// Only a new copy makes the directory grow, so unused ones are looked for after a window's first.
    wants_pruning: bool,
    has_pruned: bool,
}

impl Copier {
    /// Keeps within reach the libraries that the program of `pid` is linked with. An outside agent's
    /// process may become another program, so that is checked once for each `last_window`.
    pub fn hold_libraries(&mut self, pid: Pid, last_window: Option<WindowNumber>) {
        if self.libraries_as_of.replace(last_window) != Some(last_window) {
            self.libraries.hold(&Linux, pid);
        }
    }

    /// Lists the modules that are new in `output`, and queues those that have no copy. `open_file`
    /// gives the descriptor that the collector has for one.
    pub fn add(&mut self, output: &mut Output, open_file: impl Fn(&Module) -> Option<Arc<File>>) {
        if output.modules_told == output.modules.len() {
            return;
        }
        let new = output.modules[output.modules_told..].iter();
        let new: Vec<(&Module, String)> = new
            .filter(|module| module.path.starts_with(b"/"))
            .filter_map(|module| Some((module, copies::file_name(&module.identity)?)))
            .collect();
        // A copy is listed before it is looked for, so that no other agent takes it for unused.
        if !new.is_empty()
            && let Err(error) = lists::add(&output.list_path(), new.iter().map(|(_, name)| name.as_str()))
        {
            return note!(Debug, "cannot list the window's modules, and will try again: {error}");
        }
        let window = Some((output.directory.clone(), output.window));
        if self.window != window {
            (self.window, self.bytes_copied, self.has_pruned) = (window, 0, false);
        }
        for (module, name) in new {
            let path = copies::directory(&output.directory).join(name);
            let is_queued = self.queue.iter().any(|queued| queued.path == path);
            if !is_queued && self.queue.len() < MOST_QUEUED && !writing::exists(&path) {
                let file = (self.queue.len() < MOST_QUEUED_FILES).then(|| open_file(module)).flatten();
                let at = self.queue.partition_point(|queued| queued.due_ns == 0);
                self.queue.insert(at, Queued { module: module.clone(), path, file, due_ns: 0 });
            }
        }
        output.modules_told = output.modules.len();
    }

    /// When there is next something to do.
    pub fn due_ns(&self) -> Option<u64> {
        let is_busy = self.writing.is_some() || self.pruning.is_some() || self.wants_pruning;
        if is_busy { Some(0) } else { self.queue.front().map(|queued| queued.due_ns) }
    }

    /// Does a few milliseconds of the work that is due.
    pub fn step(&mut self) {
        self.work(STEP_BYTES, STEP_TIMEOUT_NS);
    }

    /// Does as much as the job can be kept waiting for. A copy that is then half written is given up.
    pub fn finish(&mut self) {
        self.work(FINISH_BYTES, FINISH_TIMEOUT_NS);
        if let Some(writing) = self.writing.take() {
            note!(Warn, "there was no time left to write {}", writing.path.display());
        }
    }

    fn work(&mut self, mut bytes: u64, timeout_ns: u64) {
        if self.due_ns().is_none() {
            return;
        }
        let began_ns = clock::monotonic_ns();
        while bytes > 0
            && self.due_ns().is_some_and(|due_ns| due_ns <= began_ns)
            && clock::monotonic_ns() < began_ns + timeout_ns
        {
            let spent = if let Some(writing) = self.writing.take() {
                self.write(writing)
            } else if self.queue.front().is_some_and(|queued| queued.due_ns <= began_ns)
                && let Some(queued) = self.queue.pop_front()
            {
                self.begin(queued);
                FILE_BYTES
            } else {
                self.prune();
                FILE_BYTES
            };
            bytes = bytes.saturating_sub(spent);
        }
    }

    /// Returns how many bytes it has copied.
    fn write(&mut self, mut writing: Writing) -> u64 {
        const BETWEEN_CLOCK_READS: u64 = STEP_BYTES / 4;
        let mut left = BETWEEN_CLOCK_READS;
        match writing.advance(&mut left) {
            Ok(true) => self.wants_pruning |= !self.has_pruned,
            Ok(false) => self.writing = Some(writing),
            Err(error) => note!(Warn, "cannot write {}: {error}", writing.path.display()),
        }
        BETWEEN_CLOCK_READS - left
    }

    fn begin(&mut self, mut queued: Queued) {
        if writing::exists(&queued.path) {
            return;
        }
        match self.try_to_begin(&queued) {
            Ok(Some(writing)) => self.writing = Some(writing),
            Ok(None) => {
                queued.due_ns = clock::monotonic_ns() + RETRY_DELAY_NS;
                self.queue.push_back(queued);
            }
            Err(error) => {
                note!(Warn, "cannot copy the symbols of {}: {error}", queued.module.path.escape_ascii());
            }
        }
    }

    fn try_to_begin(&mut self, queued: &Queued) -> io::Result<Option<Writing>> {
        let (file, metadata, image) =
            self.open(queued).ok_or_else(|| io::Error::other("its file has gone"))?;
        let extract = Extract::of(&image).map_err(io::Error::other)?;
        let total = self.bytes_copied + extract.length;
        if total > MOST_BYTES_A_WINDOW {
            return Err(io::Error::other("the window's other modules have taken all the room"));
        }
        create_directory(queued.path.parent().unwrap_or(&queued.path))?;
        let writing = Writing::begin(&queued.path, file, metadata, extract)?;
        if writing.is_some() {
            self.bytes_copied = total;
        }
        Ok(writing)
    }

    /// Finds the very file that was sampled.
    fn open(&self, Queued { module, file, .. }: &Queued) -> Option<(Arc<File>, Metadata, Image)> {
        let held = file.clone().into_iter().chain(self.libraries.file(&module.path));
        let program = PathBuf::from(format!("/proc/{}/exe", module.seen_in));
        let paths = paths_to(module.seen_in, &module.path).into_iter().chain([program]);
        let reopened = paths.filter_map(|path| Some(Arc::new(open_if(path, |_| true)?.0)));
        held.chain(reopened).find_map(|file| {
            let metadata = file.metadata().ok()?;
            let image = Image::without_index(Source::File(Arc::clone(&file)))?;
            is_module(&module.identity, &image, &metadata).then_some((file, metadata, image))
        })
    }

    fn prune(&mut self) {
        (self.wants_pruning, self.has_pruned) = (false, true);
        let outcome = match (self.pruning.take(), &self.window) {
            (Some(mut pruning), _) => pruning.advance().map(|is_done| (!is_done).then_some(pruning)),
            (None, Some((output, _))) => Pruning::begin(output).map(Some),
            (None, None) => Ok(None),
        };
        match outcome {
            Ok(pruning) => self.pruning = pruning,
            Err(error) => note!(Warn, "cannot remove unused copies of modules: {error}"),
        }
    }
}

fn is_module(identity: &Identity, image: &Image, metadata: &Metadata) -> bool {
    match *identity {
        Identity::BuildId(ref id) => image.build_id().as_ref() == Some(id),
        // Removal has changed the ctime since. A write before that would have changed the mtime.
        Identity::File { inode, size, changed_unix_ns } if metadata.nlink() == 0 => {
            let written =
                metadata.modified().ok().and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok());
            (metadata.ino(), metadata.len()) == (inode, size)
                && written.is_some_and(|written| clock::nanos(written) <= changed_unix_ns)
        }
        _ => Identity::of_file(metadata) == *identity,
    }
}

/// Makes no parents, so that a recording which has been removed stays so.
fn create_directory(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        // A link in its place would lead the agent out of its session's directory.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists && path.symlink_metadata()?.is_dir() => {
            Ok(())
        }
        outcome => outcome,
    }
}
