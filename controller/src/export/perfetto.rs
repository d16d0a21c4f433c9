//! A Perfetto trace: windows and regions as slices, counters as tracks, and samples with their stacks.

use std::cmp::Reverse;
use std::io::{self, Write};

use prost::Message;

use super::trace::{
    self, COUNTER, Event, Interned, Note, Packet, SLICE_BEGIN, SLICE_END, Text, Trace, Track,
};
use super::{CUT, qualified, title};
use crate::analysis::{Series, Site, Span, Timeline, Unit, Window};
use crate::merge::Table;

/// Above every pid. Each further host's are shifted by this, since a trace has one machine's.
const PIDS: u32 = 1 << 22;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Windows,
    Process(u32),
    Thread(u32),
    /// A thread's regions, or one of its ranges, which may overlap those.
    Lane(u32, u32),
    Counter(u32, String),
}

struct Writer<'a> {
    out: &'a mut dyn Write,
    tracks: Table<Key>,
    hosts: Table<String>,
    modules: Table<String>,
    frames: Table<(String, u32)>,
    stacks: u32,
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

    fn window(&mut self, window: &Window) -> io::Result<()> {
        let Some((start_ns, length_ns)) = window.start_unix_ns.zip(window.duration_ns) else { return Ok(()) };
        let track = self.track(Key::Windows, || Track { name: "windows".into(), ..Track::default() })?;
        let totals = window.counters.iter().map(|counter| Note {
            name: counter.name.clone(),
            number: counter.outcome.as_ref().ok().map(|count| count.value),
            text: counter.outcome.as_ref().err().map(|missing| missing.why.clone()),
        });
        let warnings = (1..).zip(&window.warnings).map(|(n, text)| Note {
            name: format!("not seen {n}"),
            number: None,
            text: Some(text.clone()),
        });
        self.event(
            start_ns,
            Event {
                kind: SLICE_BEGIN,
                track,
                name: title(window),
                notes: totals.chain(warnings).collect(),
                value: None,
            },
        )?;
        self.event(start_ns.saturating_add(length_ns), Event { kind: SLICE_END, track, ..Event::default() })?;
        for process in &window.processes {
            let pid = self.task(&process.host, process.pid.0);
            self.process(pid, process.title())?;
            for thread in &process.threads {
                let (tid, name) = (self.task(&process.host, thread.tid.0), thread.name.clone());
                self.track(Key::Thread(tid), || Track {
                    thread: Some(trace::Thread { pid, tid, name }),
                    ..Track::default()
                })?;
            }
        }
        window.series.iter().try_for_each(|series| self.counters(window, series, start_ns))?;
        let mut stacks = foldhash::HashMap::default();
        for timeline in &window.timelines {
            self.regions(timeline)?;
            for moment in &timeline.moments {
                let mut interned = None;
                let stack = *stacks
                    .entry(moment.site)
                    .or_insert_with(|| self.stack(window, moment.site, interned.insert(Interned::default())));
                let (pid, tid) = timeline.threads[moment.thread as usize];
                let sample = trace::Sample {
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

    /// Rates, each from the start of its interval.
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
            let rate = |((from_ns, to_ns), amount): ((u64, u64), &u64)| {
                (
                    from_ns,
                    *amount as f64
                        * if unit == Unit::BytesHeld {
                            1.0
                        } else {
                            1e9 / to_ns.saturating_sub(from_ns).max(1) as f64
                        },
                )
            };
            for (time_ns, value) in series
                .intervals()
                .zip(amounts)
                .map(rate)
                .chain(series.end_ns.last().map(|end_ns| (*end_ns, 0.0)))
            {
                self.event(
                    window_start_ns.saturating_add(time_ns),
                    Event { kind: COUNTER, track, value: Some(value), ..Event::default() },
                )?;
            }
        }
        Ok(())
    }

    fn regions(&mut self, timeline: &Timeline) -> io::Result<()> {
        let mut spans: Vec<&Span> = timeline.spans.iter().collect();
        spans.sort_by_key(|span| (span.lane, span.tid, span.start_ns, Reverse(span.length_ns), span.region));
        let end_ns = |span: &Span| span.start_ns.saturating_add(span.length_ns);
        for lane in spans.chunk_by(|a, b| (a.lane, a.tid) == (b.lane, b.tid)) {
            let (pid, tid) =
                (self.task(&timeline.host, lane[0].pid.0), self.task(&timeline.host, lane[0].tid.0));
            let parent = self.process(pid, String::new())?;
            let name = format!("regions of thread {}", lane[0].tid);
            let track =
                self.track(Key::Lane(tid, lane[0].lane), || Track { name, parent, ..Track::default() })?;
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
    let (tracks, hosts, modules, frames) = Default::default();
    let mut writer = Writer { out, tracks, hosts, modules, frames, stacks: 0 };
    writer.put(Packet { flags: trace::STATE_CLEARED, ..Packet::default() })?;
    windows.iter().try_for_each(|window| writer.window(window))
}
