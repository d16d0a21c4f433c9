//! Output plugins, as `include/perftap_plugin.h` declares them.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail};
use libloading::Library;

use super::{CUT, qualified};
use crate::analysis::Window;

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
enum Kind {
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

type Text = Rc<CString>;

fn text(text: &str) -> Text {
    Rc::new(CString::new(text.replace('\0', "\\0")).unwrap_or_default())
}

#[derive(Clone, Default)]
struct Record {
    kind: Kind,
    window: u32,
    task: (u32, u32),
    rank: Option<u32>,
    time_unix_ns: u64,
    duration_ns: u64,
    value: u64,
    host: Option<Text>,
    name: Option<Text>,
    why: Option<Text>,
    frames: Vec<Text>,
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

/// How much of a window that is still being written a plugin has had.
#[derive(Default)]
pub struct Progress {
    has_begun: bool,
    /// Each file's samples and intervals, by its host, process and start.
    files: HashMap<(String, u32, u64), (usize, usize)>,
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
    pub fn run(path: &Path, output: &Path, feed: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        // A bare name that is a file here means that file, which the loader would not look for.
        let found = if path.exists() { std::path::absolute(path)? } else { path.into() };
        // SAFETY: the user has asked for this library to be run.
        let library = unsafe { Library::new(&found) }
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
                "the plugin {} is not for version {MAJOR}.{MINOR}, says {INITIALIZE}; rebuild it with this perftap's perftap_plugin.h",
                path.display()
            ),
            status => plugin.check(INITIALIZE, status)?,
        }
        let fed = feed(&mut plugin);
        // SAFETY: it has been initialized, and takes nothing.
        fed.and(plugin.check(FINALIZE, unsafe { (plugin.finalize)() }))
    }

    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            Ok(())
        } else {
            bail!("{function} of the plugin {} has failed with {status}", self.path.display())
        }
    }

    fn add(&mut self, record: Record) -> Result<()> {
        self.batch.push(record);
        if self.batch.len() == BATCH { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        let frames: Vec<Vec<_>> =
            batch.iter().map(|record| record.frames.iter().map(|frame| frame.as_ptr()).collect()).collect();
        let raw: Vec<Raw> = batch.iter().zip(&frames).map(|(record, frames)| record.raw(frames)).collect();
        let pointers: Vec<*const Raw> = raw.iter().map(std::ptr::from_ref).collect();
        // SAFETY: all that the records point to outlives the call.
        self.check(
            WRITE_RECORDS,
            if batch.is_empty() {
                0
            } else {
                unsafe { (self.write_records)(pointers.as_ptr(), pointers.len()) }
            },
        )
    }

    fn write(&mut self, record: &Record) -> Result<()> {
        self.flush()?;
        // SAFETY: all that the record points to outlives the call.
        self.check(WRITE_RECORD, unsafe { (self.write_record)(&record.raw(&[])) })
    }

    /// Writes what is new in a window that was read with its moments.
    pub fn advance(&mut self, window: &Window, progress: &mut Progress) -> Result<()> {
        let (base, code) = (base(window), &window.profile.code);
        if !std::mem::replace(&mut progress.has_begun, true) {
            self.write(&Record { name: window.label.as_deref().map(text), ..base.clone() })?;
        }
        let functions: Vec<Text> = code.functions.iter().map(|function| text(&qualified(function))).collect();
        let (threads, cut): (Vec<Text>, _) =
            (code.thread_names.iter().map(|name| text(name)).collect(), text(CUT));
        let ranks: HashMap<_, _> =
            window.processes.iter().map(|process| ((&process.host, process.pid), process.rank)).collect();
        for (timeline, series) in window.timelines.iter().zip(&window.series) {
            let (samples, intervals) = progress
                .files
                .entry((series.host.clone(), series.pid.0, timeline.start_unix_ns))
                .or_default();
            let (base, rank) = (Record { host: Some(text(&series.host)), ..base.clone() }, |pid| {
                ranks.get(&(&series.host, pid)).copied().flatten()
            });
            for moment in timeline.moments.iter().skip(std::mem::replace(samples, timeline.moments.len())) {
                let (pid, tid) = timeline.threads[moment.thread as usize];
                let frames = code
                    .frames(moment.site.node)
                    .map(|frame| &functions[frame.function])
                    .chain((!moment.site.is_whole).then_some(&cut));
                self.add(Record {
                    kind: Kind::Sample,
                    task: (pid.0, tid.0),
                    rank: rank(pid),
                    time_unix_ns: timeline.start_unix_ns.saturating_add(moment.after_ns),
                    value: moment.weight,
                    name: Some(Rc::clone(&threads[moment.site.thread_name as usize])),
                    frames: frames.cloned().collect(),
                    ..base.clone()
                })?;
            }
            for (index, (from_ns, to_ns)) in
                series.intervals().enumerate().skip(std::mem::replace(intervals, series.end_ns.len()))
            {
                let (time_unix_ns, duration_ns) =
                    (base.time_unix_ns.saturating_add(from_ns), to_ns.saturating_sub(from_ns));
                let interval = Record {
                    kind: Kind::Interval,
                    task: (series.pid.0, 0),
                    rank: rank(series.pid),
                    time_unix_ns,
                    duration_ns,
                    ..base.clone()
                };
                series.counters.iter().try_for_each(|(name, amounts)| {
                    self.add(Record { name: Some(text(name)), value: amounts[index], ..interval.clone() })
                })?;
            }
        }
        self.flush()
    }

    /// Writes the totals of a window that has closed, and its end.
    pub fn conclude(&mut self, window: &Window) -> Result<()> {
        let base = Record { duration_ns: window.duration_ns.unwrap_or(0), ..base(window) };
        for counter in &window.counters {
            let (value, why) = (
                counter.outcome.as_ref().map_or(0, |count| count.value),
                counter.outcome.as_ref().err().map(|missing| text(&missing.why)),
            );
            self.add(Record {
                kind: Kind::Counter,
                name: Some(text(&counter.name)),
                value,
                why,
                ..base.clone()
            })?;
        }
        for region in &window.regions {
            let (name, frames) =
                (Some(text(&region.name)), window.path(region).into_iter().rev().map(text).collect());
            self.add(Record {
                kind: Kind::Region,
                name,
                frames,
                value: region.calls,
                duration_ns: region.wall_ns,
                ..base.clone()
            })?;
        }
        window.warnings.iter().try_for_each(|warning| {
            self.add(Record { kind: Kind::Warning, why: Some(text(warning)), ..base.clone() })
        })?;
        self.write(&Record { kind: Kind::End, value: window.is_complete.into(), ..base })
    }
}

fn base(window: &Window) -> Record {
    Record { window: window.number.0, time_unix_ns: window.start_unix_ns.unwrap_or(0), ..Record::default() }
}
