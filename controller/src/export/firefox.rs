//! The Firefox Profiler's processed format. Windows and regions are markers.

use std::collections::HashMap;
use std::io::{self, Write};
use std::time::Duration;

use fxprof_processed_profile::{
    CategoryColor, CategoryHandle, CpuDelta, Frame, FrameFlags, FrameInfo, MarkerTiming, ProcessHandle,
    Profile, ReferenceTimestamp, SamplingInterval, StackHandle, StaticSchemaMarker, StaticSchemaMarkerField,
    StringHandle, ThreadHandle, Timestamp,
};

use super::{CUT, qualified, title};
use crate::analysis::{Code, Rate, Site, Thread, Timeline, Window};

struct Marker(StringHandle);

impl StaticSchemaMarker for Marker {
    const UNIQUE_MARKER_TYPE_NAME: &'static str = "perftap";
    const FIELDS: &'static [StaticSchemaMarkerField] = &[];

    fn name(&self, _: &mut Profile) -> StringHandle {
        self.0
    }

    fn category(&self, _: &mut Profile) -> CategoryHandle {
        CategoryHandle::OTHER
    }

    fn string_field_value(&self, _: u32) -> StringHandle {
        self.0
    }

    fn number_field_value(&self, _: u32) -> f64 {
        0.0
    }
}

struct Writer<'a> {
    profile: Profile,
    first_ns: u64,
    /// For the program's code, the kernel's, and a script's.
    categories: [CategoryHandle; 3],
    processes: HashMap<(&'a str, u32), ProcessHandle>,
    threads: HashMap<(&'a str, u32, u32), ThreadHandle>,
}

impl<'a> Writer<'a> {
    fn time(&self, unix_ns: u64) -> Timestamp {
        Timestamp::from_nanos_since_reference(unix_ns.saturating_sub(self.first_ns))
    }

    fn mark(&mut self, thread: ThreadHandle, name: &str, start_unix_ns: u64, length_ns: u64) {
        let timing = MarkerTiming::Interval(
            self.time(start_unix_ns),
            self.time(start_unix_ns.saturating_add(length_ns)),
        );
        let marker = Marker(self.profile.intern_string(name));
        self.profile.add_marker(thread, timing, marker);
    }

    fn window(&mut self, window: &'a Window) {
        let start = self.time(window.start_unix_ns.unwrap_or(0));
        for process in &window.processes {
            let (host, profile) = (process.host.as_str(), &mut self.profile);
            let handle = *self
                .processes
                .entry((host, process.pid.0))
                .or_insert_with(|| profile.add_process(&process.title(), process.pid.0, start));
            for (index, Thread { tid, name, .. }) in process.threads.iter().enumerate() {
                let new = || self.profile.add_thread(handle, tid.0, start, *tid == process.pid.main_thread());
                let thread = *self.threads.entry((host, process.pid.0, tid.0)).or_insert_with(new);
                self.profile.set_thread_name(thread, name);
                if let Some((start_ns, length_ns)) =
                    window.start_unix_ns.zip(window.duration_ns).filter(|_| index == 0)
                {
                    self.mark(thread, &title(window), start_ns, length_ns);
                }
            }
        }
        let mut stacks = HashMap::new();
        window
            .timelines
            .iter()
            .for_each(|timeline| self.timeline(timeline, &window.profile.code, &mut stacks));
    }

    fn timeline(
        &mut self,
        timeline: &Timeline,
        code: &Code,
        stacks: &mut HashMap<(ThreadHandle, Site), Option<StackHandle>>,
    ) {
        let thread_of = |threads: &HashMap<(&str, u32, u32), ThreadHandle>, pid: u32, tid: u32| {
            threads.get(&(&*timeline.host, pid, tid)).copied()
        };
        for moment in &timeline.moments {
            let (pid, tid) = timeline.threads[moment.thread as usize];
            let Some(thread) = thread_of(&self.threads, pid.0, tid.0) else { continue };
            let stack =
                *stacks.entry((thread, moment.site)).or_insert_with(|| self.stack(thread, moment.site, code));
            let time = self.time(timeline.start_unix_ns.saturating_add(moment.after_ns));
            self.profile.add_sample(
                thread,
                time,
                stack,
                CpuDelta::ZERO,
                moment.weight.try_into().unwrap_or(i32::MAX),
            );
        }
        for span in &timeline.spans {
            if let Some(thread) = thread_of(&self.threads, span.pid.0, span.tid.0) {
                self.mark(
                    thread,
                    &timeline.region_names[span.region as usize],
                    timeline.start_unix_ns.saturating_add(span.start_ns),
                    span.length_ns,
                );
            }
        }
    }

    fn stack(&mut self, thread: ThreadHandle, site: Site, code: &Code) -> Option<StackHandle> {
        let functions = code.frames(site.node).map(|frame| &code.functions[frame.function]);
        let named = functions.map(|function| {
            (
                qualified(function),
                if function.module == "[kernel]" { 1 } else { 2 * usize::from(function.is_jit) },
            )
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
    let hertz = windows.iter().find_map(|window| {
        if let Rate::Hertz(hertz) = window.sampling.as_ref()?.rate { Some(hertz) } else { None }
    });
    let mut profile = Profile::new(
        windows.last().map_or("", |window| &window.session),
        ReferenceTimestamp::from_duration_since_unix_epoch(Duration::from_nanos(first_ns)),
        SamplingInterval::from_nanos(1_000_000_000 / hertz.unwrap_or(1000).max(1)),
    );
    profile.set_symbolicated(true);
    let categories = [
        ("User", CategoryColor::Yellow),
        ("Kernel", CategoryColor::Orange),
        ("Script", CategoryColor::Green),
    ];
    let categories = categories.map(|(name, colour)| profile.add_category(name, colour));
    let mut writer =
        Writer { profile, first_ns, categories, processes: HashMap::new(), threads: HashMap::new() };
    windows.iter().for_each(|window| writer.window(window));
    Ok(serde_json::to_writer(out, &writer.profile)?)
}
