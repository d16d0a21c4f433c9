//! Puts the work of one host's traces on its devices.
//!
//! Each batch is decoded twice, so that only a little work is in memory at a time. The first pass goes trace by trace,
//! and makes the totals. The second goes in the order of time, and divides each device's time.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::Mark;
use perftap_common::recording::gpu_trace::{self, Batch, Device, Work};

use super::device::{Class, Divider, Gap, Interval};
use super::file::{Activity, Trace, TracedFile};
use super::idle::{Attribution, IdleTimes};
use super::sums::{GpuSums, IdleGap, QueueTimeline, RegionPath, TimedWork, TracedDevice};
use super::totals::TraceTotals;
use crate::recording::sums::ThreadStack;
use crate::recording::tables::{IndexSet, TableInterner, intern};

/// A device's intervals are sorted once there are this many, or twice as many as the last time has left.
const MIN_SORTED: usize = 1 << 14;

pub struct Host<'a> {
    files: &'a [TracedFile],
    devices: Vec<DeviceState>,
    /// The threads that launch work, each as the index of its file and its id.
    launchers: IndexSet<(usize, Tid)>,
    /// For each trace, what the second pass needs.
    traces: Vec<TraceSites<'a>>,
    /// Each batch that has work in the window: the start of its earliest, the index of its trace, and its bytes.
    batches: Vec<(u64, usize, &'a [u8])>,
}

struct TraceSites<'a> {
    window_ns: &'a Range<u64>,
    /// For each work site, its device, its class and its launcher.
    sites: Vec<(usize, Class, Option<u32>)>,
}

struct DeviceState {
    result: TracedDevice,
    window_ns: Range<u64>,
    /// The stretches that are not seen.
    unseen: Vec<Range<u64>>,
    /// The time from which all its work is known, or `None` while no trace says so.
    known_from_ns: Option<u64>,
    /// The start of its first work and the thread that has launched that. With no work, it is a main thread.
    first_launch: (u64, u32),
    is_selected: bool,
    /// For each launcher of its work, the process. This is empty unless a timeline is kept.
    timed_launchers: HashMap<u32, Pid>,
    queues: Vec<QueueTimeline>,
}

impl<'a> Host<'a> {
    pub fn new(files: &'a [TracedFile]) -> Self {
        Self {
            files,
            devices: Vec::new(),
            launchers: IndexSet::default(),
            traces: Vec::new(),
            batches: Vec::new(),
        }
    }

    /// Returns `None` if the trace is damaged. What comes before the damage is added, and the rest is not seen.
    pub fn add_trace(
        &mut self,
        file_index: usize,
        trace: &'a Trace,
        totals: &mut TraceTotals<'_>,
        keeps_timeline: bool,
    ) -> Option<()> {
        let file = &self.files[file_index];
        let main_thread = intern(&mut self.launchers, (file_index, trace.pid.main_thread()));
        let devices: Vec<usize> =
            trace.tables.devices.iter().map(|device| self.device(file, trace, device, main_thread)).collect();
        let mut sites = Vec::new();
        for (index, site) in trace.tables.work_sites.iter().enumerate() {
            let tid = site.call.map(|call| trace.tables.call_sites[call as usize].tid);
            let launcher = tid.map(|tid| intern(&mut self.launchers, (file_index, tid)));
            sites.push((devices[site.device as usize], totals.class(index), launcher));
        }
        if keeps_timeline {
            for (device, _, launcher) in &sites {
                let launchers = [launcher.unwrap_or(main_thread), main_thread];
                self.devices[*device].timed_launchers.extend(launchers.map(|launcher| (launcher, trace.pid)));
            }
        }
        let mut queues: BTreeMap<(usize, u32), Vec<TimedWork>> = BTreeMap::new();
        let (mut known_from_ns, mut known_until_ns) = (Vec::new(), 0);

        let outcome = trace.batches.iter().try_for_each(|bytes| {
            let batch = gpu_trace::decode::<Batch>(bytes).filter(|batch| is_valid(batch, trace))?;
            totals.add_calls(&batch);
            let (serials, mut earliest_ns) =
                (HashMap::from_iter(batch.work_stacks.iter().copied()), u64::MAX);
            for (index, work, _, part_ns) in work_in_window(&batch, &file.window_ns) {
                let (device, _, launcher) = sites[work.site as usize];
                earliest_ns = earliest_ns.min(part_ns.start);
                if let Some(launcher) = launcher {
                    let first_launch = &mut self.devices[device].first_launch;
                    *first_launch = (part_ns.start, launcher).min(*first_launch);
                }
                if let Some(timed) = totals.add_work(work, &part_ns, serials.get(&index), keeps_timeline) {
                    let queue = trace.tables.work_sites[work.site as usize].queue;
                    queues.entry((device, queue)).or_default().push(timed);
                }
            }
            if earliest_ns != u64::MAX {
                self.batches.push((earliest_ns, self.traces.len(), bytes));
            }
            for unseen in &batch.unseen {
                let affected =
                    unseen.device.map_or(&devices[..], |device| &devices[device as usize..=device as usize]);
                self.add_unseen(affected, unseen.start_ns..unseen.end_ns, file);
            }
            (known_from_ns, known_until_ns) = (batch.known_from_ns, batch.known_until_ns);
            Some(())
        });

        self.traces.push(TraceSites { window_ns: &file.window_ns, sites });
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
        for device in devices {
            self.devices[*device].unseen.extend(clip(times_ns.clone(), &file.window_ns));
        }
    }

    /// Returns the index of a device, and notes that the trace uses it.
    fn device(&mut self, file: &TracedFile, trace: &Trace, device: &Device, main_thread: u32) -> usize {
        let known = self.devices.iter().position(|known| known.result.device.identity == device.identity);
        let index = known.unwrap_or_else(|| {
            self.devices.push(DeviceState::new(file, device, main_thread));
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

    /// Makes the second pass, and adds the devices that the filter selects to `sums`.
    pub fn finish(mut self, sums: &mut GpuSums, tables: &mut TableInterner, unknown_thread: u32) {
        let mut sweeps: Vec<Sweep<'_>> =
            self.devices.iter().map(|device| Sweep::new(device, self.files, &self.launchers)).collect();
        self.batches.sort_by_key(|(earliest_ns, ..)| *earliest_ns);
        for (earliest_ns, trace, bytes) in self.batches {
            for sweep in sweeps.iter_mut().filter(|sweep| sweep.pending.len() >= sweep.max_pending) {
                sweep.advance(earliest_ns);
            }
            let (batch, trace) = (gpu_trace::decode(bytes).unwrap_or_default(), &self.traces[trace]);
            for (_, work, start_ns, part_ns) in work_in_window(&batch, trace.window_ns) {
                let (device, class, launcher) = trace.sites[work.site as usize];
                let launch = launcher.map(|launcher| (start_ns.saturating_sub(work.delay_ns), launcher));
                sweeps[device].pending.push(Interval {
                    start_ns: part_ns.start,
                    end_ns: part_ns.end,
                    class,
                    launch,
                });
            }
        }
        let mut devices: Vec<_> =
            self.devices.into_iter().zip(sweeps).filter(|(device, _)| device.is_selected).collect();
        devices.sort_by_key(|(state, _)| (state.result.device.address, state.result.device.identity.clone()));
        for (DeviceState { mut result, queues, .. }, sweep) in devices {
            sweep.finish(&mut result, tables, unknown_thread);
            result.pids.sort_unstable();
            result.pids.dedup();
            result.ranks.sort_unstable();
            result.ranks.dedup();
            sums.queues.extend(
                queues.into_iter().map(|queue| QueueTimeline { device: sums.devices.len(), ..queue }),
            );
            sums.devices.push(result);
        }
    }
}

impl DeviceState {
    fn new(file: &TracedFile, device: &Device, main_thread: u32) -> Self {
        let result = TracedDevice {
            host: file.host.clone(),
            device: device.clone(),
            pids: Vec::new(),
            ranks: Vec::new(),
            time: Default::default(),
            queued_ns: 0,
            idle_in: Vec::new(),
            gaps: Vec::new(),
        };
        let window_ns = file.window_ns.clone();
        Self {
            result,
            window_ns,
            unseen: Vec::new(),
            known_from_ns: None,
            first_launch: (u64::MAX, main_thread),
            is_selected: false,
            timed_launchers: HashMap::default(),
            queues: Vec::new(),
        }
    }
}

/// One device during the second pass.
struct Sweep<'a> {
    files: &'a [TracedFile],
    launchers: &'a IndexSet<(usize, Tid)>,
    /// The intervals that some later batch may still have work before.
    pending: Vec<Interval>,
    max_pending: usize,
    divider: Divider,
    by_launcher: HashMap<u32, Attribution<'a>>,
    timed_launchers: HashMap<u32, Pid>,
}

impl<'a> Sweep<'a> {
    fn new(device: &DeviceState, files: &'a [TracedFile], launchers: &'a IndexSet<(usize, Tid)>) -> Self {
        let before_known = clip(0..device.known_from_ns.unwrap_or(u64::MAX), &device.window_ns);
        let unseen = device.unseen.iter().chain(&before_known);
        let pending = unseen.map(|times| Interval {
            start_ns: times.start,
            end_ns: times.end,
            class: Class::Unseen,
            launch: None,
        });
        Self {
            files,
            launchers,
            pending: pending.collect(),
            max_pending: MIN_SORTED,
            divider: Divider::new(device.window_ns.clone(), device.first_launch.1),
            by_launcher: HashMap::default(),
            timed_launchers: device.timed_launchers.clone(),
        }
    }

    /// Takes the intervals that start by `until_ns`. No later batch may have an earlier one.
    fn advance(&mut self, until_ns: u64) {
        self.pending.sort_by_key(|interval| interval.start_ns);
        let due = self.pending.partition_point(|interval| interval.start_ns <= until_ns);
        for index in 0..due {
            if let Some(gap) = self.divider.add(&self.pending[index]) {
                self.add_gap(gap);
            }
        }
        self.pending.drain(..due);
        self.max_pending = MIN_SORTED.max(2 * self.pending.len());
    }

    fn add_gap(&mut self, (launcher, gap): Gap) {
        let attribution = self.by_launcher.entry(launcher).or_insert_with(|| {
            let (file, tid) = self.launchers[launcher as usize];
            let mut attribution = Attribution::new(&self.files[file].threads[&tid].evidence);
            attribution.gaps = self.timed_launchers.contains_key(&launcher).then(Vec::new);
            attribution
        });
        attribution.add(gap);
    }

    fn finish(mut self, result: &mut TracedDevice, tables: &mut TableInterner, unknown_thread: u32) {
        self.advance(u64::MAX);
        self.add_gap(self.divider.last_gap());
        (result.time, result.queued_ns) = (self.divider.time(), self.divider.queued_ns);
        for (launcher, mut attribution) in BTreeMap::from_iter(self.by_launcher) {
            let (file, tid) = self.launchers[launcher as usize];
            let file = &self.files[file];
            let thread_name = file.threads[&tid].name.unwrap_or(unknown_thread);
            for (gap, times) in attribution.gaps.take().unwrap_or_default() {
                result.gaps.push(IdleGap {
                    pid: self.timed_launchers[&launcher],
                    start_unix_ns: file
                        .start_unix_ns
                        .wrapping_add(gap.start.wrapping_sub(file.window_ns.start)),
                    length_ns: gap.end - gap.start,
                    idle_in: with_stacks(times, tables, thread_name),
                });
            }
            result.idle_in.extend(with_stacks(attribution.finish(), tables, thread_name));
        }
        result.idle_in.sort_unstable();
        result.gaps.sort_by_key(|gap| gap.start_unix_ns);
    }
}

/// Gives each activity its stack, which is a placeholder if it has none.
fn with_stacks(
    times: IdleTimes,
    tables: &mut TableInterner,
    thread_name: u32,
) -> Vec<(ThreadStack, RegionPath, u64)> {
    let mut stacks = Vec::new();
    for ((activity, region), time_ns) in times {
        let stack = match activity {
            Activity::OnCpu(stack) | Activity::Blocked(Some(stack)) => stack,
            Activity::Blocked(None) => {
                ThreadStack { is_waiting: true, ..tables.placeholder(Mark::BlockedWithoutStack, thread_name) }
            }
            Activity::Runnable => tables.placeholder(Mark::NotSampled, thread_name),
        };
        stacks.push((stack, region, time_ns));
    }
    stacks.sort_unstable();
    stacks
}

/// Returns the work that has a part in the window, each with its index in the batch, its start, and that part.
fn work_in_window<'a>(
    batch: &'a Batch,
    window_ns: &'a Range<u64>,
) -> impl Iterator<Item = (u32, &'a Work, u64, Range<u64>)> {
    let mut start_ns = 0_u64;
    (0..).zip(&batch.work).filter_map(move |(index, work)| {
        start_ns = start_ns.wrapping_add_signed(work.after_ns);
        Some((index, work, start_ns, clip(start_ns..start_ns.saturating_add(work.length_ns), window_ns)?))
    })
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
