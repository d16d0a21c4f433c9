//! Writes windows one at a time to what `-o` names: a stream, a file for each, or a file that is replaced.

use std::ffi::OsString;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use perftap_common::recording::directory;

use super::exporter::{Layout, Position};
use super::format::Format;
use crate::analysis::Window;
use crate::support::console::{self, cannot_write};
use crate::support::failure::Failure;
use crate::support::files::{self, PRIVATE, PUBLIC};

/// These stand for a window's number, and for its start and its end in seconds since 1970.
const PLACEHOLDERS: [&str; 3] = ["{window}", "{start}", "{end}"];

/// What the argument of `-o` means for a format.
pub enum Destination {
    /// Standard output, or one file that gets all that is exported.
    Stream(PathBuf),
    /// A file that each window replaces.
    Replaced(PathBuf),
    /// A directory with a file for each session, which each window replaces.
    ReplacedIn(PathBuf),
    /// A path with placeholders, which gives each window a file.
    Pattern(PathBuf),
    /// A directory that gets a file for each window.
    Directory(PathBuf),
}

impl Destination {
    pub fn new(output: &Path, format: Format) -> Result<Self, Failure> {
        let (path, text) = (output.to_owned(), output.to_string_lossy());
        let is_latest_only = format.exporter().layout == Layout::LatestOnly;
        if text.contains(PLACEHOLDERS[0]) {
            return Ok(Self::Pattern(path));
        }
        if PLACEHOLDERS.iter().any(|placeholder| text.contains(placeholder)) {
            return Err(Failure::usage(
                "two windows can have the same time; add {window} to the name after -o",
            ));
        }
        if text == "-" {
            return Ok(Self::Stream(path));
        }
        if text.ends_with('/') || output.is_dir() {
            return Ok(if is_latest_only { Self::ReplacedIn(path) } else { Self::Directory(path) });
        }
        // A rename would put a regular file in the place of a pipe, or of `/dev/stdout`.
        let is_special = output.metadata().is_ok_and(|metadata| !metadata.is_file())
            || ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
                .iter()
                .any(|prefix| output.starts_with(prefix));
        Ok(if is_latest_only && !is_special { Self::Replaced(path) } else { Self::Stream(path) })
    }

    pub fn has_file_for_each_window(&self) -> bool {
        matches!(self, Self::Pattern(_) | Self::Directory(_))
    }
}

/// Writes windows in one format to one destination.
pub struct WindowWriter {
    format: Format,
    is_off_cpu: bool,
    destination: Destination,
    /// This is present for a stream.
    stream: Option<BufWriter<Box<dyn Write>>>,
    has_written: bool,
}

impl WindowWriter {
    /// Fails if the destination cannot be written. A window that would find that out may be hours away.
    pub fn open(format: Format, is_off_cpu: bool, destination: Destination) -> Result<Self> {
        console::ignore_sigpipe();
        let mut stream: Option<Box<dyn Write>> = None;
        match &destination {
            Destination::Stream(path) if path == Path::new("-") => stream = Some(Box::new(io::stdout())),
            Destination::Stream(path) => {
                stream = Some(Box::new(files::create_private(path).with_context(|| cannot_write(path))?));
            }
            Destination::Replaced(path) => check_directory(parent_of(path))?,
            Destination::ReplacedIn(path) | Destination::Directory(path) => create_directory(path)?,
            Destination::Pattern(path) => {
                let is_fixed =
                    |path: &&Path| !PLACEHOLDERS.iter().any(|name| path.to_string_lossy().contains(name));
                create_directory(path.ancestors().find(is_fixed).map_or(Path::new("."), non_empty))?;
            }
        }
        Ok(Self { format, is_off_cpu, destination, stream: stream.map(BufWriter::new), has_written: false })
    }

    /// Writes a window. The name of a file of its own goes to standard output once the file is whole. This breaks
    /// off if the reader of a pipe has gone.
    pub fn write(&mut self, window: &Window) -> Result<ControlFlow<()>> {
        let windows = std::slice::from_ref(window);
        let extension = self.format.exporter().extension;
        let path = match &self.destination {
            Destination::Stream(path) => {
                let position = if self.has_written { Position::Appended } else { Position::First };
                self.has_written = true;
                let out = self.stream.as_mut().expect("a stream is opened with its writer");
                let written = self.format.write_at(position, windows, self.is_off_cpu, out);
                return unless_reader_has_gone(written.and_then(|()| out.flush()), path);
            }
            // A link stays, and what it leads to is replaced.
            Destination::Replaced(path) => path.canonicalize().unwrap_or_else(|_| path.clone()),
            Destination::ReplacedIn(directory) => {
                directory.join(format!("perftap-{}.{extension}", window.session.replace('/', "_")))
            }
            Destination::Directory(path) => {
                directory::window_path(path, window.number).with_extension(extension)
            }
            Destination::Pattern(pattern) => fill_in(pattern, window),
        };
        self.replace(&path, windows).with_context(|| cannot_write(&path))?;
        if !self.destination.has_file_for_each_window() {
            return Ok(ControlFlow::Continue(()));
        }
        let line = [path.as_os_str().as_bytes(), b"\n"].concat();
        unless_reader_has_gone(io::stdout().write_all(&line), Path::new("-"))
    }

    fn replace(&self, path: &Path, windows: &[Window]) -> io::Result<()> {
        let mode = if self.format.exporter().layout == Layout::LatestOnly { PUBLIC } else { PRIVATE };
        fs::create_dir_all(parent_of(path))?;
        files::replace_with(path, mode, |file| {
            let mut out = BufWriter::new(file);
            self.format.write_at(Position::OwnFile, windows, self.is_off_cpu, &mut out)?;
            out.flush()
        })
    }
}

fn fill_in(pattern: &Path, window: &Window) -> PathBuf {
    let start_ns = window.start_unix_ns.unwrap_or(0);
    let end_ns = window.end_unix_ns().unwrap_or(start_ns);
    let values = [
        format!("{:04}", window.number.0),
        (start_ns / 1_000_000_000).to_string(),
        end_ns.div_ceil(1_000_000_000).to_string(),
    ];
    // A path need not be text, so the placeholders are replaced in its bytes.
    let (mut rest, mut filled) = (pattern.as_os_str().as_bytes(), Vec::new());
    while let Some((first, others)) = rest.split_first() {
        match PLACEHOLDERS.iter().position(|placeholder| rest.starts_with(placeholder.as_bytes())) {
            Some(index) => {
                filled.extend(values[index].as_bytes());
                rest = &rest[PLACEHOLDERS[index].len()..];
            }
            None => {
                filled.push(*first);
                rest = others;
            }
        }
    }
    OsString::from_vec(filled).into()
}

fn unless_reader_has_gone(written: io::Result<()>, path: &Path) -> Result<ControlFlow<()>> {
    match written {
        Ok(()) => Ok(ControlFlow::Continue(())),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(ControlFlow::Break(())),
        Err(error) => Err(error).context(cannot_write(path)),
    }
}

fn create_directory(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot create the directory {}", path.display()))?;
    check_directory(path)
}

fn check_directory(path: &Path) -> Result<()> {
    // The error of a temporary file would name a path that the user has never seen.
    let trial = tempfile::tempfile_in(path).map_err(|error| io::Error::from(error.kind()));
    trial.map(drop).with_context(|| format!("cannot write in the directory {}", path.display()))
}

fn parent_of(path: &Path) -> &Path {
    non_empty(path.parent().unwrap_or(path))
}

fn non_empty(path: &Path) -> &Path {
    if path.as_os_str().is_empty() { Path::new(".") } else { path }
}
