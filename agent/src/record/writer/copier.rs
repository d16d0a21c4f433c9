//! Copies the symbols of sampled modules into the recording, so that a window can be named after a
//! deploy has replaced its files. The agent only copies bytes. The controller turns them into names.
//!
//! The control thread does the work, in steps that are short enough for it to answer commands in
//! between. Its time and I/O are already kept out of the job's counts.

use std::collections::VecDeque;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use perftap_common::clock;
use perftap_common::process::Pid;
use perftap_common::recording::frame::Module;
use perftap_common::recording::{WindowNumber, copies};

use super::copy_writer::{self, CopyWriter};
use super::extract::Extract;
use super::libraries::Libraries;
use super::lists::{self, Pruning};
use super::window_file::WindowFileWriter;
use crate::code::held_file::HeldFile;
use crate::code::module_files::{open_if, paths_to};
use crate::kernel::Linux;
use crate::runtime::diagnostics::note;

/// A step copies this much, which takes a few milliseconds.
const STEP_BYTES: u64 = 4 << 20;
/// Opening a file, or reading one window's lists, counts as copying this much.
const FILE_COST_BYTES: u64 = 128 << 10;
/// On a slow file system a step ends after this long, however little it has done.
const STEP_TIMEOUT_NS: u64 = 50_000_000;
/// The job's `exit` or `exec` waits while this much more is copied. The timeout is for a slow disk or
/// an overloaded machine.
const FINISH_BYTES: u64 = 128 << 20;
const FINISH_TIMEOUT_NS: u64 = 1_000_000_000;
/// A copy that another agent is writing is checked again after this long, since that agent may die.
const RETRY_DELAY_NS: u64 = 1_000_000_000;

/// An agent copies no more than this for one window.
const MAX_BYTES_PER_WINDOW: u64 = 1 << 30;
const MAX_QUEUED: usize = 4096;
/// Only this many queued modules keep their file open, which is as many as a collector has open anyway. The
/// others are opened again when their turn comes.
const MAX_QUEUED_FILES: usize = 128;

/// A module that has no copy yet.
struct QueuedModule {
    module: Module,
    /// The path of the copy.
    path: PathBuf,
    /// The module's file, if the collector had it open.
    file: Option<HeldFile>,
    /// The time of the next attempt on the monotonic clock, or 0 for the first.
    due_ns: u64,
}

/// A check of the program's libraries, which is made once for each window.
#[derive(PartialEq, Eq)]
struct LibraryCheck {
    last_window: Option<WindowNumber>,
}

/// A window of some recording.
#[derive(PartialEq, Eq)]
struct WindowKey {
    directory: PathBuf,
    window: WindowNumber,
}

/// The queue of modules to copy, and the copy that is under way.
#[derive(Default)]
pub struct ModuleCopier {
    libraries: Libraries,
    last_library_check: Option<LibraryCheck>,
    /// The modules in the order in which they are due.
    queue: VecDeque<QueuedModule>,
    current_copy: Option<CopyWriter>,
    pruning: Option<Pruning>,
    latest_window: Option<WindowKey>,
    /// How much has been copied since the latest window was first seen.
    bytes_copied: u64,
    /// Only a new copy makes the directory grow, so unused copies are removed once after a window's first.
    wants_pruning: bool,
    has_pruned: bool,
}

impl ModuleCopier {
    /// Holds open the libraries that the program of `pid` is linked with. The process of an outside agent
    /// may `exec` another program, so that is checked once for each `last_window`.
    pub fn hold_libraries(&mut self, pid: Pid, last_window: Option<WindowNumber>) {
        let check = Some(LibraryCheck { last_window });
        if self.last_library_check != check {
            self.last_library_check = check;
            self.libraries.hold(&Linux, pid);
        }
    }

    /// Lists the modules that are new in `output`, and queues those that have no copy. `open_file`
    /// returns a module's file if the collector has it open.
    pub(in crate::record) fn queue_new_modules(
        &mut self,
        output: &mut WindowFileWriter,
        open_file: impl Fn(&Module) -> Option<HeldFile>,
    ) {
        if output.new_modules().is_empty() {
            return;
        }
        let new = output.new_modules().iter();
        let new: Vec<(&Module, String)> = new
            .filter(|module| module.path.starts_with(b"/"))
            .filter_map(|module| Some((module, copies::file_name(&module.identity)?)))
            .collect();
        // A copy is listed before it is looked for, so that no other agent removes it as unused in between.
        if !new.is_empty()
            && let Err(error) = lists::add(&output.list_path(), new.iter().map(|(_, name)| name.as_str()))
        {
            return note!(Debug, "cannot list the window's modules, and will try again: {error}");
        }
        let window = Some(WindowKey { directory: output.directory.clone(), window: output.window });
        if self.latest_window != window {
            self.latest_window = window;
            self.bytes_copied = 0;
            self.has_pruned = false;
        }
        for (module, name) in new {
            let path = copies::directory(&output.directory).join(name);
            let is_queued = self.queue.iter().any(|queued| queued.path == path);
            if !is_queued && self.queue.len() < MAX_QUEUED && !copy_writer::exists(&path) {
                let file = if self.queue.len() < MAX_QUEUED_FILES { open_file(module) } else { None };
                let at = self.queue.partition_point(|queued| queued.due_ns == 0);
                self.queue.insert(at, QueuedModule { module: module.clone(), path, file, due_ns: 0 });
            }
        }
        output.mark_modules_queued();
    }

    /// Returns when there is next something to do, on the monotonic clock.
    pub fn due_ns(&self) -> Option<u64> {
        let is_busy = self.current_copy.is_some() || self.pruning.is_some() || self.wants_pruning;
        if is_busy { Some(0) } else { self.queue.front().map(|queued| queued.due_ns) }
    }

    /// Does a few milliseconds of the work that is due.
    pub fn step(&mut self) {
        self.work(STEP_BYTES, STEP_TIMEOUT_NS);
    }

    /// Does as much as the job can be kept waiting for. A copy that is then half written is given up.
    pub fn finish(&mut self) {
        self.work(FINISH_BYTES, FINISH_TIMEOUT_NS);
        if let Some(copy) = self.current_copy.take() {
            note!(Warn, "there was no time left to write {}", copy.path.display());
        }
    }

    /// Works until `bytes` have been copied, the timeout has passed, or nothing more is due.
    fn work(&mut self, mut bytes: u64, timeout_ns: u64) {
        if self.due_ns().is_none() {
            return;
        }
        let began_ns = clock::monotonic_ns();
        while bytes > 0
            && self.due_ns().is_some_and(|due_ns| due_ns <= began_ns)
            && clock::monotonic_ns() < began_ns + timeout_ns
        {
            let spent = if let Some(copy) = self.current_copy.take() {
                self.write(copy)
            } else if self.queue.front().is_some_and(|queued| queued.due_ns <= began_ns)
                && let Some(queued) = self.queue.pop_front()
            {
                self.begin(queued);
                FILE_COST_BYTES
            } else {
                self.prune();
                FILE_COST_BYTES
            };
            bytes = bytes.saturating_sub(spent);
        }
    }

    /// Continues a copy for a short while. Returns how many bytes it has copied.
    fn write(&mut self, mut copy: CopyWriter) -> u64 {
        const BYTES_BETWEEN_CLOCK_READS: u64 = STEP_BYTES / 4;
        let mut left = BYTES_BETWEEN_CLOCK_READS;
        match copy.advance(&mut left) {
            Ok(true) => self.wants_pruning |= !self.has_pruned,
            Ok(false) => self.current_copy = Some(copy),
            Err(error) => note!(Warn, "cannot write {}: {error}", copy.path.display()),
        }
        BYTES_BETWEEN_CLOCK_READS - left
    }

    /// Begins a copy, or queues it again if another agent is writing it.
    fn begin(&mut self, mut queued: QueuedModule) {
        if copy_writer::exists(&queued.path) {
            return;
        }
        match self.try_to_begin(&queued) {
            Ok(Some(copy)) => self.current_copy = Some(copy),
            Ok(None) => {
                queued.due_ns = clock::monotonic_ns() + RETRY_DELAY_NS;
                self.queue.push_back(queued);
            }
            Err(error) => {
                note!(Warn, "cannot copy the symbols of {}: {error}", queued.module.path.escape_ascii());
            }
        }
    }

    /// Returns `None` if another agent is writing the copy.
    fn try_to_begin(&mut self, queued: &QueuedModule) -> io::Result<Option<CopyWriter>> {
        let gone = || io::Error::other("its file has gone");
        let source = self.open(queued).ok_or_else(gone)?;
        let image = source.image().ok_or_else(gone)?;
        let extract = Extract::of(&image).map_err(io::Error::other)?;
        let total = self.bytes_copied + extract.length;
        if total > MAX_BYTES_PER_WINDOW {
            return Err(io::Error::other("the window's other modules have taken all the room"));
        }
        create_directory(queued.path.parent().unwrap_or(&queued.path))?;
        let copy = CopyWriter::begin(&queued.path, source, extract)?;
        if copy.is_some() {
            self.bytes_copied = total;
        }
        Ok(copy)
    }

    /// Opens the very file that was sampled, which its path may no longer name.
    fn open(&self, QueuedModule { module, file, .. }: &QueuedModule) -> Option<HeldFile> {
        if let Some(held) = file.as_ref().filter(|held| held.is_intact()) {
            return Some(held.clone());
        }
        let program = PathBuf::from(format!("/proc/{}/exe", module.seen_in));
        let paths = paths_to(module.seen_in, &module.path).into_iter().chain([program]);
        let reopened = paths.filter_map(|path| Some(Arc::new(open_if(path, |_| true)?.0)));
        self.libraries.file(&module.path).into_iter().chain(reopened).find_map(|file: Arc<File>| {
            let metadata = file.metadata().ok()?;
            HeldFile::identify(file, &metadata).filter(|held| held.identity == module.identity)
        })
    }

    /// Takes one step in removing the copies that no window uses.
    fn prune(&mut self) {
        self.wants_pruning = false;
        self.has_pruned = true;
        let outcome = match (self.pruning.take(), &self.latest_window) {
            (Some(mut pruning), _) => pruning.advance().map(|is_done| (!is_done).then_some(pruning)),
            (None, Some(window)) => Pruning::begin(&window.directory).map(Some),
            (None, None) => Ok(None),
        };
        match outcome {
            Ok(pruning) => self.pruning = pruning,
            Err(error) => note!(Warn, "cannot remove unused copies of modules: {error}"),
        }
    }
}

/// Creates a directory but not its parents, so that a recording which has been removed stays removed.
fn create_directory(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        // A link in its place would lead the agent out of its session's directory.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists && path.symlink_metadata()?.is_dir() => {
            Ok(())
        }
        outcome => outcome,
    }
}
