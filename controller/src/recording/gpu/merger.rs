//! Collects the files' traces, and merges them once all files have been read.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use perftap_common::process::Tid;
use perftap_common::recording::frame::Mark;
use perftap_common::recording::gpu_trace::{self, Batch, Device};
use perftap_common::recording::window_file::WindowFile;

use super::device::{self, Class, Interval};
use super::file::{self, Activity, StackOf, Trace, TracedFile};
use super::idle::{self, IdleTimes};
use super::sums::{GpuSums, QueueTimeline, TimedWork, TracedDevice};
use super::totals::{Totals, TraceTotals};
use crate::recording::filter::Filter;
use crate::recording::sums::ThreadStack;
use crate::recording::tables::{IndexSet, TableInterner, intern};

const DAMAGED: &str =
    "a GPU trace is damaged, so some of its work is missing; restore the window from a copy";

#[derive(Default)]
pub struct GpuMerger {
    filter: Filter,
    keeps_timeline: bool,
    keeps_time_slices: bool,
    files: Vec<TracedFile>,
}

/// One device of a host, while that host's traces are being decoded.
struct DeviceState {
    result: TracedDevice,
    window_ns: Range<u64>,
    intervals: Vec<Interval>,
    /// The time from which all its work is known, or `None` while no trace says so.
    known_from_ns: Option<u64>,
    default_thread: u32,
    is_selected: bool,
    queues: Vec<QueueTimeline>,
}

/// The devices of one host, and its threads that launch work, each as the index of its file and its id.
#[derive(Default)]
struct HostState {
    devices: Vec<DeviceState>,
    launchers: IndexSet<(usize, Tid)>,
}

impl GpuMerger {
    pub fn new(filter: Filter, keeps_timeline: bool, keeps_time_slices: bool) -> Self {
        Self { filter, keeps_timeline, keeps_time_slices, files: Vec::new() }
    }

    /// Takes the file's traces. This must come before the filter has removed any sample.
    pub fn add_file(&mut self, file: &mut WindowFile, thread_names: &[u32], stack_of: StackOf<'_>) {
        self.files.extend(file::take(file, &self.filter, thread_names, stack_of));
    }

    /// Returns `None` unless some file's session traces GPUs.
    pub fn finish(
        mut self,
        tables: &mut TableInterner,
        thread_names: &mut IndexSet<String>,
    ) -> Option<GpuSums> {
        if self.files.is_empty() {
            return None;
        }
        let unknown_thread = intern(thread_names, "[unknown]".into());
        let mut files = std::mem::take(&mut self.files);
        files.sort_by(|one, other| one.host.cmp(&other.host));
        let mut totals = Totals::new(self.keeps_time_slices, unknown_thread);
        let (mut sums, mut has_damage) = (GpuSums::default(), files.iter().any(|file| file.has_damage));
        for files in files.chunk_by(|one, other| one.host == other.host) {
            let mut host = HostState::default();
            for (index, file) in files.iter().enumerate() {
                for trace in &file.traces {
                    let mut of_trace = TraceTotals::new(&mut totals, tables, file, trace, &self.filter);
                    has_damage |=
                        host.add_trace(index, file, trace, &mut of_trace, self.keeps_timeline).is_none();
                    of_trace.finish();
                }
            }
            let HostState { mut devices, launchers } = host;
            devices.retain(|device| device.is_selected);
            devices.sort_by_key(|state| (state.result.device.address, state.result.device.identity.clone()));
            for mut device in devices {
                let queues = std::mem::take(&mut device.queues).into_iter();
                sums.queues.extend(queues.map(|queue| QueueTimeline { device: sums.devices.len(), ..queue }));
                sums.devices.push(device.finish(files, &launchers, tables, unknown_thread));
            }
        }
        sums.warnings.extend(has_damage.then(|| DAMAGED.into()));
        totals.finish(&mut sums);
        Some(sums)
    }
}

impl HostState {
    /// Returns `None` if the trace is damaged. What comes before the damage is added, and the rest is not seen.
    fn add_trace(
        &mut self,
        file_index: usize,
        file: &TracedFile,
        trace: &Trace,
        totals: &mut TraceTotals<'_>,
        keeps_timeline: bool,
    ) -> Option<()> {
        let main_thread = intern(&mut self.launchers, (file_index, trace.pid.main_thread()));
        let devices: Vec<usize> =
            trace.tables.devices.iter().map(|device| self.device(file, trace, device, main_thread)).collect();
        let callers = trace.tables.call_sites.iter();
        let launchers: Vec<u32> =
            callers.map(|site| intern(&mut self.launchers, (file_index, site.tid))).collect();
        let mut queues: BTreeMap<(usize, u32), Vec<TimedWork>> = BTreeMap::new();
        let (mut known_from_ns, mut known_until_ns) = (Vec::new(), 0);

        let outcome = trace.batches.iter().try_for_each(|bytes| {
            let batch = gpu_trace::decode::<Batch>(bytes).filter(|batch| is_valid(batch, trace))?;
            totals.add_calls(&batch);
            let (serials, mut start_ns) = (HashMap::from_iter(batch.work_stacks.iter().copied()), 0_u64);
            for (index, work) in (0..).zip(&batch.work) {
                start_ns = start_ns.wrapping_add_signed(work.after_ns);
                let Some(part_ns) = clip(start_ns..start_ns.saturating_add(work.length_ns), &file.window_ns)
                else {
                    continue;
                };
                let site = &trace.tables.work_sites[work.site as usize];
                let (device, (class, timed)) = (
                    devices[site.device as usize],
                    totals.add_work(work, &part_ns, serials.get(&index), keeps_timeline),
                );
                let launch =
                    site.call.map(|call| (start_ns.saturating_sub(work.delay_ns), launchers[call as usize]));
                self.devices[device].intervals.push(Interval {
                    start_ns: part_ns.start,
                    end_ns: part_ns.end,
                    class,
                    launch,
                });
                if let Some(timed) = timed {
                    queues.entry((device, site.queue)).or_default().push(timed);
                }
            }
            for unseen in &batch.unseen {
                let affected =
                    unseen.device.map_or(&devices[..], |device| &devices[device as usize..=device as usize]);
                self.add_unseen(affected, unseen.start_ns..unseen.end_ns, file);
            }
            (known_from_ns, known_until_ns) = (batch.known_from_ns, batch.known_until_ns);
            Some(())
        });

        self.add_unseen(&devices, known_until_ns..trace.ended_ns.unwrap_or(u64::MAX), file);
        for (device, from_ns) in devices.iter().zip(known_from_ns) {
            // A process that has launched nothing in the trace says nothing about a device that others use.
            let known = &mut self.devices[*device].known_from_ns;
            *known = from_ns.max(*known);
        }
        for ((device, queue), work) in queues {
            self.devices[device].queues.push(QueueTimeline { device, pid: trace.pid, queue, work });
        }
        outcome
    }

    fn add_unseen(&mut self, devices: &[usize], times_ns: Range<u64>, file: &TracedFile) {
        let Some(Range { start: start_ns, end: end_ns }) = clip(times_ns, &file.window_ns) else { return };
        for device in devices {
            self.devices[*device].intervals.push(Interval {
                start_ns,
                end_ns,
                class: Class::Unseen,
                launch: None,
            });
        }
    }

    /// Returns the index of a device, and notes that the trace uses it.
    fn device(&mut self, file: &TracedFile, trace: &Trace, device: &Device, default_thread: u32) -> usize {
        let known = self.devices.iter().position(|known| known.result.device.identity == device.identity);
        let index = known.unwrap_or_else(|| {
            self.devices.push(DeviceState::new(file, device, default_thread));
            self.devices.len() - 1
        });
        let state = &mut self.devices[index];
        state.window_ns =
            state.window_ns.start.min(file.window_ns.start)..state.window_ns.end.max(file.window_ns.end);
        state.is_selected |= file.selected.as_ref().is_none_or(|(_, pids)| pids.contains(&trace.pid));
        state.result.pids.push(trace.pid);
        state.result.ranks.extend(trace.rank);
        index
    }
}

impl DeviceState {
    fn new(file: &TracedFile, device: &Device, default_thread: u32) -> Self {
        let result = TracedDevice {
            host: file.host.clone(),
            device: device.clone(),
            pids: Vec::new(),
            ranks: Vec::new(),
            time: Default::default(),
            queued_ns: 0,
            idle_in: Vec::new(),
        };
        let window_ns = file.window_ns.clone();
        Self {
            result,
            window_ns,
            intervals: Vec::new(),
            known_from_ns: None,
            default_thread,
            is_selected: false,
            queues: Vec::new(),
        }
    }

    fn finish(
        mut self,
        files: &[TracedFile],
        launchers: &IndexSet<(usize, Tid)>,
        tables: &mut TableInterner,
        unknown_thread: u32,
    ) -> TracedDevice {
        if let Some(Range { start: start_ns, end: end_ns }) =
            clip(0..self.known_from_ns.unwrap_or(u64::MAX), &self.window_ns)
        {
            self.intervals.push(Interval { start_ns, end_ns, class: Class::Unseen, launch: None });
        }
        let mut division = device::divide(&self.window_ns, &mut self.intervals, self.default_thread);
        division.gaps.sort_by_key(|(launcher, _)| *launcher);
        let mut result = TracedDevice { time: division.time, queued_ns: division.queued_ns, ..self.result };
        for gaps in division.gaps.chunk_by(|one, other| one.0 == other.0) {
            let (file, tid) = launchers[gaps[0].0 as usize];
            let (thread, mut times) = (&files[file].threads[&tid], IdleTimes::default());
            idle::attribute(gaps.iter().map(|(_, gap)| gap.clone()), &thread.evidence, &mut times);
            let thread_name = thread.name.unwrap_or(unknown_thread);
            for ((activity, region), time_ns) in times {
                let stack = match activity {
                    Activity::OnCpu(stack) | Activity::Blocked(Some(stack)) => stack,
                    Activity::Blocked(None) => ThreadStack {
                        is_waiting: true,
                        ..tables.placeholder(Mark::BlockedWithoutStack, thread_name)
                    },
                    Activity::Runnable => tables.placeholder(Mark::NotSampled, thread_name),
                };
                result.idle_in.push((stack, region, time_ns));
            }
        }
        result.idle_in.sort_unstable();
        result.pids.sort_unstable();
        result.pids.dedup();
        result.ranks.sort_unstable();
        result.ranks.dedup();
        result
    }
}

/// Returns the part of `times_ns` that is in the window. Work with no length has one if it lies there.
fn clip(times_ns: Range<u64>, window_ns: &Range<u64>) -> Option<Range<u64>> {
    let part = times_ns.start.max(window_ns.start)..times_ns.end.min(window_ns.end);
    (part.start < part.end || (times_ns.start == times_ns.end && window_ns.contains(&times_ns.start)))
        .then_some(part)
}

fn is_valid(batch: &Batch, Trace { tables, .. }: &Trace) -> bool {
    let is_below = |number: u32, length: usize| (number as usize) < length;
    let sites_of_calls =
        batch.calls.iter().map(|total| total.site).chain(batch.samples.iter().map(|sample| sample.site));
    batch.work.iter().all(|work| is_below(work.site, tables.work_sites.len()))
        && sites_of_calls.into_iter().all(|site| is_below(site, tables.call_sites.len()))
        && batch
            .unseen
            .iter()
            .filter_map(|unseen| unseen.device)
            .all(|device| is_below(device, tables.devices.len()))
        && batch.counters.iter().all(|total| is_below(total.kernel.max(total.counter), tables.names.len()))
}
