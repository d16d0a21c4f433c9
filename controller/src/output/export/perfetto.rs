//! A Perfetto trace: windows and regions as slices, counters as tracks, and samples with their stacks.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, Write};

use prost::Message;

use super::proto::trace::{
    self, COUNTER, Event, INSTANT, Interned, Note, Packet, SLICE_BEGIN, SLICE_END, Text, Trace, Track,
};
use super::{CUT, ThreadKey, caveats, qualified, reason, thread_titles, title};
use crate::analysis::{Series, Site, Span, Timeline, Unit, Window};
use crate::support::table::Table;

/// Above every pid. Each further host's are shifted by this, since a trace has one machine's.
const PIDS: u32 = 1 << 22;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Windows(usize),
    Process(u32),
    Thread(u32),
    /// A thread's regions, or one of its ranges, which may overlap those.
    Lane(u32, u32, usize),
    Counter(u32, String),
}

struct Writer<'a> {
    out: &'a mut dyn Write,
    tracks: Table<Key>,
    hosts: Table<String>,
    modules: Table<String>,
    frames: Table<(String, u32)>,
    stacks: u32,
    /// When the last window of each row ends. Snapshots may overlap, and the slices of a track may not.
    rows: Vec<u64>,
    /// The samples on each CPU so far.
    counts: foldhash::HashMap<u32, u64>,
}

impl Writer<'_> {
    /// Traces that follow each other are one trace.
    fn put(&mut self, packet: Packet) -> io::Result<()> {
        self.out.write_all(&Trace { packets: vec![Packet { sequence: 1, ..packet }] }.encode_to_vec())
    }

    fn event(&mut self, time_ns: u64, event: Event) -> io::Result<()> {
        self.put(Packet { time_ns: Some(time_ns), event: Some(event), ..Packet::default() })
    }

    /// Describes the track when it first comes.
    fn track(&mut self, key: Key, track: impl FnOnce() -> Track) -> io::Result<u64> {
        let (known, number) = (self.tracks.all.len(), self.tracks.number(key));
        let id = u64::from(number) + 1;
        if number as usize == known {
            self.put(Packet { track: Some(Track { id, ..track() }), ..Packet::default() })?;
        }
        Ok(id)
    }

    fn task(&mut self, host: &str, id: u32) -> u32 {
        id.wrapping_add(PIDS.wrapping_mul(self.hosts.number(host.into()))) & i32::MAX.cast_unsigned()
    }

    fn process(&mut self, pid: u32, name: String) -> io::Result<u64> {
        self.track(Key::Process(pid), || Track {
            process: Some(trace::Process { pid, name }),
            ..Track::default()
        })
    }

    fn slice(&mut self, start_ns: u64, end_ns: u64, event: Event) -> io::Result<()> {
        let track = event.track;
        self.event(start_ns, Event { kind: SLICE_BEGIN, ..event })?;
        self.event(end_ns, Event { kind: SLICE_END, track, ..Event::default() })
    }

    /// Writes the window's own slice, and returns its row.
    fn heading(&mut self, window: &Window, start_ns: u64) -> io::Result<usize> {
        let gap_ns = self.rows.iter().max().copied().filter(|end_ns| *end_ns < start_ns);
        let row = self.rows.iter().position(|end_ns| *end_ns <= start_ns).unwrap_or(self.rows.len());
        self.rows.resize(self.rows.len().max(row + 1), 0);
        self.rows[row] = start_ns.saturating_add(window.duration_ns.unwrap_or(0));
        let track = self.track(Key::Windows(row), || Track { name: "windows".into(), ..Track::default() })?;
        // A counter track cannot have a gap, so this says where its line means nothing.
        if let Some(gap_ns) = gap_ns {
            self.slice(gap_ns, start_ns, Event { track, name: "not measured".into(), ..Event::default() })?;
        }
        let totals = window.counters.iter().map(|counter| Note {
            name: counter.name.clone(),
            number: counter.outcome.as_ref().ok().map(|count| count.value),
            text: counter.outcome.as_ref().err().map(reason),
        });
        let caveats = (1..).zip(caveats(window)).map(|(n, text)| Note {
            name: format!("not seen {n}"),
            number: None,
            text: Some(text),
        });
        let event = Event {
            kind: INSTANT,
            track,
            name: title(window),
            notes: totals.chain(caveats).collect(),
            value: None,
        };
        match window.duration_ns {
            Some(_) => self.slice(start_ns, self.rows[row], event)?,
            None => self.event(start_ns, event)?,
        }
        Ok(row)
    }

    fn window(&mut self, window: &Window, thread_titles: &HashMap<ThreadKey<'_>, String>) -> io::Result<()> {
        let Some(start_ns) = window.start_unix_ns else { return Ok(()) };
        let row = self.heading(window, start_ns)?;
        for process in &window.processes {
            let pid = self.task(&process.host, process.pid.0);
            self.process(pid, process.title())?;
            for thread in &process.threads {
                let tid = self.task(&process.host, thread.tid.0);
                let name = thread_titles[&(&*process.host, process.pid, thread.tid)].clone();
                self.track(Key::Thread(tid), || Track {
                    thread: Some(trace::Thread { pid, tid, name }),
                    ..Track::default()
                })?;
            }
        }
        window.series.iter().try_for_each(|series| self.counters(window, series, start_ns))?;
        let mut stacks = foldhash::HashMap::default();
        for timeline in &window.timelines {
            self.regions(timeline, row)?;
            for moment in &timeline.moments {
                let mut interned = None;
                let stack = *stacks
                    .entry(moment.site)
                    .or_insert_with(|| self.stack(window, moment.site, interned.insert(Interned::default())));
                let (pid, tid) = timeline.threads[moment.thread as usize];
                let count = self.counts.entry(moment.cpu).or_default();
                *count += 1;
                let sample = trace::Sample {
                    timebase_count: *count,
                    cpu: Some(moment.cpu),
                    pid: self.task(&timeline.host, pid.0),
                    tid: self.task(&timeline.host, tid.0),
                    stack,
                };
                let time_ns = Some(timeline.start_unix_ns.saturating_add(moment.after_ns));
                self.put(Packet {
                    time_ns,
                    sample: Some(sample),
                    interned,
                    flags: trace::NEEDS_STATE,
                    ..Packet::default()
                })?;
            }
        }
        Ok(())
    }

    /// Rates, each from the start of its interval. The last comes again, to say where that ends.
    fn counters(&mut self, window: &Window, series: &Series, window_start_ns: u64) -> io::Result<()> {
        let pid = self.task(&series.host, series.pid.0);
        let parent = self.process(pid, String::new())?;
        for (name, amounts) in &series.counters {
            let unit = window.unit_of(name);
            let label =
                if unit == Unit::BytesHeld { unit.symbol().into() } else { format!("{}/s", unit.symbol()) };
            let counter = Some(trace::Counter { unit: label });
            let track = self.track(Key::Counter(pid, name.clone()), || Track {
                name: name.clone(),
                parent,
                counter,
                ..Track::default()
            })?;
            let point = |((from_ns, to_ns), amount): ((u64, u64), &u64)| {
                let seconds = to_ns.saturating_sub(from_ns).max(1) as f64 / 1e9;
                (from_ns, if unit == Unit::BytesHeld { *amount as f64 } else { *amount as f64 / seconds })
            };
            let mut points: Vec<(u64, f64)> = series.intervals().zip(amounts).map(point).collect();
            points.extend(series.end_ns.last().copied().zip(points.last().map(|(_, value)| *value)));
            for (time_ns, value) in points {
                self.event(
                    window_start_ns.saturating_add(time_ns),
                    Event { kind: COUNTER, track, value: Some(value), ..Event::default() },
                )?;
            }
        }
        Ok(())
    }

    fn regions(&mut self, timeline: &Timeline, row: usize) -> io::Result<()> {
        let mut spans: Vec<&Span> = timeline.spans.iter().collect();
        spans.sort_by_key(|span| (span.lane, span.tid, span.start_ns, Reverse(span.length_ns), span.region));
        let end_ns = |span: &Span| span.start_ns.saturating_add(span.length_ns);
        for lane in spans.chunk_by(|a, b| (a.lane, a.tid) == (b.lane, b.tid)) {
            let (pid, tid) =
                (self.task(&timeline.host, lane[0].pid.0), self.task(&timeline.host, lane[0].tid.0));
            let parent = self.process(pid, String::new())?;
            let name = format!("regions of thread {}", lane[0].tid);
            let track =
                self.track(Key::Lane(tid, lane[0].lane, row), || Track { name, parent, ..Track::default() })?;
            let mut open: Vec<u64> = Vec::new();
            for next in lane.iter().map(Some).chain([None]) {
                while let Some(end_ns) =
                    open.pop_if(|end_ns| next.is_none_or(|next| *end_ns <= next.start_ns))
                {
                    self.event(
                        timeline.start_unix_ns.saturating_add(end_ns),
                        Event { kind: SLICE_END, track, ..Event::default() },
                    )?;
                }
                let Some(span) = next else { break };
                open.push(end_ns(span));
                let name = timeline.region_names[span.region as usize].clone();
                self.event(
                    timeline.start_unix_ns.saturating_add(span.start_ns),
                    Event { kind: SLICE_BEGIN, track, name, ..Event::default() },
                )?;
            }
        }
        Ok(())
    }

    /// Puts the stack, and what is new in it, into `interned`.
    fn stack(&mut self, window: &Window, site: Site, interned: &mut Interned) -> u32 {
        let code = &window.profile.code;
        let named = code
            .frames(site.node)
            .map(|frame| &code.functions[frame.function])
            .map(|function| (qualified(function), &*function.module));
        let frame = |(name, module_name): (String, &str)| {
            let (known, module) =
                (self.modules.all.len() as u32, self.modules.number(module_name.into()) + 1);
            if module > known {
                interned.module_names.push(Text { id: module, text: module_name.into() });
                interned.modules.push(trace::Module { id: module, name: module });
            }
            let (known, id) = (self.frames.all.len() as u32, self.frames.number((name.clone(), module)) + 1);
            if id > known {
                interned.function_names.push(Text { id, text: name });
                interned.frames.push(trace::Frame { id, name: id, module, offset: id });
            }
            id
        };
        let mut frames: Vec<u32> =
            named.chain((!site.is_whole).then(|| (CUT.into(), CUT))).map(frame).collect();
        frames.reverse();
        self.stacks += 1;
        interned.stacks.push(trace::Stack { id: self.stacks, frames });
        self.stacks
    }
}

pub fn write(windows: &[Window], out: &mut dyn Write) -> io::Result<()> {
    let (tracks, hosts, modules, frames, rows, counts) = Default::default();
    let mut writer = Writer { out, tracks, hosts, modules, frames, stacks: 0, rows, counts };
    // Perfetto makes a counter track of the samples, and without this would show a `cpu-clock` of 0.
    let timebase = Some(trace::Timebase { name: "samples".into() });
    let defaults = Some(trace::Defaults { samples: Some(trace::SampleDefaults { timebase }) });
    writer.put(Packet { flags: trace::STATE_CLEARED, defaults, ..Packet::default() })?;
    let thread_titles = thread_titles(windows);
    let mut windows: Vec<&Window> = windows.iter().collect();
    windows.sort_by_key(|window| window.start_unix_ns);
    windows.into_iter().try_for_each(|window| writer.window(window, &thread_titles))
}
