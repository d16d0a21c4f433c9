//! Writes to the standard streams: results to standard output, and notices to standard error.
//!
//! A notice is any message that is not a result, such as a warning. In a program that uses this crate as a
//! library, notices go to the `log` crate instead, and no progress bar is drawn.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nix::sys::signal::{SigHandler, Signal, signal};

use super::files;
use super::terminal::printable;

/// Fewer bytes than this are read too quickly for a progress bar to be of use.
const MIN_PROGRESS_BYTES: u64 = 16 << 20;

/// Whether this process is the `perftap` command, and so may write to its standard error.
static IS_COMMAND: AtomicBool = AtomicBool::new(false);
static SHOWS_PROGRESS: AtomicBool = AtomicBool::new(false);
/// The notices that wait for [`release_notices`], or `None` while notices are written at once.
static HELD_NOTICES: Mutex<Option<Vec<String>>> = Mutex::new(None);

/// Takes the standard streams over for the `perftap` command.
pub fn init_for_command() {
    IS_COMMAND.store(true, Ordering::Relaxed);
    SHOWS_PROGRESS.store(true, Ordering::Relaxed);
    // The next file opened would take the number of a closed standard descriptor, and messages would
    // be written into that file. These placeholders close at `exec`, so a job inherits none of them.
    while let Ok(placeholder) = File::open("/dev/null")
        && placeholder.as_raw_fd() <= libc::STDERR_FILENO
    {
        let _ = placeholder.into_raw_fd();
    }
    env_logger::Builder::from_env(env_logger::Env::new().filter("PERFTAP_VERBOSE")).init();
}

/// Gives the user a notice.
pub fn tell(notice: &str) {
    if let Ok(Some(held)) = HELD_NOTICES.lock().as_deref_mut() {
        held.push(notice.into());
    } else if IS_COMMAND.load(Ordering::Relaxed) {
        // If standard error is closed, there is nowhere to report that.
        let _ = writeln!(io::stderr(), "perftap: {}", printable(notice));
    } else {
        log::warn!("{notice}");
    }
}

/// Keeps notices back, for a verb that draws on the whole terminal.
pub fn hold_notices() {
    if let Ok(mut held) = HELD_NOTICES.lock() {
        *held = Some(Vec::new());
    }
}

/// Gives the notices that were kept back, and later ones at once.
pub fn release_notices() {
    let held = HELD_NOTICES.lock().ok().and_then(|mut held| held.take());
    for notice in held.unwrap_or_default() {
        tell(&notice);
    }
}

/// Ignores SIGPIPE, so that a write to a closed pipe fails instead of killing this process.
///
/// No job may be launched afterwards, since it would inherit the ignored signal.
pub fn ignore_sigpipe() {
    // SAFETY: Ignoring a signal installs no handler.
    let _ = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
}

/// Writes a result to standard output. It is not an error if the reader has closed the pipe, as `head` does.
pub fn emit(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    ignore_sigpipe();
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.with_context(|| cannot_write(Path::new("-"))),
    }
}

/// Writes a result to a file that only this user can read, or to standard output if `path` is `-`.
pub fn emit_to(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    if path == Path::new("-") {
        return emit(write);
    }
    let mut out = BufWriter::new(files::create_private(path).with_context(|| cannot_write(path))?);
    write(&mut out).and_then(|()| out.flush()).with_context(|| cannot_write(path))
}

/// Returns the beginning of the error for a result that cannot be written to `path`, which may be `-`.
pub fn cannot_write(path: &Path) -> String {
    if path == Path::new("-") {
        "cannot write to standard output".into()
    } else {
        format!("cannot write {}", path.display())
    }
}

/// Writes `value` to standard output as indented JSON.
pub fn emit_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    emit(|out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        writeln!(out)
    })
}

/// Writes `text` to standard output.
pub fn emit_text(text: &str) -> anyhow::Result<()> {
    emit(|out| out.write_all(text.as_bytes()))
}

/// Turns progress bars off, for a verb that reads recordings repeatedly.
pub fn hide_progress() {
    SHOWS_PROGRESS.store(false, Ordering::Relaxed);
}

fn shows_progress() -> bool {
    SHOWS_PROGRESS.load(Ordering::Relaxed) && io::stderr().is_terminal()
}

/// Returns a progress bar for reading `total_bytes`, which is erased when it is dropped.
///
/// The bar is hidden unless the command's standard error is a terminal, and only then is `total_bytes`
/// called.
pub fn progress(total_bytes: impl FnOnce() -> u64) -> ProgressBar {
    if !shows_progress() {
        return ProgressBar::hidden();
    }
    let bytes = total_bytes();
    if bytes <= MIN_PROGRESS_BYTES {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{msg:8} {wide_bar} {percent:>3}%")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(bytes).with_style(style).with_message("reading").with_finish(ProgressFinish::AndClear)
}

/// Returns a line that shows the bytes and the time of downloads, if the command's standard error is a terminal.
pub fn download_progress() -> ProgressBar {
    if !shows_progress() {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("downloading debug files: {bytes} in {elapsed}")
        .unwrap_or_else(|_| ProgressStyle::default_spinner());
    let progress = ProgressBar::no_length().with_style(style);
    progress.enable_steady_tick(Duration::from_millis(200));
    progress
}
