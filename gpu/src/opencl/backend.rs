//! Reads the times of the commands that have ended, from their events.

use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use perftap_common::clock;
use perftap_common::recording::gpu_trace::Device;

use super::dispatch::Handle;
use super::state::{Backlog, Command, State};
use crate::guard::lock;
use crate::tracer::{Backend, Collected, DeviceWork, LaunchTimes, Progress};

/// A few commands get an event even outside a trace, so that a long kernel which is running as a window opens is
/// seen. This many may in each interval between two calls of `tend`.
const SPARE_EVENTS: u32 = 32;

/// The statuses of a command. That of one which has failed is negative, and that of a queued one is the highest.
const COMPLETE: i32 = 0;
const RUNNING: i32 = 1;
const SUBMITTED: i32 = 2;

/// What must be added to each device's clock.
type Offsets = HashMap<Handle, i64>;

pub struct OpenCl {
    state: &'static State,
    queues: HashMap<Handle, QueueBacklog>,
    offsets_ns: Offsets,
}

#[derive(Default)]
struct QueueBacklog {
    commands: Backlog,
    /// The latest time at which the first of them was seen not to have begun.
    waiting_ns: u64,
}

impl OpenCl {
    pub fn new(state: &'static State) -> Self {
        state.spare_events.store(SPARE_EVENTS, Relaxed);
        Self { state, queues: HashMap::default(), offsets_ns: HashMap::default() }
    }

    /// Releases the events of the commands that have ended, after `visit` has seen each with its status.
    fn reap(&mut self, visit: &mut dyn FnMut(&mut Offsets, &Command, i32)) {
        let new = std::mem::take(&mut lock(&self.state.queues).new);
        for command in new {
            self.queues.entry(command.queue).or_default().commands.push_back(command);
        }
        for queue in self.queues.values_mut() {
            while let Some(command) = queue.commands.front() {
                match command.event.status() {
                    RUNNING => break,
                    SUBMITTED.. => {
                        queue.waiting_ns = clock::monotonic_ns();
                        break;
                    }
                    status => visit(&mut self.offsets_ns, command, status),
                }
                queue.commands.pop_front();
                self.state.pending.fetch_sub(1, Relaxed);
            }
        }
        self.queues.retain(|_, queue| !queue.commands.is_empty());
    }
}

/// Returns the times of a command that has ended with `status`.
fn progress_of(offsets_ns: &mut Offsets, command: &Command, status: i32) -> Progress {
    if status != COMPLETE {
        return Progress::NotRun;
    }
    let Some([queued, start, end]) =
        command.event.times().filter(|[_, start, end]| *start != 0 && start <= end)
    else {
        return Progress::Untimed;
    };
    // The command was queued during its call, which bounds the offset. It moves only as far as that demands.
    let [least, most] =
        [command.call_ns.start, command.call_ns.end].map(|ours| ours.wrapping_sub(queued).cast_signed());
    let offset_ns = offsets_ns.entry(command.device).or_insert(least);
    *offset_ns = (*offset_ns).min(most).max(least);
    Progress::Done {
        start_ns: start.saturating_add_signed(*offset_ns),
        end_ns: end.saturating_add_signed(*offset_ns),
    }
}

fn work_of(command: &Command, progress: Progress) -> DeviceWork {
    let Command { call, device, queue, bytes, .. } = *command;
    DeviceWork {
        call,
        device: device as u64,
        queue: queue as u64,
        kind: command.kind.clone(),
        bytes,
        progress,
    }
}

impl Backend for OpenCl {
    fn start(&mut self, _measurement: u32) -> Result<(), String> {
        self.tend();
        Ok(())
    }

    fn collect(&mut self, collected: &mut Collected, _launches: LaunchTimes<'_>, is_last: bool) {
        self.reap(&mut |offsets_ns, command, status| {
            collected.work.push(work_of(command, progress_of(offsets_ns, command, status)))
        });
        if !is_last {
            return;
        }
        for queue in self.queues.values() {
            for command in &queue.commands {
                let progress = match command.event.status() {
                    RUNNING => Progress::Running { after_ns: queue.waiting_ns.max(command.call_ns.start) },
                    SUBMITTED.. => Progress::NotRun,
                    status => progress_of(&mut self.offsets_ns, command, status),
                };
                collected.work.push(work_of(command, progress));
            }
        }
    }

    /// Only a command that has begun can be in the window.
    fn has_pending_work(&self) -> bool {
        self.queues
            .values()
            .any(|queue| queue.commands.front().is_some_and(|first| first.event.status() <= RUNNING))
    }

    fn stop(&mut self) {}

    fn tend(&mut self) {
        self.reap(&mut |_, _, _| {});
        let pending = self.state.pending.load(Relaxed).try_into().unwrap_or(u32::MAX);
        self.state.spare_events.store((2 * SPARE_EVENTS).saturating_sub(pending).min(SPARE_EVENTS), Relaxed);
    }

    fn may_have_earlier_work(&self) -> bool {
        self.state.has_unwatched_commands()
    }

    fn may_lose_records(&self) -> bool {
        false
    }

    fn devices_in_use(&mut self) -> Vec<u64> {
        lock(&self.state.queues).devices.keys().map(|device| *device as u64).collect()
    }

    fn describe_device(&mut self, key: u64) -> Device {
        lock(&self.state.queues).devices[&(key as Handle)].clone()
    }
}
