//! The model in other tools' formats. Each carries its own names, and needs no binary to be read.

mod csv;
pub mod feed;
mod firefox;
mod folded;
mod perfetto;
pub mod plugin;
mod pprof;
mod proto;

use std::collections::HashMap;
use std::io::{self, Write};

use clap::ValueEnum;
use perftap_common::process::{Pid, Tid};

use super::json;
use crate::analysis::{Function, Missing, NoSamples, Profile, Rate, Thread, Window, thread_title};

/// Stands where the root of a cut stack would be, so that it is not drawn as if it were whole.
pub const CUT: &str = "[truncated]";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    /// One line for each stack, as flame graph tools read
    Folded,
    /// For `go tool pprof`
    Pprof,
    /// For profiler.firefox.com
    Firefox,
    /// For ui.perfetto.dev: windows, regions, counters and samples on a time line
    Perfetto,
    /// Counters, metrics, functions, regions, processes and threads, a value a row
    Csv,
    /// As `report --json`, with every stack
    Json,
}

impl Format {
    pub fn has_times(self) -> bool {
        matches!(self, Self::Firefox | Self::Perfetto)
    }

    /// Whether it is of no use without stacks.
    pub fn needs_stacks(self) -> bool {
        matches!(self, Self::Folded | Self::Pprof | Self::Firefox)
    }

    /// Whether it adds up the samples of several windows with no regard to what each stands for.
    pub fn mixes_samples(self) -> bool {
        matches!(self, Self::Folded | Self::Firefox | Self::Perfetto)
    }

    pub fn is_binary(self) -> bool {
        matches!(self, Self::Pprof | Self::Perfetto)
    }

    /// With `is_off_cpu`, folded stacks and pprof have the time that threads were blocked.
    pub fn write(self, windows: &[Window], is_off_cpu: bool, out: &mut dyn Write) -> io::Result<()> {
        let profile = |window| profile_of(window, is_off_cpu);
        match self {
            Self::Folded => folded::write(windows.iter().map(profile), out),
            Self::Pprof => pprof::write(windows, is_off_cpu, out),
            Self::Firefox => firefox::write(windows, out),
            Self::Perfetto => perfetto::write(windows, out),
            Self::Csv => csv::write(windows, out),
            Self::Json => writeln!(out, "{}", json::with_stacks(windows)),
        }
    }
}

pub fn profile_of(window: &Window, is_off_cpu: bool) -> &Profile {
    if is_off_cpu { &window.blocked } else { &window.profile }
}

/// For a format that has no place for a module: one is named where the function is not.
fn qualified(function: &Function) -> String {
    match function.name.as_str() {
        "[unknown]" if function.module != function.name => format!("[unknown in {}]", function.module),
        name => name.into(),
    }
}

fn why_no_samples(why: &NoSamples) -> String {
    match why {
        NoSamples::Off => "off".into(),
        NoSamples::Failed(missing) => reason(missing),
        NoSamples::Filtered => "filtered".into(),
    }
}

/// A thread, by its host and ids.
type ThreadKey<'a> = (&'a str, Pid, Tid);

/// A time line has one track for a thread, so its title must cover the names that it had in all windows.
fn thread_titles(windows: &[Window]) -> HashMap<ThreadKey<'_>, String> {
    let mut sightings: HashMap<ThreadKey<'_>, Vec<&Thread>> = HashMap::new();
    for process in windows.iter().flat_map(|window| &window.processes) {
        for thread in &process.threads {
            sightings.entry((&process.host, process.pid, thread.tid)).or_default().push(thread);
        }
    }
    sightings.into_iter().map(|(key, sightings)| (key, thread_title(sightings))).collect()
}

fn reason(missing: &Missing) -> String {
    format!("{}: {}", json::status(missing), missing.why)
}

/// The CPU time that each sample stands for, if a clock was sampled.
fn sample_ns(window: &Window) -> Option<u64> {
    let sampling = window.sampling.as_ref().filter(|sampling| sampling.event.contains("-clock"))?;
    Some(match sampling.rate {
        Rate::Period(period) => period,
        Rate::Hertz(hertz) => 1_000_000_000 / hertz.max(1),
    })
}

/// What the window could not see, and what this export of it leaves out.
fn caveats(window: &Window) -> impl Iterator<Item = String> {
    let filter = window.filter.iter().map(|filter| format!("only the samples of {filter} are here"));
    let off = window.sampling.is_none().then(|| "no samples were taken".into());
    filter.chain(off).chain(window.warnings.iter().cloned())
}

fn title(window: &Window) -> String {
    window.label.as_ref().map_or_else(
        || format!("window {}", window.number),
        |label| format!("window {}: {label}", window.number),
    )
}
