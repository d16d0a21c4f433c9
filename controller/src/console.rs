//! Standard output, which is for results, and standard error, which is for everything else.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::{AsRawFd, IntoRawFd};

use anyhow::Context;
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::render::text;

pub fn prepare() {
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
    let _ = writeln!(io::stderr(), "perftap: {}", text::printable(message));
}

/// Writes a result. A reader that has seen enough and gone is no error.
pub fn emit(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    // SAFETY: ignoring a signal installs no code. No job is launched after a result is written.
    let _ = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

pub fn emit_json(value: &serde_json::Value) -> anyhow::Result<()> {
    emit(|out| writeln!(out, "{value:#}"))
}

pub fn emit_text(text: &str) -> anyhow::Result<()> {
    emit(|out| out.write_all(text.as_bytes()))
}

pub fn style() -> text::Style {
    let is_unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    let is_dumb = std::env::var_os("TERM").is_some_and(|terminal| terminal == "dumb");
    text::Style { colour: io::stdout().is_terminal() && !is_unwanted && !is_dumb }
}
