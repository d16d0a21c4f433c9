//! Output plugins, as `include/perftap_plugin.h` declares them.

use std::ffi::{CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::support::console;

const MAJOR: u32 = 1;
const MINOR: u32 = 0;
const WRONG_VERSION: c_int = -1;
const BATCH: usize = 1024;

const INITIALIZE: &str = "perftap_plugin_initialize";
const WRITE_RECORDS: &str = "perftap_plugin_write_records";
const WRITE_RECORD: &str = "perftap_plugin_write_record";
const FINALIZE: &str = "perftap_plugin_finalize";

#[derive(Clone, Copy, Default)]
#[repr(u32)]
pub(super) enum Kind {
    #[default]
    Begin = 1,
    Sample,
    Interval,
    Counter,
    Region,
    Warning,
    End,
}

#[repr(C)]
struct Raw {
    size: u32,
    kind: Kind,
    window: u32,
    pid: u32,
    tid: u32,
    rank: i32,
    time_unix_ns: u64,
    duration_ns: u64,
    value: u64,
    /// The host, the name and the reason.
    texts: [*const c_char; 3],
    frames: *const *const c_char,
    frame_count: usize,
}

pub(super) type Text = Rc<CString>;

pub(super) fn text(text: &str) -> Text {
    Rc::new(CString::new(text.replace('\0', "\\0")).unwrap_or_default())
}

#[derive(Clone, Default)]
pub(super) struct Record {
    pub kind: Kind,
    pub window: u32,
    pub task: (u32, u32),
    pub rank: Option<u32>,
    pub time_unix_ns: u64,
    pub duration_ns: u64,
    pub value: u64,
    pub host: Option<Text>,
    pub name: Option<Text>,
    pub why: Option<Text>,
    pub frames: Vec<Text>,
}

impl Record {
    fn raw(&self, frames: &[*const c_char]) -> Raw {
        Raw {
            size: size_of::<Raw>() as u32,
            kind: self.kind,
            window: self.window,
            pid: self.task.0,
            tid: self.task.1,
            rank: self.rank.map_or(-1, u32::cast_signed),
            time_unix_ns: self.time_unix_ns,
            duration_ns: self.duration_ns,
            value: self.value,
            texts: [&self.host, &self.name, &self.why]
                .map(|text| text.as_ref().map_or(std::ptr::null(), |text| text.as_ptr())),
            frames: if frames.is_empty() { std::ptr::null() } else { frames.as_ptr() },
            frame_count: frames.len(),
        }
    }
}

pub struct Plugin {
    path: PathBuf,
    write_records: unsafe extern "C" fn(*const *const Raw, usize) -> c_int,
    write_record: unsafe extern "C" fn(*const Raw) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
    batch: Vec<Record>,
}

impl Plugin {
    /// Initializes the plugin, has `feed` feed it, and finalizes it whatever comes of that.
    pub fn run<T>(path: &Path, output: &Path, feed: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // A reader that has gone must give the plugin an error, and not end us before it is finalized.
        console::survive_closed_pipes();
        // A bare name that is a file here means that file, which the loader would not look for.
        let found = if path.exists() { std::path::absolute(path)? } else { path.into() };
        // Bound at once, so that a function that it lacks is named now and does not end us later.
        // SAFETY: the user has asked for this library to be run.
        let library = unsafe { Library::open(Some(&found), RTLD_NOW | RTLD_LOCAL) }
            .with_context(|| format!("cannot load the plugin {}", path.display()))?;
        // Never unloaded, since it may have threads or exit handlers.
        let library: &Library = Box::leak(Box::new(library));
        macro_rules! function {
            ($name:expr) => {{
                // SAFETY: the header gives the function of that name this signature.
                *unsafe { library.get($name) }.map_err(|_| {
                    anyhow!("the plugin {} has no function {}; see perftap_plugin.h", path.display(), $name)
                })?
            }};
        }
        let initialize: unsafe extern "C" fn(u32, u32, *const c_char) -> c_int = function!(INITIALIZE);
        let (write_records, write_record, finalize) =
            (function!(WRITE_RECORDS), function!(WRITE_RECORD), function!(FINALIZE));
        let mut plugin = Self { path: path.into(), write_records, write_record, finalize, batch: Vec::new() };
        let output = CString::new(output.as_os_str().as_bytes())?;
        // SAFETY: the string outlives the call.
        match unsafe { initialize(MAJOR, MINOR, output.as_ptr()) } {
            WRONG_VERSION => bail!(
                "{INITIALIZE} of the plugin {} refuses version {MAJOR}.{MINOR}; rebuild it with the \
                 perftap_plugin.h in `perftap lib-path --include-dir`",
                path.display()
            ),
            status => plugin.check(INITIALIZE, status)?,
        }
        let fed = feed(&mut plugin);
        // SAFETY: it has been initialized, and takes nothing.
        let status = unsafe { (plugin.finalize)() };
        fed.and_then(|fed| plugin.check(FINALIZE, status).map(|()| fed))
    }

    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            Ok(())
        } else {
            bail!("{function} of the plugin {} has failed with {status}", self.path.display())
        }
    }

    pub(super) fn add(&mut self, record: Record) -> Result<()> {
        self.batch.push(record);
        if self.batch.len() == BATCH { self.flush() } else { Ok(()) }
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let batch = std::mem::take(&mut self.batch);
        let frames: Vec<Vec<_>> =
            batch.iter().map(|record| record.frames.iter().map(|frame| frame.as_ptr()).collect()).collect();
        let raw: Vec<Raw> = batch.iter().zip(&frames).map(|(record, frames)| record.raw(frames)).collect();
        let pointers: Vec<*const Raw> = raw.iter().map(std::ptr::from_ref).collect();
        // SAFETY: all that the records point to outlives the call.
        let status = unsafe { (self.write_records)(pointers.as_ptr(), pointers.len()) };
        self.check(WRITE_RECORDS, status)
    }

    /// For a record that has no frames.
    pub(super) fn write(&mut self, record: &Record) -> Result<()> {
        self.flush()?;
        // SAFETY: all that the record points to outlives the call.
        let status = unsafe { (self.write_record)(&record.raw(&[])) };
        self.check(WRITE_RECORD, status)
    }
}
