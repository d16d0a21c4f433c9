//! Standard output, which is for results, and standard error, which is for everything else.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::{AsRawFd, IntoRawFd};

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::output::text::terminal;

/// False in a program that uses us as a library.
static SHOWS_PROGRESS: AtomicBool = AtomicBool::new(false);

pub fn prepare() {
    SHOWS_PROGRESS.store(true, Ordering::Relaxed);
    // A closed standard descriptor would go to the next file we open, and our messages into that.
    // These close again at `exec`.
    while let Some(filler) = std::fs::File::open("/dev/null").ok().filter(|file| file.as_raw_fd() <= 2) {
        let _ = filler.into_raw_fd();
    }
    env_logger::Builder::from_env(env_logger::Env::new().filter("PERFTAP_VERBOSE")).init();
}

/// Says something that is no result.
pub fn tell(message: &str) {
    // With standard error gone there is nobody to tell.
    let _ = writeln!(io::stderr(), "perftap: {}", terminal::printable(message));
}

/// From now on a write to a reader that has gone fails, and does not end us. No job may be launched after this.
pub fn survive_closed_pipes() {
    // SAFETY: ignoring a signal installs no code.
    let _ = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
}

/// Writes a result. A reader that has seen enough and gone is no error.
pub fn emit(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    survive_closed_pipes();
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

/// To a file that only this user can read, or with `-` to standard output.
pub fn emit_to(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    if path == Path::new("-") {
        return emit(write);
    }
    let file = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    let written = file.map(BufWriter::new).and_then(|mut out| write(&mut out).and_then(|()| out.flush()));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Tells whether Ctrl-C has been pressed. A second one ends us.
pub fn watch_for_interrupt() -> io::Result<impl Fn() -> bool> {
    watch_for(&[libc::SIGINT])
}

pub fn watch_for(signals: &[libc::c_int]) -> io::Result<impl Fn() -> bool + use<>> {
    let has_come = Arc::new(AtomicBool::new(false));
    for signal in signals {
        // One hang-up can bring two of these, the shell's and the kernel's.
        if *signal != libc::SIGHUP {
            signal_hook::flag::register_conditional_default(*signal, Arc::clone(&has_come))?;
        }
        signal_hook::flag::register(*signal, Arc::clone(&has_come))?;
    }
    Ok(move || has_come.load(Ordering::Relaxed))
}

pub fn hide_progress() {
    SHOWS_PROGRESS.store(false, Ordering::Relaxed);
}

pub fn emit_json(value: &serde_json::Value) -> anyhow::Result<()> {
    emit(|out| writeln!(out, "{value:#}"))
}

pub fn emit_text(text: &str) -> anyhow::Result<()> {
    emit(|out| out.write_all(text.as_bytes()))
}

/// A bar for reading many bytes, on the command's terminal. It goes when it is dropped.
pub fn progress(bytes: impl FnOnce() -> u64) -> ProgressBar {
    const QUICK_BYTES: u64 = 16 << 20;
    let is_seen = SHOWS_PROGRESS.load(Ordering::Relaxed) && io::stderr().is_terminal();
    let Some(bytes) = is_seen.then(bytes).filter(|bytes| *bytes > QUICK_BYTES) else {
        return ProgressBar::hidden();
    };
    let style = ProgressStyle::with_template("{msg:8} {wide_bar} {percent:>3}%")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(bytes).with_style(style).with_message("reading").with_finish(ProgressFinish::AndClear)
}

pub fn style() -> terminal::Style {
    let is_unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    let is_dumb = std::env::var_os("TERM").is_some_and(|terminal| terminal == "dumb");
    terminal::Style { colour: io::stdout().is_terminal() && !is_unwanted && !is_dumb }
}
