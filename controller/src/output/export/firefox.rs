//! The Firefox Profiler's processed format. Windows and regions are markers.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};
use std::time::Duration;

use fxprof_processed_profile::{
    CategoryColor, CategoryHandle, CpuDelta, Frame, FrameFlags, FrameInfo, MarkerFieldFlags,
    MarkerFieldFormat, MarkerLocations, MarkerTiming, ProcessHandle, Profile, ReferenceTimestamp,
    SamplingInterval, StackHandle, StaticSchemaMarker, StaticSchemaMarkerField, StringHandle, ThreadHandle,
    Timestamp,
};
use perftap_common::process::{Pid, Tid};

use super::{CUT, ThreadKey, caveats, qualified, sample_ns, thread_titles, title};
use crate::analysis::{Code, Counter, Site, Timeline, Window};
use crate::output::json;

const OPENING: &str = r#"{"meta":{"#;

/// Its name, and then its fields.
struct Marker<const IS_WINDOW: bool>([StringHandle; 3]);

const fn field(key: &'static str, label: &'static str) -> StaticSchemaMarkerField {
    StaticSchemaMarkerField {
        key,
        label,
        format: MarkerFieldFormat::String,
        flags: MarkerFieldFlags::empty(),
    }
}

impl<const IS_WINDOW: bool> StaticSchemaMarker for Marker<IS_WINDOW> {
    const UNIQUE_MARKER_TYPE_NAME: &'static str = if IS_WINDOW { "Window" } else { "Region" };
    const LOCATIONS: MarkerLocations = MarkerLocations::MARKER_CHART
        .union(MarkerLocations::MARKER_TABLE)
        .union(if IS_WINDOW { MarkerLocations::TIMELINE_OVERVIEW } else { MarkerLocations::empty() });
    const CHART_LABEL: Option<&'static str> = Some("{marker.name}");
    const FIELDS: &'static [StaticSchemaMarkerField] =
        if IS_WINDOW { &[field("counters", "Counters"), field("unseen", "Not seen")] } else { &[] };

    fn name(&self, _: &mut Profile) -> StringHandle {
        self.0[0]
    }

    fn category(&self, _: &mut Profile) -> CategoryHandle {
        CategoryHandle::OTHER
    }

    fn string_field_value(&self, index: u32) -> StringHandle {
        self.0[1 + index as usize]
    }

    fn number_field_value(&self, _: u32) -> f64 {
        0.0
    }
}

fn describe(counter: &Counter) -> String {
    match &counter.outcome {
        Ok(count) => format!("{} {} {}", counter.name, count.value, counter.unit.symbol()).trim_end().into(),
        Err(missing) => format!("{} {}", counter.name, json::status(missing)),
    }
}

struct Writer<'a> {
    profile: Profile,
    first_ns: u64,
    /// For the program's code, the kernel's, and a script's.
    categories: [CategoryHandle; 3],
    processes: HashMap<(&'a str, Pid), ProcessHandle>,
    threads: HashMap<ThreadKey<'a>, ThreadHandle>,
    thread_titles: HashMap<ThreadKey<'a>, String>,
}

impl<'a> Writer<'a> {
    fn time(&self, unix_ns: u64) -> Timestamp {
        Timestamp::from_nanos_since_reference(unix_ns.saturating_sub(self.first_ns))
    }

    fn during(&self, start_unix_ns: u64, length_ns: u64) -> MarkerTiming {
        MarkerTiming::Interval(self.time(start_unix_ns), self.time(start_unix_ns.saturating_add(length_ns)))
    }

    /// A window names only the threads that it began with or sampled. The others go by their numbers.
    fn thread(&mut self, host: &'a str, pid: Pid, tid: Tid, window: &Window) -> ThreadHandle {
        let (start, profile) = (self.time(window.start_unix_ns.unwrap_or(0)), &mut self.profile);
        *self.threads.entry((host, pid, tid)).or_insert_with(|| {
            let new = || profile.add_process(&format!("process {pid}"), pid.0, start);
            let process = *self.processes.entry((host, pid)).or_insert_with(new);
            let thread = profile.add_thread(process, tid.0, start, tid == pid.main_thread());
            profile.set_thread_name(thread, &format!("thread {tid}"));
            thread
        })
    }

    fn window(&mut self, window: &'a Window) {
        for process in &window.processes {
            for tid in process.threads.iter().map(|thread| thread.tid) {
                let thread = self.thread(&process.host, process.pid, tid, window);
                self.profile
                    .set_thread_name(thread, &self.thread_titles[&(&*process.host, process.pid, tid)]);
            }
            // The main thread's track shows the name of its process.
            let name = &self.thread_titles[&(&*process.host, process.pid, process.main_thread().tid)];
            self.profile
                .set_process_name(self.processes[&(&*process.host, process.pid)], &process.title_as(name));
        }
        self.mark(window);
        let mut stacks = HashMap::new();
        window.timelines.iter().for_each(|timeline| self.timeline(timeline, window, &mut stacks));
    }

    /// A marker needs a thread: each process's first, or the agents' where only CPUs were counted.
    fn mark(&mut self, window: &'a Window) {
        let Some((start_ns, length_ns)) = window.start_unix_ns.zip(window.duration_ns) else { return };
        let counters = window.counters.iter().map(describe).collect::<Vec<_>>().join(", ");
        let texts = [title(window), counters, caveats(window).collect::<Vec<_>>().join(". ")];
        let texts = texts.map(|text| self.profile.intern_string(&text));
        let firsts =
            window.processes.iter().map(|process| (&process.host, process.pid, process.threads[0].tid));
        let agents = window.series.iter().map(|series| (&series.host, series.pid, series.pid.main_thread()));
        let bearers: BTreeSet<_> =
            if window.processes.is_empty() { agents.collect() } else { firsts.collect() };
        for (host, pid, tid) in bearers {
            let thread = self.thread(host, pid, tid, window);
            self.profile.add_marker(thread, self.during(start_ns, length_ns), Marker::<true>(texts));
        }
    }

    fn timeline(
        &mut self,
        timeline: &'a Timeline,
        window: &Window,
        stacks: &mut HashMap<(ThreadHandle, Site), Option<StackHandle>>,
    ) {
        let (code, cpu_ns) = (&window.profile.code, sample_ns(window).unwrap_or(0));
        for moment in &timeline.moments {
            let (pid, tid) = timeline.threads[moment.thread as usize];
            let thread = self.thread(&timeline.host, pid, tid, window);
            let stack =
                *stacks.entry((thread, moment.site)).or_insert_with(|| self.stack(thread, moment.site, code));
            let time = self.time(timeline.start_unix_ns.saturating_add(moment.after_ns));
            self.profile.add_sample(
                thread,
                time,
                stack,
                CpuDelta::from_nanos(cpu_ns),
                moment.weight.try_into().unwrap_or(i32::MAX),
            );
        }
        for span in &timeline.spans {
            let thread = self.thread(&timeline.host, span.pid, span.tid, window);
            let name = self.profile.intern_string(&timeline.region_names[span.region as usize]);
            let timing = self.during(timeline.start_unix_ns.saturating_add(span.start_ns), span.length_ns);
            self.profile.add_marker(thread, timing, Marker::<false>([name; 3]));
        }
    }

    fn stack(&mut self, thread: ThreadHandle, site: Site, code: &Code) -> Option<StackHandle> {
        let functions = code.frames(site.node).map(|frame| &code.functions[frame.function]);
        let named = functions.map(|function| {
            (qualified(function), if function.is_kernels() { 1 } else { 2 * usize::from(function.is_jit) })
        });
        let frame = |(name, category): (String, usize)| FrameInfo {
            frame: Frame::Label(self.profile.intern_string(&name)),
            category_pair: self.categories[category].into(),
            flags: FrameFlags::empty(),
        };
        let frames: Vec<FrameInfo> =
            named.chain((!site.is_whole).then(|| (CUT.into(), 0))).map(frame).collect();
        self.profile.intern_stack_frames(thread, frames.into_iter().rev())
    }
}

pub fn write(windows: &[Window], out: &mut dyn Write) -> io::Result<()> {
    let first_ns = windows.iter().filter_map(|window| window.start_unix_ns).min().unwrap_or(0);
    let mut profile = Profile::new(
        windows.last().map_or("", |window| &window.session),
        ReferenceTimestamp::from_duration_since_unix_epoch(Duration::from_nanos(first_ns)),
        SamplingInterval::from_nanos(windows.iter().find_map(sample_ns).unwrap_or(1_000_000)),
    );
    profile.set_symbolicated(true);
    let categories = [
        ("User", CategoryColor::Yellow),
        ("Kernel", CategoryColor::Orange),
        ("Script", CategoryColor::Green),
    ];
    let categories = categories.map(|(name, colour)| profile.add_category(name, colour));
    let mut writer = Writer {
        profile,
        first_ns,
        categories,
        processes: HashMap::new(),
        threads: HashMap::new(),
        thread_titles: thread_titles(windows),
    };
    windows.iter().for_each(|window| writer.window(window));
    let mut sampled = windows.iter().filter(|window| !window.profile.stacks.is_empty());
    let text = if sampled.all(|window| sample_ns(window).is_some()) {
        serde_json::to_vec(&writer.profile)?
    } else {
        without_cpu_time(&writer.profile)?
    };
    // The library cannot say when profiling began and ended. Without that the profiler shows only from
    // the first sample to the last, and hides a window that has none.
    let ends = windows.iter().filter_map(|window| window.start_unix_ns?.checked_add(window.duration_ns?));
    match ends.max().zip(text.strip_prefix(OPENING.as_bytes())) {
        Some((end_ns, rest)) => {
            let end_ms = (end_ns - first_ns) as f64 / 1e6;
            write!(out, r#"{OPENING}"profilingStartTime":0,"profilingEndTime":{end_ms},"#)?;
            out.write_all(rest)
        }
        None => out.write_all(&text),
    }
}

/// Samples of an event that is no clock say nothing of CPU time, which the library would write as 0.
fn without_cpu_time(profile: &Profile) -> serde_json::Result<Vec<u8>> {
    let mut profile = serde_json::to_value(profile)?;
    for thread in profile["threads"].as_array_mut().into_iter().flatten() {
        thread["samples"].as_object_mut().and_then(|samples| samples.remove("threadCPUDelta"));
    }
    profile["meta"].as_object_mut().and_then(|meta| meta.remove("sampleUnits"));
    serde_json::to_vec(&profile)
}
