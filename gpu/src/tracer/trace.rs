//! Joins one trace's calls with their work, and makes batches of both. This file reads no clock, and sends nothing.

use std::ops::Range;

use foldhash::HashMap;
use perftap_common::gpu::buffer::MessageKind;
use perftap_common::recording::gpu_trace::{
    self, Batch, CallSample, CallTotal, Definitions, KernelCounter, Unseen, Work,
};

use super::backend::{Backend, Collected, DeviceWork, Progress};
use super::launches::{Launch, Launches};
use super::recorder::Call;
use super::roles::Role;
use super::tables::Tables;

/// A batch has at most this much work, so that several fit in the ring.
const MAX_BATCH_WORK: usize = 16_384;

pub struct Trace {
    /// The measurement's start and stop, each of which is `u64::MAX` until it has come.
    pub window_ns: Range<u64>,
    began_ns: u64,
    may_have_earlier_work: bool,
    tables: Tables,
    launches: Launches,
    /// The work whose calls had not ended at the last attempt to join it.
    early: Vec<DeviceWork>,
    batch: Batch,
    /// The start of the batch's latest work.
    last_start_ns: u64,
    call_totals: HashMap<u32, CallTotal>,
    counters: HashMap<(u32, u32), KernelCounter>,
    /// The end of the latest work on each queue.
    queue_ends_ns: HashMap<u32, u64>,
    /// The value for the next batch, which changes only at a flush.
    known_until_ns: u64,
    /// The work that has no times, and the work whose start is estimated.
    untimed: u64,
    unfinished: u64,
    has_reported_drops: bool,
    /// The messages that are ready for the agent.
    pub messages: Vec<(MessageKind, Vec<u8>)>,
}

impl Trace {
    pub fn new(began_ns: u64, may_have_earlier_work: bool) -> Self {
        Self {
            window_ns: Range { start: u64::MAX, end: u64::MAX },
            began_ns,
            may_have_earlier_work,
            tables: Tables::default(),
            launches: Launches::default(),
            early: Vec::new(),
            batch: Batch::default(),
            last_start_ns: 0,
            call_totals: HashMap::default(),
            counters: HashMap::default(),
            queue_ends_ns: HashMap::default(),
            known_until_ns: 0,
            untimed: 0,
            unfinished: 0,
            has_reported_drops: false,
            messages: Vec::new(),
        }
    }

    pub fn add_caveat(&mut self, caveat: String) {
        self.messages.push((MessageKind::Caveat, caveat.into_bytes()));
    }

    pub fn add_ended_call(&mut self, call: &Call) {
        let (site, is_wait) = self.add_call_time(call, call.end_ns);
        if let Some(sample) = call.sample {
            let length_ns = self.part_in_window(call.start_ns..call.end_ns).unwrap_or(0);
            self.batch.samples.push(CallSample {
                serial: sample.serial,
                site,
                length_ns,
                scale: sample.scale,
            });
        }
        if call.function.role != Role::Wait {
            self.launches.add(Launch {
                id: call.id,
                site,
                is_wait,
                times_ns: call.start_ns..call.end_ns,
                serial: call.sample.map(|sample| sample.serial),
                awaits_work: call.awaits_work,
                work_start_ns: 0,
            });
        }
    }

    /// Reports the time so far of a call that goes on, so that a call which never returns is seen too.
    pub fn add_open_call(&mut self, call: &mut Call, now_ns: u64) {
        self.add_call_time(call, now_ns);
        call.reported_until_ns = now_ns;
    }

    /// Returns the call's site, and whether it is a wait.
    fn add_call_time(&mut self, call: &Call, until_ns: u64) -> (u32, bool) {
        let is_wait = call.is_wait_by(until_ns);
        let site = self.tables.call_site(call, is_wait);
        if let Some(time_ns) = self.part_in_window(call.reported_until_ns..until_ns) {
            let is_first_part = call.reported_until_ns <= call.start_ns.max(self.window_ns.start);
            let total = self.call_total(site);
            total.calls += u64::from(is_first_part);
            total.time_ns += time_ns;
        }
        (site, is_wait)
    }

    fn call_total(&mut self, site: u32) -> &mut CallTotal {
        self.call_totals.entry(site).or_insert(CallTotal { site, ..CallTotal::default() })
    }

    fn part_in_window(&self, times_ns: Range<u64>) -> Option<u64> {
        times_ns.end.min(self.window_ns.end).checked_sub(times_ns.start.max(self.window_ns.start))
    }

    /// Has the back end collect. `take_calls` runs afterwards, so that the calls of the new work are known.
    pub fn collect(
        &mut self,
        backend: &mut dyn Backend,
        now_ns: u64,
        is_last: bool,
        take_calls: &mut dyn FnMut(&mut Self),
    ) {
        let mut collected = Collected::default();
        backend.collect(&mut collected, &|id| Some(self.launches.get(id)?.times_ns.clone()), is_last);
        take_calls(self);
        if self.tables.devices.is_empty() || is_last {
            for key in backend.devices_in_use() {
                self.device(backend, key);
            }
        }
        let mut work = std::mem::take(&mut self.early);
        for new in collected.work {
            if is_last || self.launches.get(new.call).is_some() {
                work.push(new);
            } else {
                self.early.push(new);
            }
        }
        // The end of a queue's finished work bounds the start of the rest.
        let is_done = |work: &&DeviceWork| matches!(work.progress, Progress::Done { .. });
        for work in work.iter().filter(is_done).chain(work.iter().filter(|work| !is_done(work))) {
            self.add_work(backend, work, now_ns, is_last);
        }
        for reading in collected.counters.iter().filter(|reading| self.window_ns.contains(&reading.end_ns)) {
            let (kernel, counter) = (self.tables.name(&reading.kernel), self.tables.name(&reading.counter));
            let total = self.counters.entry((kernel, counter)).or_insert(KernelCounter {
                kernel,
                counter,
                calls: 0,
                sum: 0.0,
            });
            (total.calls, total.sum) = (total.calls + 1, total.sum + reading.value);
        }
        for caveat in collected.caveats {
            self.add_caveat(caveat);
        }
        if let Some(library) = collected.dropped_by
            && !std::mem::replace(&mut self.has_reported_drops, true)
        {
            self.add_caveat(format!("{library} has dropped records, so some kernels and copies are missing"));
        }
        if is_last || backend.may_lose_records() {
            self.launches.give_up(now_ns, self.window_ns.end, is_last, &mut self.batch.unseen);
        }
    }

    fn device(&mut self, backend: &mut dyn Backend, key: u64) -> u32 {
        let device = self.tables.device(key, || backend.describe_device(key));
        self.batch
            .known_from_ns
            .resize(self.tables.devices.len(), (!self.may_have_earlier_work).then_some(0));
        device
    }

    fn add_work(&mut self, backend: &mut dyn Backend, work: &DeviceWork, now_ns: u64, is_last: bool) {
        let (device, queue) = (self.device(backend, work.device), self.tables.queue(work.device, work.queue));
        let launched_ns = self.launches.get(work.call).map_or(self.began_ns, |launch| launch.times_ns.start);
        let earliest_ns = launched_ns.max(self.queue_ends_ns.get(&queue).copied().unwrap_or(0));
        let times_ns = match work.progress {
            Progress::Done { start_ns, end_ns } => start_ns..end_ns,
            Progress::Running { after_ns } => {
                let start_ns = after_ns.max(earliest_ns).min(now_ns);
                self.unfinished += u64::from(start_ns < self.window_ns.end);
                start_ns..now_ns
            }
            Progress::NotRun => {
                self.launches.answer(work.call, 0);
                return;
            }
            Progress::Untimed => {
                // Before the end, the queue's latest work may have come after this.
                let start_ns = if is_last { earliest_ns } else { launched_ns };
                if start_ns < self.window_ns.end {
                    self.untimed += 1;
                    let unseen = Unseen { device: Some(device), start_ns, end_ns: now_ns };
                    let covers = |last: &Unseen| {
                        last.device == unseen.device && last.start_ns <= start_ns && last.end_ns >= now_ns
                    };
                    if !self.batch.unseen.last().is_some_and(covers) {
                        self.batch.unseen.push(unseen);
                    }
                }
                self.launches.answer(work.call, 0);
                return;
            }
        };
        let queue_end_ns = self.queue_ends_ns.entry(queue).or_default();
        *queue_end_ns = times_ns.end.max(*queue_end_ns);
        let known_from_ns = &mut self.batch.known_from_ns[device as usize];
        *known_from_ns = Some(known_from_ns.unwrap_or(u64::MAX).min(times_ns.start));
        self.add_timed_work(work, times_ns, device, queue);
    }

    fn add_timed_work(&mut self, work: &DeviceWork, times_ns: Range<u64>, device: u32, queue: u32) {
        let launch = self.launches.answer(work.call, times_ns.start);
        if times_ns.end < self.began_ns || times_ns.start >= self.window_ns.end {
            return;
        }
        let (call, serial) = (launch.map(|launch| launch.site), launch.and_then(|launch| launch.serial));
        let delay_ns = launch.map_or(0, |launch| times_ns.start.saturating_sub(launch.times_ns.end));
        let waiter = launch
            .filter(|launch| launch.is_wait && delay_ns == 0)
            .map(|launch| (launch.site, launch.times_ns.clone()));
        if let Some((site, call_ns)) = waiter
            && let Some(part_ns) = self.part_in_window(call_ns.clone())
        {
            let share = part_ns as f64 / (call_ns.end - call_ns.start) as f64;
            self.call_total(site).bytes +=
                if share < 1.0 { (work.bytes as f64 * share) as u64 } else { work.bytes };
        }
        self.batch.work_stacks.extend(serial.map(|serial| (self.batch.work.len() as u32, serial)));
        self.batch.work.push(Work {
            site: self.tables.work_site(&work.kind, device, queue, call),
            after_ns: times_ns.start.wrapping_sub(self.last_start_ns).cast_signed(),
            length_ns: times_ns.end - times_ns.start,
            delay_ns,
            bytes: work.bytes,
        });
        self.last_start_ns = times_ns.start;
        if self.batch.work.len() == MAX_BATCH_WORK {
            self.encode_batch();
        }
    }

    /// Whether some launch from before the stop still awaits its work.
    pub fn is_waiting(&mut self) -> bool {
        !self.early.is_empty()
            || self.launches.oldest_unsettled_ns().is_some_and(|start_ns| start_ns < self.window_ns.end)
    }

    /// Makes the messages for all that is new. Every call that had launched work by `known_ns` must have been added.
    pub fn flush(&mut self, known_ns: u64) {
        let early_ns = self.early.iter().filter_map(|work| match work.progress {
            Progress::Done { start_ns, .. } => Some(start_ns),
            _ => None,
        });
        self.known_until_ns = early_ns.chain(self.launches.oldest_unsettled_ns()).fold(known_ns, u64::min);
        self.encode_batch();
    }

    /// Says what the trace lacks. `api` is the runtime's name.
    pub fn add_final_caveats(&mut self, api: &str) {
        let (lost, untimed, unfinished) = (self.launches.lost, self.untimed, self.unfinished);
        if lost > 0 {
            self.add_caveat(format!(
                "{api} gave no record of {lost} of a process's launches, as when they were still queued at the end or \
                 another profiler has taken over; their time is not seen"
            ));
        }
        if untimed > 0 {
            self.add_caveat(format!(
                "{api} gave no times for {untimed} of a process's kernels and copies, as when they were unfinished at \
                 the end; their time is not seen"
            ));
        }
        if unfinished > 0 {
            self.add_caveat(
                "a kernel or a copy was still running well after the window, so its start is an estimate"
                    .into(),
            );
        }
        if self.tables.is_full {
            self.add_caveat(
                "a process has too many different kernels, regions or threads, so some are not told apart"
                    .into(),
            );
        }
    }

    fn encode_batch(&mut self) {
        let definitions = std::mem::take(&mut self.tables.new);
        if definitions != Definitions::default() {
            self.messages.push((MessageKind::Definitions, gpu_trace::encode(&definitions)));
        }
        let next = Batch { known_from_ns: self.batch.known_from_ns.clone(), ..Batch::default() };
        let mut batch = std::mem::replace(&mut self.batch, next);
        batch.calls.extend(self.call_totals.drain().map(|(_, total)| total));
        batch.counters.extend(self.counters.drain().map(|(_, total)| total));
        (batch.known_until_ns, self.last_start_ns) = (self.known_until_ns, 0);
        self.messages.push((MessageKind::Batch, gpu_trace::encode(&batch)));
    }
}
