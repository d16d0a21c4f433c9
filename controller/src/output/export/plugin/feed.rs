//! Turns a window into records for a plugin, either all at once or piece by piece while the window is open.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use perftap_common::process::Pid;

use super::library::Plugin;
use super::record::{PluginRecord, RecordKind, SharedCString, c_string};
use crate::analysis::{CounterSeries, StackTables, ThreadStack, Timeline, Window};
use crate::output::export::shared::{caveats, cpu_ns_per_weight};
use crate::output::json::CounterJson;
use crate::output::stacks::{TRUNCATED_FRAME, frame_name};

/// The state of a window for which a plugin has had the `BEGIN` record, but not yet the `END` record.
pub struct WindowFeed {
    /// The fields that all records of the window start from.
    template: PluginRecord,
    progress: HashMap<WindowFileKey, Progress>,
}

/// Identifies the file that one agent writes for one window.
#[derive(PartialEq, Eq, Hash)]
struct WindowFileKey {
    host: String,
    pid: Pid,
    start_unix_ns: u64,
}

impl WindowFileKey {
    fn of(timeline: &Timeline, series: &CounterSeries) -> Self {
        Self { host: series.host.clone(), pid: series.pid, start_unix_ns: timeline.start_unix_ns }
    }
}

/// How much of one window file the plugin has had. Files only grow, so the rest is new.
#[derive(Default)]
struct Progress {
    samples: usize,
    intervals: usize,
}

impl WindowFeed {
    /// Writes the window's `BEGIN` record.
    pub fn begin(plugin: &mut Plugin, window: &Window) -> Result<Self> {
        let time_unix_ns = window.start_unix_ns.unwrap_or(0);
        let template = PluginRecord { window: window.number.0, time_unix_ns, ..PluginRecord::default() };
        let name = window.label.as_deref().map(c_string);
        plugin.write_now(&PluginRecord { kind: RecordKind::Begin, name, ..template.clone() })?;
        Ok(Self { template, progress: HashMap::new() })
    }

    /// Returns whether `window` is a later reading of the window that is being fed. The files are compared,
    /// and not the numbers, because the number of a cancelled window is used again.
    pub fn belongs_to(&self, window: &Window) -> bool {
        let mut files = window.timelines.iter().zip(&window.series);
        files.any(|(timeline, series)| self.progress.contains_key(&WindowFileKey::of(timeline, series)))
    }

    /// Writes the samples and the counter intervals that the plugin has not had yet. The window must have
    /// been loaded with its timelines.
    pub fn advance(&mut self, plugin: &mut Plugin, window: &Window) -> Result<()> {
        let names = StackNames::of(&window.profile.tables);
        let ranks: HashMap<_, _> =
            window.processes.iter().map(|process| ((&process.host, process.pid), process.rank)).collect();
        for (timeline, series) in window.timelines.iter().zip(&window.series) {
            let progress = self.progress.entry(WindowFileKey::of(timeline, series)).or_default();
            let template = PluginRecord { host: Some(c_string(&series.host)), ..self.template.clone() };
            let rank_of = |pid| ranks.get(&(&series.host, pid)).copied().flatten();

            for sample in timeline.samples.iter().skip(progress.samples) {
                let (pid, tid) = timeline.threads[sample.thread as usize];
                plugin.queue(PluginRecord {
                    kind: RecordKind::Sample,
                    pid: pid.0,
                    tid: tid.0,
                    rank: rank_of(pid),
                    time_unix_ns: timeline.start_unix_ns.saturating_add(sample.after_ns),
                    value: sample.weight,
                    duration_ns: sample.weight.saturating_mul(cpu_ns_per_weight(window).unwrap_or(0)),
                    name: Some(names.thread(sample.stack)),
                    frames: names.frames(sample.stack),
                    ..template.clone()
                })?;
            }
            progress.samples = timeline.samples.len();

            for (index, Range { start: start_ns, end: end_ns }) in
                series.intervals_ns().enumerate().skip(progress.intervals)
            {
                for (name, amounts) in &series.counters {
                    plugin.queue(PluginRecord {
                        kind: RecordKind::Interval,
                        pid: series.pid.0,
                        rank: rank_of(series.pid),
                        time_unix_ns: window.start_unix_ns.unwrap_or(0).saturating_add(start_ns),
                        duration_ns: end_ns.saturating_sub(start_ns),
                        name: Some(c_string(name)),
                        value: amounts[index],
                        ..template.clone()
                    })?;
                }
            }
            progress.intervals = series.end_ns.len();
        }
        plugin.flush()
    }

    /// Writes the rest of the window, then its totals and its warnings, and last its `END` record.
    pub fn end(mut self, plugin: &mut Plugin, window: &Window) -> Result<()> {
        self.advance(plugin, window)?;
        // A file that appeared after `begin` may have moved the window's start.
        self.template.time_unix_ns = window.start_unix_ns.unwrap_or(0);
        let duration_ns = window.duration_ns.unwrap_or(0);
        for counter in &window.counters {
            let json = CounterJson::of(counter);
            plugin.queue(PluginRecord {
                kind: RecordKind::Counter,
                name: Some(c_string(&counter.name)),
                value: json.value.unwrap_or(0),
                why: json.describe_missing().as_deref().map(c_string),
                duration_ns,
                ..self.template.clone()
            })?;
        }
        for region in &window.regions {
            plugin.queue(PluginRecord {
                kind: RecordKind::Region,
                name: Some(c_string(&region.name)),
                frames: window.region_path(region).into_iter().rev().map(c_string).collect(),
                value: region.calls,
                duration_ns: region.wall_ns,
                ..self.template.clone()
            })?;
        }
        for caveat in caveats(window) {
            plugin.queue(self.warning(&caveat))?;
        }
        plugin.write_now(&PluginRecord {
            kind: RecordKind::End,
            name: window.label.as_deref().map(c_string),
            value: window.is_complete.into(),
            duration_ns,
            ..self.template
        })
    }

    /// Writes a warning and the `END` record, for a window that is no longer on disk.
    pub fn abort(self, plugin: &mut Plugin) -> Result<()> {
        plugin.queue(self.warning("the window was called off or removed before all of it was read"))?;
        plugin.write_now(&PluginRecord { kind: RecordKind::End, ..self.template })
    }

    fn warning(&self, text: &str) -> PluginRecord {
        PluginRecord { kind: RecordKind::Warning, why: Some(c_string(text)), ..self.template.clone() }
    }
}

/// The names in a window's stacks, each of which is converted to a C string only once.
struct StackNames<'a> {
    tables: &'a StackTables,
    functions: Vec<SharedCString>,
    threads: Vec<SharedCString>,
    truncated: SharedCString,
}

impl<'a> StackNames<'a> {
    fn of(tables: &'a StackTables) -> Self {
        Self {
            tables,
            functions: tables.functions.iter().map(|function| c_string(&frame_name(function))).collect(),
            threads: tables.thread_names.iter().map(|name| c_string(name)).collect(),
            truncated: c_string(TRUNCATED_FRAME),
        }
    }

    fn thread(&self, stack: ThreadStack) -> SharedCString {
        self.threads[stack.thread_name as usize].clone()
    }

    /// Returns the names of a stack's frames, innermost first.
    fn frames(&self, stack: ThreadStack) -> Vec<SharedCString> {
        let mut frames: Vec<_> = self
            .tables
            .drawn_frames(stack.node)
            .map(|frame| self.functions[frame.function].clone())
            .collect();
        if !stack.is_whole {
            frames.push(self.truncated.clone());
        }
        frames
    }
}
