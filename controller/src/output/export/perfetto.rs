//! A Perfetto trace. Windows, regions and the work of GPUs become slices, counters become counter tracks, and samples keep
//! their stacks.
//!
//! In Perfetto a track is a row of the timeline, and a slice is an interval on a track. The slices of one
//! track must nest.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::Range;

use perftap_common::metric::RSS;
use prost::Message;

use super::exporter::{ExportRequest, Exporter, Layout};
use super::proto::trace::{self as proto, Annotation, Event, Interned, Packet, Track};
use super::shared::{ThreadKey, caveats, gap_title, idle_title, queue_title, thread_titles, window_title};
use crate::analysis::gpu::places;
use crate::analysis::{
    CounterSeries, Gpu, ProcessSummary, QueueTimeline, Span, ThreadStack, TimedWork, Timeline, Unit, Window,
};
use crate::output::json::CounterJson;
use crate::output::stacks::{TRUNCATED_FRAME, frame_name};
use crate::recording::merge::IndexSet;

pub const EXPORTER: Exporter = Exporter {
    name: "perfetto",
    help: "For ui.perfetto.dev: windows, regions, counters and samples on a time line",
    has_timeline: true,
    needs_stacks: false,
    mixes_samples: true,
    is_binary: true,
    supports_off_cpu: false,
    extension: "pftrace",
    layout: Layout::WholeFile,
    write,
};

/// The kernel's `PID_MAX_LIMIT`, which is above every pid. A trace has the pids of only one machine, so
/// those of each further host are shifted by this much.
const PIDS_PER_HOST: u32 = 1 << 22;

fn write(request: &ExportRequest<'_>, out: &mut dyn Write) -> io::Result<()> {
    let mut writer = TraceWriter::new(request.windows, out);
    writer.write_defaults()?;
    let mut windows: Vec<&Window> = request.windows.iter().collect();
    windows.sort_by_key(|window| window.start_unix_ns);
    for window in windows {
        writer.write_window(window)?;
    }
    Ok(())
}

/// Identifies a track. Its pids and tids are those of the trace, which [`TraceWriter::task_id`] gives.
#[derive(PartialEq, Eq, Hash)]
enum TrackKey {
    Windows {
        row: usize,
    },
    Process {
        pid: u32,
    },
    Thread {
        tid: u32,
    },
    /// The spans of one region stack nest. A thread has one stack for its regions, and more for its ranges,
    /// which may overlap those.
    Regions {
        tid: u32,
        stack_id: u32,
        window_row: usize,
    },
    Counter {
        pid: u32,
        name: String,
    },
    /// Work of one queue that overlaps goes in several lanes.
    GpuQueue {
        pid: u32,
        name: String,
        lane: usize,
        window_row: usize,
    },
}

#[derive(PartialEq, Eq, Hash)]
struct FrameKey {
    name: String,
    module_id: u32,
}

/// The id of each stack of one window that the trace has already.
type StackIds = foldhash::HashMap<ThreadStack, u32>;

/// Writes a trace packet by packet. The id of a track, a module or a frame is its index plus 1.
struct TraceWriter<'a> {
    out: &'a mut dyn Write,
    thread_titles: HashMap<ThreadKey<'a>, String>,
    tracks: IndexSet<TrackKey>,
    hosts: IndexSet<&'a str>,
    modules: IndexSet<&'a str>,
    frames: IndexSet<FrameKey>,
    last_stack_id: u32,
    /// When the last window of each row ends. Snapshots may overlap, so windows may need several tracks.
    row_ends_ns: Vec<u64>,
    /// The number of samples that have been written for each CPU.
    samples_by_cpu: foldhash::HashMap<u32, u64>,
}

impl<'a> TraceWriter<'a> {
    fn new(windows: &'a [Window], out: &'a mut dyn Write) -> Self {
        Self {
            out,
            thread_titles: thread_titles(windows),
            tracks: IndexSet::default(),
            hosts: IndexSet::default(),
            modules: IndexSet::default(),
            frames: IndexSet::default(),
            last_stack_id: 0,
            row_ends_ns: Vec::new(),
            samples_by_cpu: foldhash::HashMap::default(),
        }
    }

    /// Perfetto makes a counter track of the samples, and without a name would show it as a `cpu-clock` of 0.
    fn write_defaults(&mut self) -> io::Result<()> {
        let timebase = Some(proto::Timebase { name: "samples".into() });
        let defaults = Some(proto::Defaults { samples: Some(proto::SampleDefaults { timebase }) });
        self.write_packet(Packet { flags: proto::STATE_CLEARED, defaults, ..Packet::default() })
    }

    fn write_window(&mut self, window: &'a Window) -> io::Result<()> {
        let Some(start_ns) = window.start_unix_ns else { return Ok(()) };
        let row = self.write_window_slice(window, start_ns)?;
        for process in &window.processes {
            self.write_process(process)?;
        }
        for series in &window.series {
            self.write_counters(window, series, start_ns)?;
        }
        let mut stack_ids = StackIds::default();
        for timeline in &window.timelines {
            self.write_regions(timeline, row)?;
            self.write_samples(window, timeline, &mut stack_ids)?;
        }
        if let Some(gpu) = &window.gpu {
            for queue in &gpu.sums.queues {
                self.write_gpu_queue(gpu, queue, row)?;
            }
            for device in 0..gpu.sums.devices.len() {
                self.write_gpu_gaps(gpu, device, row)?;
            }
        }
        Ok(())
    }

    /// Writes the window's own slice in the first row that is free at its start, and returns that row.
    fn write_window_slice(&mut self, window: &Window, start_ns: u64) -> io::Result<usize> {
        let previous_end_ns = self.row_ends_ns.iter().max().copied();
        let end_ns = start_ns.saturating_add(window.duration_ns.unwrap_or(0));
        let row =
            self.row_ends_ns.iter().position(|row_end_ns| *row_end_ns <= start_ns).unwrap_or_else(|| {
                self.row_ends_ns.push(0);
                self.row_ends_ns.len() - 1
            });
        self.row_ends_ns[row] = end_ns;
        let track = self
            .intern_track(TrackKey::Windows { row }, Track { name: "windows".into(), ..Track::default() })?;

        // A counter track cannot have a gap, so a slice marks the time in which its line means nothing.
        if let Some(gap_start_ns) = previous_end_ns.filter(|previous_end_ns| *previous_end_ns < start_ns) {
            let gap = Event { track, name: "not measured".into(), ..Event::default() };
            self.write_slice(gap_start_ns, start_ns, gap)?;
        }
        let event = Event {
            track,
            name: window_title(window),
            annotations: window_annotations(window),
            ..Event::default()
        };
        match window.duration_ns {
            Some(_) => self.write_slice(start_ns, end_ns, event)?,
            None => self.write_event(start_ns, Event { kind: proto::INSTANT, ..event })?,
        }
        Ok(row)
    }

    /// Writes the tracks of a process and of its threads, unless an earlier window has done so.
    fn write_process(&mut self, process: &'a ProcessSummary) -> io::Result<()> {
        let pid = self.task_id(&process.host, process.pid.0);
        self.intern_process_track(pid, process.title())?;
        for thread in &process.threads {
            let tid = self.task_id(&process.host, thread.tid.0);
            let key = ThreadKey { host: &process.host, pid: process.pid, tid: thread.tid };
            let thread = Some(proto::Thread { pid, tid, name: self.thread_titles[&key].clone() });
            self.intern_track(TrackKey::Thread { tid }, Track { thread, ..Track::default() })?;
        }
        Ok(())
    }

    /// Writes each counter's rate at the start of each interval. The last rate is repeated at the end of its
    /// interval, to show where that ends.
    fn write_counters(
        &mut self,
        window: &Window,
        series: &'a CounterSeries,
        window_start_ns: u64,
    ) -> io::Result<()> {
        let pid = self.task_id(&series.host, series.pid.0);
        let parent = self.intern_process_track(pid, String::new())?;
        for (name, amounts) in &series.counters {
            let unit = window.unit_of(name);
            let is_level = unit == Unit::BytesHeld;
            let unit_name = if is_level { unit.symbol().into() } else { format!("{}/s", unit.symbol()) };
            let counter = Some(proto::Counter { unit: unit_name });
            let track = self.intern_track(
                TrackKey::Counter { pid, name: name.clone() },
                Track { name: name.clone(), parent, counter, ..Track::default() },
            )?;
            let mut write_value = |time_ns: u64, value: f64| {
                let event = Event { kind: proto::COUNTER, track, value: Some(value), ..Event::default() };
                self.write_event(window_start_ns.saturating_add(time_ns), event)
            };
            if name == RSS {
                // Each reading is of one instant, which is the end of its interval.
                for (end_ns, bytes) in series.end_ns.iter().zip(amounts) {
                    write_value(*end_ns, *bytes as f64)?;
                }
                continue;
            }
            let mut last_value = None;
            for (Range { start: start_ns, end: end_ns }, amount) in series.intervals_ns().zip(amounts) {
                let seconds = end_ns.saturating_sub(start_ns).max(1) as f64 / 1e9;
                let value = if is_level { *amount as f64 } else { *amount as f64 / seconds };
                write_value(start_ns, value)?;
                last_value = Some(value);
            }
            if let (Some(end_ns), Some(value)) = (series.end_ns.last(), last_value) {
                write_value(*end_ns, value)?;
            }
        }
        Ok(())
    }

    /// Writes a track for each region stack of each thread.
    fn write_regions(&mut self, timeline: &'a Timeline, window_row: usize) -> io::Result<()> {
        let mut spans: Vec<&Span> = timeline.spans.iter().collect();
        // Of two spans that start together, the longer one encloses the other, and must begin first.
        spans.sort_by_key(|span| {
            (span.stack_id, span.tid, span.start_ns, Reverse(span.length_ns), span.region)
        });
        for stack_spans in spans.chunk_by(|a, b| (a.stack_id, a.tid) == (b.stack_id, b.tid)) {
            let first = stack_spans[0];
            let pid = self.task_id(&timeline.host, first.pid.0);
            let tid = self.task_id(&timeline.host, first.tid.0);
            let parent = self.intern_process_track(pid, String::new())?;
            let track = self.intern_track(
                TrackKey::Regions { tid, stack_id: first.stack_id, window_row },
                Track { name: format!("regions of thread {}", first.tid), parent, ..Track::default() },
            )?;
            self.write_nested_slices(timeline, stack_spans, track)?;
        }
        Ok(())
    }

    fn write_gpu_queue(&mut self, gpu: &'a Gpu, queue: &QueueTimeline, window_row: usize) -> io::Result<()> {
        let pid = self.task_id(&gpu.sums.devices[queue.device].host, queue.pid.0);
        let (parent, name) = (self.intern_process_track(pid, String::new())?, queue_title(gpu, queue));
        let mut work: Vec<&TimedWork> = queue.work.iter().collect();
        work.sort_by_key(|work| work.start_unix_ns);
        // Each lane has its track, and the end of its latest work.
        let mut lanes: Vec<(u64, u64)> = Vec::new();
        for work in work {
            let lane =
                lanes.iter().position(|(_, end_ns)| *end_ns <= work.start_unix_ns).unwrap_or(lanes.len());
            if lane == lanes.len() {
                let key = TrackKey::GpuQueue { pid, name: name.clone(), lane, window_row };
                lanes.push((
                    self.intern_track(key, Track { name: name.clone(), parent, ..Track::default() })?,
                    0,
                ));
            }
            lanes[lane].1 = work.start_unix_ns.saturating_add(work.length_ns);
            let region = work.region.as_ref().map(|path| Annotation::of_text("region", path));
            let bytes = (work.bytes > 0).then(|| Annotation {
                name: "bytes".into(),
                number: Some(work.bytes),
                text: None,
            });
            let annotations = region.into_iter().chain(bytes).collect();
            let event =
                Event { track: lanes[lane].0, name: work.name.to_string(), annotations, ..Event::default() };
            self.write_slice(work.start_unix_ns, lanes[lane].1, event)?;
        }
        Ok(())
    }

    /// Writes each of a device's gaps in the process that it was waiting for.
    fn write_gpu_gaps(&mut self, gpu: &'a Gpu, index: usize, window_row: usize) -> io::Result<()> {
        let (device, name) = (&gpu.sums.devices[index], idle_title(gpu, index));
        for (gap, cause) in places::gaps(gpu, device) {
            let pid = self.task_id(&device.host, gap.pid.0);
            let parent = self.intern_process_track(pid, String::new())?;
            let key = TrackKey::GpuQueue { pid, name: name.clone(), lane: 0, window_row };
            let track = self.intern_track(key, Track { name: name.clone(), parent, ..Track::default() })?;
            let region = cause.region.map(|path| Annotation::of_text("region", path));
            let event = Event {
                track,
                name: gap_title(&cause),
                annotations: Vec::from_iter(region),
                ..Event::default()
            };
            self.write_slice(gap.start_unix_ns, gap.start_unix_ns.saturating_add(gap.length_ns), event)?;
        }
        Ok(())
    }

    /// Writes the beginnings and the ends of nested spans in the order of time. `spans` is sorted by start.
    fn write_nested_slices(&mut self, timeline: &Timeline, spans: &[&Span], track: u64) -> io::Result<()> {
        let to_unix_ns = |time_ns: u64| timeline.start_unix_ns.saturating_add(time_ns);
        let mut open_ends_ns: Vec<u64> = Vec::new();
        for span in spans {
            while let Some(end_ns) = open_ends_ns.pop_if(|end_ns| *end_ns <= span.start_ns) {
                self.write_slice_end(to_unix_ns(end_ns), track)?;
            }
            open_ends_ns.push(span.start_ns.saturating_add(span.length_ns));
            let name = timeline.region_names[span.region as usize].clone();
            let begin = Event { kind: proto::SLICE_BEGIN, track, name, ..Event::default() };
            self.write_event(to_unix_ns(span.start_ns), begin)?;
        }
        for end_ns in open_ends_ns.into_iter().rev() {
            self.write_slice_end(to_unix_ns(end_ns), track)?;
        }
        Ok(())
    }

    fn write_samples(
        &mut self,
        window: &'a Window,
        timeline: &'a Timeline,
        stack_ids: &mut StackIds,
    ) -> io::Result<()> {
        for sample in &timeline.samples {
            // The first packet that uses a stack also defines it.
            let mut interned = None;
            let stack = *stack_ids.entry(sample.stack).or_insert_with(|| {
                self.define_stack(window, sample.stack, interned.insert(Interned::default()))
            });
            let samples_on_cpu = self.samples_by_cpu.entry(sample.cpu).or_default();
            *samples_on_cpu += 1;
            let (pid, tid) = timeline.threads[sample.thread as usize];
            let perf_sample = proto::Sample {
                timebase_count: *samples_on_cpu,
                cpu: Some(sample.cpu),
                pid: self.task_id(&timeline.host, pid.0),
                tid: self.task_id(&timeline.host, tid.0),
                stack,
            };
            self.write_packet(Packet {
                time_ns: Some(timeline.start_unix_ns.saturating_add(sample.after_ns)),
                sample: Some(perf_sample),
                interned,
                flags: proto::NEEDS_STATE,
                ..Packet::default()
            })?;
        }
        Ok(())
    }

    /// Adds a stack to `interned`, with those of its frames and modules that are new, and returns its id.
    fn define_stack(&mut self, window: &'a Window, stack: ThreadStack, interned: &mut Interned) -> u32 {
        let tables = &window.profile.tables;
        let mut frames = Vec::new();
        for frame in tables.drawn_frames(stack.node) {
            let function = &tables.functions[frame.function];
            frames.push(self.intern_frame(frame_name(function), &function.module, interned));
        }
        if !stack.is_whole {
            frames.push(self.intern_frame(TRUNCATED_FRAME.into(), TRUNCATED_FRAME, interned));
        }
        frames.reverse();
        self.last_stack_id += 1;
        interned.stacks.push(proto::Stack { id: self.last_stack_id, frames });
        self.last_stack_id
    }

    /// Returns the id of a frame, and adds the frame and its module to `interned` if they are new.
    fn intern_frame(&mut self, name: String, module: &'a str, interned: &mut Interned) -> u32 {
        let (module_index, is_new_module) = self.modules.insert_full(module);
        let module_id = module_index as u32 + 1;
        if is_new_module {
            interned.module_names.push(proto::InternedString { id: module_id, text: module.into() });
            interned.modules.push(proto::Module { id: module_id, name: module_id });
        }
        let (index, is_new_frame) = self.frames.insert_full(FrameKey { name, module_id });
        let id = index as u32 + 1;
        if is_new_frame {
            interned.function_names.push(proto::InternedString { id, text: self.frames[index].name.clone() });
            interned.frames.push(proto::Frame { id, name: id, module: module_id, offset: id });
        }
        id
    }

    /// Returns the pid or the tid that a task of this host has in the trace, where it is a signed number.
    fn task_id(&mut self, host: &'a str, id: u32) -> u32 {
        let (host_index, _) = self.hosts.insert_full(host);
        id.wrapping_add(PIDS_PER_HOST.wrapping_mul(host_index as u32)) & i32::MAX.cast_unsigned()
    }

    /// Returns the id of a process's track. The name is used only if the track is new.
    fn intern_process_track(&mut self, pid: u32, name: String) -> io::Result<u64> {
        let process = Some(proto::Process { pid, name });
        self.intern_track(TrackKey::Process { pid }, Track { process, ..Track::default() })
    }

    /// Returns the id of a track, and writes its descriptor if the track is new.
    fn intern_track(&mut self, key: TrackKey, descriptor: Track) -> io::Result<u64> {
        let (index, is_new) = self.tracks.insert_full(key);
        let id = index as u64 + 1;
        if is_new {
            self.write_packet(Packet { track: Some(Track { id, ..descriptor }), ..Packet::default() })?;
        }
        Ok(id)
    }

    fn write_slice(&mut self, start_ns: u64, end_ns: u64, event: Event) -> io::Result<()> {
        let track = event.track;
        self.write_event(start_ns, Event { kind: proto::SLICE_BEGIN, ..event })?;
        self.write_slice_end(end_ns, track)
    }

    fn write_slice_end(&mut self, time_ns: u64, track: u64) -> io::Result<()> {
        self.write_event(time_ns, Event { kind: proto::SLICE_END, track, ..Event::default() })
    }

    fn write_event(&mut self, time_ns: u64, event: Event) -> io::Result<()> {
        self.write_packet(Packet { time_ns: Some(time_ns), event: Some(event), ..Packet::default() })
    }

    /// Writes a trace of one packet. Concatenated traces are one trace, so nothing needs to be buffered.
    fn write_packet(&mut self, packet: Packet) -> io::Result<()> {
        let trace = proto::Trace { packets: vec![Packet { sequence: 1, ..packet }] };
        self.out.write_all(&trace.encode_to_vec())
    }
}

/// Returns the totals and the caveats that Perfetto shows when the window's slice is selected.
fn window_annotations(window: &Window) -> Vec<Annotation> {
    let mut annotations = Vec::new();
    for counter in &window.counters {
        let json = CounterJson::of(counter);
        annotations.push(Annotation {
            name: counter.name.clone(),
            number: json.value,
            text: json.describe_missing(),
        });
    }
    for (number, caveat) in (1..).zip(caveats(window)) {
        annotations.push(Annotation::of_text(&format!("not seen {number}"), &caveat));
    }
    annotations
}
