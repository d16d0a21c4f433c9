//! Turns a window into a plugin's records, all at once or as it grows.

use std::collections::HashMap;
use std::mem::replace;

use anyhow::Result;

use super::plugin::{Kind, Plugin, Record, Text, text};
use super::{CUT, caveats, qualified, reason};
use crate::analysis::{Series, Timeline, Window};

/// An agent's file, by its host, process and start.
type File = (String, u32, u64);

/// A window whose beginning a plugin has had.
pub struct Feed {
    base: Record,
    /// How many samples and intervals it has had of each file. Files only grow.
    given: HashMap<File, (usize, usize)>,
}

fn files(window: &Window) -> impl Iterator<Item = (File, &Timeline, &Series)> {
    window.timelines.iter().zip(&window.series).map(|(timeline, series)| {
        ((series.host.clone(), series.pid.0, timeline.start_unix_ns), timeline, series)
    })
}

impl Feed {
    pub fn begin(plugin: &mut Plugin, window: &Window) -> Result<Self> {
        let time_unix_ns = window.start_unix_ns.unwrap_or(0);
        let base = Record { window: window.number.0, time_unix_ns, ..Record::default() };
        plugin.write(&Record {
            kind: Kind::Begin,
            name: window.label.as_deref().map(text),
            ..base.clone()
        })?;
        Ok(Self { base, given: HashMap::new() })
    }

    /// The number of a window that was called off is used again, so it does not tell.
    pub fn is_of(&self, window: &Window) -> bool {
        files(window).any(|(file, ..)| self.given.contains_key(&file))
    }

    /// Writes what is new in the window, which must have been read with its moments.
    pub fn advance(&mut self, plugin: &mut Plugin, window: &Window) -> Result<()> {
        let code = &window.profile.code;
        let functions: Vec<Text> = code.functions.iter().map(|function| text(&qualified(function))).collect();
        let threads: Vec<Text> = code.thread_names.iter().map(|name| text(name)).collect();
        let cut = text(CUT);
        let ranks: HashMap<_, _> =
            window.processes.iter().map(|process| ((&process.host, process.pid), process.rank)).collect();
        for (file, timeline, series) in files(window) {
            let (samples, intervals) = self.given.entry(file).or_default();
            let base = Record { host: Some(text(&series.host)), ..self.base.clone() };
            let rank = |pid| ranks.get(&(&series.host, pid)).copied().flatten();
            for moment in timeline.moments.iter().skip(replace(samples, timeline.moments.len())) {
                let (pid, tid) = timeline.threads[moment.thread as usize];
                let frames = code.frames(moment.site.node).map(|frame| &functions[frame.function]);
                plugin.add(Record {
                    kind: Kind::Sample,
                    task: (pid.0, tid.0),
                    rank: rank(pid),
                    time_unix_ns: timeline.start_unix_ns.saturating_add(moment.after_ns),
                    value: moment.weight,
                    name: Some(Text::clone(&threads[moment.site.thread_name as usize])),
                    frames: frames.chain((!moment.site.is_whole).then_some(&cut)).cloned().collect(),
                    ..base.clone()
                })?;
            }
            let new = series.intervals().enumerate().skip(replace(intervals, series.end_ns.len()));
            for (index, (from_ns, to_ns)) in new {
                let interval = Record {
                    kind: Kind::Interval,
                    task: (series.pid.0, 0),
                    rank: rank(series.pid),
                    time_unix_ns: window.start_unix_ns.unwrap_or(0).saturating_add(from_ns),
                    duration_ns: to_ns.saturating_sub(from_ns),
                    ..base.clone()
                };
                series.counters.iter().try_for_each(|(name, amounts)| {
                    plugin.add(Record { name: Some(text(name)), value: amounts[index], ..interval.clone() })
                })?;
            }
        }
        plugin.flush()
    }

    /// Writes the rest of the window, its totals, and its end.
    pub fn end(mut self, plugin: &mut Plugin, window: &Window) -> Result<()> {
        self.advance(plugin, window)?;
        let base = Record { time_unix_ns: window.start_unix_ns.unwrap_or(0), ..self.base };
        let whole = Record { duration_ns: window.duration_ns.unwrap_or(0), ..base.clone() };
        for counter in &window.counters {
            plugin.add(Record {
                kind: Kind::Counter,
                name: Some(text(&counter.name)),
                value: counter.outcome.as_ref().map_or(0, |count| count.value),
                why: counter.outcome.as_ref().err().map(|missing| text(&reason(missing))),
                ..whole.clone()
            })?;
        }
        for region in &window.regions {
            plugin.add(Record {
                kind: Kind::Region,
                name: Some(text(&region.name)),
                frames: window.path(region).into_iter().rev().map(text).collect(),
                value: region.calls,
                duration_ns: region.wall_ns,
                ..base.clone()
            })?;
        }
        caveats(window).try_for_each(|caveat| plugin.add(warning(&caveat, &base)))?;
        let name = window.label.as_deref().map(text);
        plugin.write(&Record { kind: Kind::End, name, value: window.is_complete.into(), ..whole })
    }

    /// Ends a window that is no longer on disk.
    pub fn break_off(self, plugin: &mut Plugin) -> Result<()> {
        plugin.add(warning("the window was called off or removed before all of it was read", &self.base))?;
        plugin.write(&Record { kind: Kind::End, ..self.base })
    }
}

fn warning(why: &str, base: &Record) -> Record {
    Record { kind: Kind::Warning, why: Some(text(why)), ..base.clone() }
}
