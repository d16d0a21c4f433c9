//! The Firefox Profiler's processed profile format. Windows, regions and the work of GPUs become markers.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};
use std::time::Duration;

use fxprof_processed_profile::{
    CategoryColor, CategoryHandle, CpuDelta, Frame, FrameFlags, FrameInfo, MarkerTiming, ProcessHandle,
    Profile, ReferenceTimestamp, SamplingInterval, StackHandle, ThreadHandle, Timestamp,
};
use perftap_common::process::Pid;

use super::exporter::{ExportRequest, Exporter, Layout};
use super::firefox_markers::{GpuMarker, RegionMarker, WindowMarker};
use super::shared::{
    ThreadKey, caveats, cpu_ns_per_sample, cpu_ns_per_weight, first_start_unix_ns, gap_title, idle_title,
    queue_title, session_name, thread_titles, window_title,
};
use crate::analysis::gpu::places;
use crate::analysis::{
    CounterTotal, FunctionKind, Gpu, ProcessSummary, StackTables, ThreadStack, Timeline, Window,
};
use crate::output::json::Availability;
use crate::output::stacks::{TRUNCATED_FRAME, frame_name};

pub const EXPORTER: Exporter = Exporter {
    name: "firefox",
    help: "For profiler.firefox.com",
    has_timeline: true,
    needs_stacks: true,
    mixes_samples: true,
    is_binary: false,
    supports_off_cpu: false,
    extension: "firefox.json",
    layout: Layout::WholeFile,
    write,
};

/// The format needs a sampling interval even if no window sampled a clock.
const DEFAULT_SAMPLING_INTERVAL_NS: u64 = 1_000_000;

/// The kernel's `PID_MAX_LIMIT`, which is above the id of every real thread.
const FIRST_QUEUE_TID: u32 = 1 << 22;

/// The text with which the library's JSON begins.
const JSON_PREFIX: &str = r#"{"meta":{"#;

fn write(request: &ExportRequest<'_>, out: &mut dyn Write) -> io::Result<()> {
    let windows = request.windows;
    let mut builder = ProfileBuilder::new(windows);
    for window in windows {
        builder.add_window(window);
    }
    let mut sampled = windows.iter().filter(|window| !window.profile.stacks.is_empty());
    let json = if sampled.all(|window| cpu_ns_per_sample(window).is_some()) {
        serde_json::to_vec(&builder.profile)?
    } else {
        serialize_without_cpu_time(&builder.profile)?
    };
    // The library cannot say when profiling began and ended, so those two fields are spliced in. Without
    // them the profiler shows only the time from the first sample to the last, and hides a window that has
    // no samples.
    let ends_ns = windows.iter().filter_map(Window::end_unix_ns);
    match (ends_ns.max(), json.strip_prefix(JSON_PREFIX.as_bytes())) {
        (Some(end_unix_ns), Some(rest)) => {
            let end_ms = (end_unix_ns - builder.origin_unix_ns) as f64 / 1e6;
            write!(out, r#"{JSON_PREFIX}"profilingStartTime":0,"profilingEndTime":{end_ms},"#)?;
            out.write_all(rest)
        }
        _ => out.write_all(&json),
    }
}

/// Samples of an event that is not a clock say nothing about CPU time, which the library would write as 0.
fn serialize_without_cpu_time(profile: &Profile) -> serde_json::Result<Vec<u8>> {
    let mut profile = serde_json::to_value(profile)?;
    for thread in profile["threads"].as_array_mut().into_iter().flatten() {
        if let Some(samples) = thread["samples"].as_object_mut() {
            samples.remove("threadCPUDelta");
        }
    }
    if let Some(meta) = profile["meta"].as_object_mut() {
        meta.remove("sampleUnits");
    }
    serde_json::to_vec(&profile)
}

/// The stacks of one window that the profile has already. The format has a stack table for each thread.
type StackCache = HashMap<(ThreadHandle, ThreadStack), Option<StackHandle>>;

struct ProfileBuilder<'a> {
    profile: Profile,
    /// The time that all timestamps are relative to.
    origin_unix_ns: u64,
    user_category: CategoryHandle,
    kernel_category: CategoryHandle,
    script_category: CategoryHandle,
    /// The processes by host and pid.
    processes: HashMap<(&'a str, Pid), ProcessHandle>,
    threads: HashMap<ThreadKey<'a>, ThreadHandle>,
    thread_titles: HashMap<ThreadKey<'a>, String>,
    /// A marker must belong to a thread, so each queue of a GPU is shown as one.
    gpu_queues: HashMap<(ProcessHandle, String), ThreadHandle>,
}

impl<'a> ProfileBuilder<'a> {
    fn new(windows: &'a [Window]) -> Self {
        let origin_unix_ns = first_start_unix_ns(windows);
        let interval_ns = windows.iter().find_map(cpu_ns_per_sample).unwrap_or(DEFAULT_SAMPLING_INTERVAL_NS);
        let mut profile = Profile::new(
            session_name(windows),
            ReferenceTimestamp::from_duration_since_unix_epoch(Duration::from_nanos(origin_unix_ns)),
            SamplingInterval::from_nanos(interval_ns),
        );
        profile.set_symbolicated(true);
        Self {
            user_category: profile.add_category("User", CategoryColor::Yellow),
            kernel_category: profile.add_category("Kernel", CategoryColor::Orange),
            script_category: profile.add_category("Script", CategoryColor::Green),
            profile,
            origin_unix_ns,
            processes: HashMap::new(),
            threads: HashMap::new(),
            thread_titles: thread_titles(windows),
            gpu_queues: HashMap::new(),
        }
    }

    fn add_window(&mut self, window: &'a Window) {
        for process in &window.processes {
            self.add_process(process, window);
        }
        self.add_window_markers(window);
        let mut stacks = StackCache::new();
        for timeline in &window.timelines {
            self.add_samples(timeline, window, &mut stacks);
            self.add_region_markers(timeline, window);
        }
        if let Some(gpu) = &window.gpu {
            self.add_gpu_markers(gpu, window);
        }
    }

    /// Adds a process and its threads if they are new, and gives them their names.
    fn add_process(&mut self, process: &'a ProcessSummary, window: &Window) {
        let (host, pid) = (&*process.host, process.pid);
        for thread in &process.threads {
            let key = ThreadKey { host, pid, tid: thread.tid };
            let handle = self.intern_thread(key, window);
            self.profile.set_thread_name(handle, &self.thread_titles[&key]);
        }
        // The profiler shows the name of the process on the track of its main thread.
        let main_title = &self.thread_titles[&ThreadKey { host, pid, tid: process.main_thread().tid }];
        self.profile.set_process_name(self.processes[&(host, pid)], &process.title_as(main_title));
    }

    /// Marks the window on the first thread of each process, since a marker must belong to a thread. A
    /// window that only counted on CPUs has no processes, and is marked on the threads of its agents.
    fn add_window_markers(&mut self, window: &'a Window) {
        let (Some(start_unix_ns), Some(duration_ns)) = (window.start_unix_ns, window.duration_ns) else {
            return;
        };
        let counters: Vec<String> = window.counters.iter().map(describe_counter).collect();
        let marker = WindowMarker {
            title: self.profile.intern_string(&window_title(window)),
            counters: self.profile.intern_string(&counters.join(", ")),
            caveats: self.profile.intern_string(&caveats(window).join(". ")),
        };
        let mut marked_threads = BTreeSet::new();
        for process in &window.processes {
            marked_threads.insert(ThreadKey {
                host: &process.host,
                pid: process.pid,
                tid: process.threads[0].tid,
            });
        }
        if marked_threads.is_empty() {
            for series in &window.series {
                marked_threads.insert(ThreadKey {
                    host: &series.host,
                    pid: series.pid,
                    tid: series.pid.main_thread(),
                });
            }
        }
        for key in marked_threads {
            let thread = self.intern_thread(key, window);
            self.profile.add_marker(thread, self.interval(start_unix_ns, duration_ns), marker);
        }
    }

    fn add_samples(&mut self, timeline: &'a Timeline, window: &Window, stacks: &mut StackCache) {
        let ns_per_weight = cpu_ns_per_weight(window);
        // The profiler counts whole samples. One at a lower rate counts as several, and its fraction is carried over.
        let weight_per_count = cpu_ns_per_sample(window)
            .zip(ns_per_weight)
            .and_then(|(sample, weight)| sample.checked_div(weight));
        let weight_per_count = weight_per_count.unwrap_or(1).max(1);
        let mut carried_weight = 0_u64;
        for sample in &timeline.samples {
            let (pid, tid) = timeline.threads[sample.thread as usize];
            let thread = self.intern_thread(ThreadKey { host: &timeline.host, pid, tid }, window);
            let stack = *stacks
                .entry((thread, sample.stack))
                .or_insert_with(|| self.intern_stack(thread, sample.stack, &window.profile.tables));
            let time = self.timestamp(timeline.start_unix_ns.saturating_add(sample.after_ns));
            let cpu_delta = CpuDelta::from_nanos(sample.weight.saturating_mul(ns_per_weight.unwrap_or(0)));
            let weight = carried_weight.saturating_add(sample.weight);
            carried_weight = weight % weight_per_count;
            let count = (weight / weight_per_count).try_into().unwrap_or(i32::MAX);
            self.profile.add_sample(thread, time, stack, cpu_delta, count);
        }
    }

    fn add_region_markers(&mut self, timeline: &'a Timeline, window: &Window) {
        for span in &timeline.spans {
            let thread =
                self.intern_thread(ThreadKey { host: &timeline.host, pid: span.pid, tid: span.tid }, window);
            let name = self.profile.intern_string(&timeline.region_names[span.region as usize]);
            let timing = self.interval(timeline.start_unix_ns.saturating_add(span.start_ns), span.length_ns);
            self.profile.add_marker(thread, timing, RegionMarker { name });
        }
    }

    fn add_gpu_markers(&mut self, gpu: &'a Gpu, window: &Window) {
        for queue in &gpu.sums.queues {
            let host = &gpu.sums.devices[queue.device].host;
            let thread = self.intern_gpu_track(host, queue.pid, queue_title(gpu, queue), window);
            for work in &queue.work {
                let marker = GpuMarker {
                    name: self.profile.intern_string(&work.name),
                    region: self.profile.intern_string(work.region.as_deref().unwrap_or_default()),
                    bytes: work.bytes,
                };
                self.profile.add_marker(thread, self.interval(work.start_unix_ns, work.length_ns), marker);
            }
        }
        for (index, device) in gpu.sums.devices.iter().enumerate() {
            for (gap, cause) in places::gaps(gpu, device) {
                let thread = self.intern_gpu_track(&device.host, gap.pid, idle_title(gpu, index), window);
                let marker = GpuMarker {
                    name: self.profile.intern_string(&gap_title(&cause)),
                    region: self.profile.intern_string(cause.region.unwrap_or_default()),
                    bytes: 0,
                };
                self.profile.add_marker(thread, self.interval(gap.start_unix_ns, gap.length_ns), marker);
            }
        }
    }

    /// Returns the thread that stands for a GPU's queue or for its idle time, and adds it if it is new.
    fn intern_gpu_track(&mut self, host: &'a str, pid: Pid, title: String, window: &Window) -> ThreadHandle {
        self.intern_thread(ThreadKey { host, pid, tid: pid.main_thread() }, window);
        let (process, start) =
            (self.processes[&(host, pid)], self.timestamp(window.start_unix_ns.unwrap_or(0)));
        let tid = FIRST_QUEUE_TID + self.gpu_queues.len() as u32;
        *self.gpu_queues.entry((process, title)).or_insert_with_key(|(_, title)| {
            let thread = self.profile.add_thread(process, tid, start, false);
            self.profile.set_thread_name(thread, title);
            self.profile.set_thread_show_markers_in_timeline(thread, true);
            thread
        })
    }

    /// Returns a thread's handle, and adds the thread and its process if they are new. They are called by
    /// their ids at first, since a window has names only for the threads that it began with or sampled.
    fn intern_thread(&mut self, key: ThreadKey<'a>, window: &Window) -> ThreadHandle {
        let ThreadKey { host, pid, tid } = key;
        let start = self.timestamp(window.start_unix_ns.unwrap_or(0));
        *self.threads.entry(key).or_insert_with(|| {
            let process = *self
                .processes
                .entry((host, pid))
                .or_insert_with(|| self.profile.add_process(&format!("process {pid}"), pid.0, start));
            let thread = self.profile.add_thread(process, tid.0, start, tid == pid.main_thread());
            self.profile.set_thread_name(thread, &format!("thread {tid}"));
            thread
        })
    }

    fn intern_stack(
        &mut self,
        thread: ThreadHandle,
        stack: ThreadStack,
        tables: &StackTables,
    ) -> Option<StackHandle> {
        let mut frames = Vec::new();
        for frame in tables.drawn_frames(stack.node) {
            let function = &tables.functions[frame.function];
            let category = if function.is_in_kernel() {
                self.kernel_category
            } else if function.kind != FunctionKind::Native {
                self.script_category
            } else {
                self.user_category
            };
            frames.push(self.label_frame(&frame_name(function), category));
        }
        if !stack.is_whole {
            frames.push(self.label_frame(TRUNCATED_FRAME, self.user_category));
        }
        self.profile.intern_stack_frames(thread, frames.into_iter().rev())
    }

    /// Returns a frame that has only a name, so that the profiler does not try to symbolicate it.
    fn label_frame(&mut self, name: &str, category: CategoryHandle) -> FrameInfo {
        FrameInfo {
            frame: Frame::Label(self.profile.intern_string(name)),
            category_pair: category.into(),
            flags: FrameFlags::empty(),
        }
    }

    fn timestamp(&self, unix_ns: u64) -> Timestamp {
        Timestamp::from_nanos_since_reference(unix_ns.saturating_sub(self.origin_unix_ns))
    }

    fn interval(&self, start_unix_ns: u64, duration_ns: u64) -> MarkerTiming {
        let end_unix_ns = start_unix_ns.saturating_add(duration_ns);
        MarkerTiming::Interval(self.timestamp(start_unix_ns), self.timestamp(end_unix_ns))
    }
}

fn describe_counter(counter: &CounterTotal) -> String {
    match &counter.outcome {
        Ok(count) => format!("{} {} {}", counter.name, count.value, counter.unit.symbol()).trim_end().into(),
        Err(missing) => format!("{} {}", counter.name, Availability::of_missing(missing)),
    }
}
