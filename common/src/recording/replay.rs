//! Says how each kind of recording frame is retained by the flight recorder, and how it is replayed.
//!
//! The flight recorder holds the frames of its latest checkpoints, and lets older ones *expire*. It
//! *replays* the checkpoints that it holds as a window file that begins where the last expired one
//! ended. [`Retention::of`] has the one match over all kinds, so a new kind does not compile until
//! it is handled here. A frame can hold three sorts of data:
//!
//! | data | example | how it is retained |
//! |---|---|---|
//! | Events of one checkpoint | blocked time by stack | They expire with it. See [`Replayable::replay`]. |
//! | Totals since the start | a region's calls | Expired totals are subtracted. See [`Totals`]. |
//! | Definitions and notes | a region's name | They never expire. See [`Permanent`]. |

use std::collections::BTreeMap;

use super::frame::{
    Births, CgroupActivity, Counter, Counts, Frame, JitNames, JitRuntime, Profile, RegionName, RegionTotal,
    Regions, Span, Spans, Suspension, Unsampled, Wait,
};
use super::gpu::{GpuActivity, GpuDefinitions, MonitoredGpu, ProbedState};
use crate::process::Pid;
use crate::rank::Rank;

/// A job that keeps starting ranks must not make the flight recorder grow without a bound.
const MAX_RANKS: usize = crate::control::MAX_AGENTS;
/// Nor must one that keeps starting processes with generated code.
const MAX_JIT_RUNTIMES: usize = 1024;
/// Nor must one that keeps starting processes that use a GPU.
const MAX_ENDED_GPU_TRACES: usize = 64;

/// What the flight recorder keeps of one frame until the frame's checkpoint expires.
pub enum Retention {
    Nothing,
    /// Stack tables and samples. The recorder renumbers these itself, since other frames refer to them.
    Profile(Profile),
    /// Counter totals. The recorder rebases these itself, since they also give each checkpoint its time.
    Counts(Counts),
    /// Names for locations of earlier checkpoints. The recorder puts these into its tables.
    JitNames(JitNames),
    /// Any other payload, which knows how to replay itself.
    Payload(Box<dyn Replayable>),
}

impl Retention {
    /// Moves what never expires from `frame` to `permanent`, and returns the rest.
    pub fn of(frame: Frame, permanent: &mut Permanent) -> Self {
        match frame {
            Frame::Profile(profile) => Self::Profile(profile),
            Frame::Counts(counts) => Self::Counts(counts),
            Frame::Waits(waits) => Self::Payload(Box::new(waits)),
            Frame::Births(births) => Self::Payload(Box::new(births)),
            Frame::Suspensions(suspensions) => Self::Payload(Box::new(suspensions)),
            Frame::Cgroup(activity) => Self::Payload(Box::new(activity)),
            Frame::Regions(mut regions) => {
                permanent.region_names.extend(std::mem::take(&mut regions.names));
                if let Some(counters) = regions.counters.take() {
                    permanent.region_counters = Some(counters);
                }
                Self::Payload(Box::new(regions))
            }
            Frame::Spans(mut spans) => {
                permanent.open_spans = std::mem::take(&mut spans.open);
                Self::Payload(Box::new(spans))
            }
            Frame::Ranks(ranks) => {
                permanent.ranks.extend(ranks);
                while permanent.ranks.len() > MAX_RANKS {
                    permanent.ranks.pop_first();
                }
                Self::Nothing
            }
            Frame::JitNames(mut names) => {
                permanent.jit_runtimes.append(&mut names.runtimes);
                let excess = permanent.jit_runtimes.len().saturating_sub(MAX_JIT_RUNTIMES);
                permanent.jit_runtimes.drain(..excess);
                Self::JitNames(names)
            }
            Frame::GpuDefinitions(definitions) => {
                permanent.gpu_definitions.get_or_insert_default().extend(definitions);
                Self::Nothing
            }
            Frame::GpuActivity(activity) => {
                for (trace, _) in &activity.ended {
                    permanent.end_gpu_trace(*trace);
                }
                Self::Payload(activity)
            }
            Frame::MonitoredGpus(gpus) => {
                permanent.monitored_gpus = gpus;
                Self::Nothing
            }
            Frame::Unsampled(unsampled) => {
                permanent.unsampled = Some(unsampled);
                Self::Nothing
            }
            Frame::Caveat(text) => {
                permanent.caveats.push(text);
                Self::Nothing
            }
            // Each snapshot gets new ones of these.
            Frame::Begin(_)
            | Frame::Scales(_)
            | Frame::End(_)
            | Frame::Clock(_)
            | Frame::Cause(_)
            | Frame::Dump(_) => Self::Nothing,
            // This covers a whole window, and cannot be cut to a part of one.
            Frame::MachineTime(_) => Self::Nothing,
        }
    }
}

/// The payload of a frame that the flight recorder holds without knowing its kind.
pub trait Replayable: Send {
    /// Returns the payload's size in items of about 32 bytes, by which the recorder bounds its memory.
    fn items(&self) -> usize;

    /// Updates `totals` with any totals since the start that the payload holds.
    fn update_totals(&self, _totals: &mut Totals) {}

    /// Replays the payload's events, either as a frame that it returns or by adding them to `replay`.
    fn replay(&self, _replay: &mut Replay<'_>, _tables: &mut dyn Renumber) -> Option<Frame> {
        None
    }
}

/// Translates numbers in the measurement's stack tables into numbers in the replayed file's.
pub trait Renumber {
    fn thread(&mut self, thread: u32) -> u32;
    fn node(&mut self, node: u32) -> u32;
}

/// The contents of frames that stay valid after their checkpoint has expired.
#[derive(Default)]
pub struct Permanent {
    region_names: Vec<RegionName>,
    region_counters: Option<Vec<Counter>>,
    open_spans: Vec<Span>,
    ranks: BTreeMap<Pid, Rank>,
    jit_runtimes: Vec<JitRuntime>,
    gpu_definitions: Option<Vec<GpuDefinitions>>,
    ended_gpu_traces: Vec<u32>,
    monitored_gpus: Vec<MonitoredGpu>,
    unsampled: Option<Unsampled>,
    caveats: Vec<String>,
}

impl Permanent {
    fn end_gpu_trace(&mut self, trace: u32) {
        self.ended_gpu_traces.push(trace);
        if self.ended_gpu_traces.len() > MAX_ENDED_GPU_TRACES
            && let Some(definitions) = &mut self.gpu_definitions
        {
            let oldest = self.ended_gpu_traces.remove(0);
            definitions.retain(|definitions| definitions.trace != oldest);
        }
    }
}

/// The totals since the start of the measurement, as of some checkpoint.
#[derive(Clone, Default)]
pub struct Totals {
    births: Option<Births>,
    regions: BTreeMap<u32, RegionTotal>,
    suspensions: BTreeMap<u32, Suspension>,
}

impl Replayable for Vec<Wait> {
    fn items(&self) -> usize {
        self.len()
    }

    fn replay(&self, _replay: &mut Replay<'_>, tables: &mut dyn Renumber) -> Option<Frame> {
        let renumber =
            |wait: &Wait| Wait { thread: tables.thread(wait.thread), node: tables.node(wait.node), ..*wait };
        (!self.is_empty()).then(|| Frame::Waits(self.iter().map(renumber).collect()))
    }
}

impl Replayable for GpuActivity {
    fn items(&self) -> usize {
        let in_batches: usize = self.batches.iter().map(|(_, batch)| 1 + batch.len() / 32).sum();
        in_batches + self.stacks.len() + self.probes.len()
    }

    fn replay(&self, replay: &mut Replay<'_>, tables: &mut dyn Renumber) -> Option<Frame> {
        let mut activity = Box::new(self.clone());
        activity.origin_ns += replay.expired.elapsed_ns;
        for stack in &mut activity.stacks {
            (stack.thread, stack.node) = (tables.thread(stack.thread), tables.node(stack.node));
        }
        for probe in &mut activity.probes {
            probe.thread = tables.thread(probe.thread);
            if let ProbedState::Blocked { node, .. } = &mut probe.state {
                *node = tables.node(*node);
            }
        }
        Some(Frame::GpuActivity(activity))
    }
}

impl Replayable for CgroupActivity {
    fn items(&self) -> usize {
        1 + 3 * self.changes.len()
    }

    fn replay(&self, _replay: &mut Replay<'_>, _tables: &mut dyn Renumber) -> Option<Frame> {
        Some(Frame::Cgroup(self.clone()))
    }
}

impl Replayable for Births {
    fn items(&self) -> usize {
        0
    }

    fn update_totals(&self, totals: &mut Totals) {
        totals.births = Some(*self);
    }
}

impl Replayable for Vec<Suspension> {
    fn items(&self) -> usize {
        self.len()
    }

    fn update_totals(&self, totals: &mut Totals) {
        totals.suspensions.extend(self.iter().map(|suspension| (suspension.region, *suspension)));
    }
}

impl Replayable for Regions {
    fn items(&self) -> usize {
        self.sample_steps.len() + self.totals.iter().map(|total| 2 + total.readings.len()).sum::<usize>()
    }

    fn update_totals(&self, totals: &mut Totals) {
        totals.regions.extend(self.totals.iter().map(|total| (total.region, total.clone())));
    }

    fn replay(&self, replay: &mut Replay<'_>, _tables: &mut dyn Renumber) -> Option<Frame> {
        for (sample, region) in self.samples() {
            if let Some(sample) = sample.checked_sub(replay.expired.samples) {
                replay.region_samples.push((sample, region));
            }
        }
        None
    }
}

impl Replayable for Spans {
    fn items(&self) -> usize {
        self.ended.len()
    }

    fn replay(&self, replay: &mut Replay<'_>, _tables: &mut dyn Renumber) -> Option<Frame> {
        let expired = replay.expired;
        replay.spans.ended.extend(self.ended.iter().map(|span| expired.clip(span)));
        replay.spans.left_out += self.left_out;
        None
    }
}

/// What the expired checkpoints covered. The replayed file begins where they end.
#[derive(Clone, Copy)]
pub struct Expired<'a> {
    pub elapsed_ns: u64,
    pub samples: u64,
    pub totals: &'a Totals,
}

impl Expired<'_> {
    /// Returns the part of `span` that lies in the replayed file, timed from that file's start.
    fn clip(self, span: &Span) -> Span {
        let start_ns = span.start_ns.saturating_sub(self.elapsed_ns);
        let end_ns = (span.start_ns + span.length_ns).saturating_sub(self.elapsed_ns);
        Span { start_ns, length_ns: end_ns - start_ns, ..*span }
    }
}

/// A replay in progress. It gathers the frames that a replayed file has only once, at its end.
pub struct Replay<'a> {
    expired: Expired<'a>,
    /// The totals as of the last payload that was added.
    totals: Totals,
    /// The total of each region that the file has so far. This is empty until the file has their names.
    written: Vec<RegionTotal>,
    /// The number of each sample in the replayed file, with a region that it is in.
    region_samples: Vec<(u64, u32)>,
    spans: Spans,
}

impl<'a> Replay<'a> {
    pub fn after(expired: Expired<'a>) -> Self {
        Self {
            expired,
            totals: expired.totals.clone(),
            written: Vec::new(),
            region_samples: Vec::new(),
            spans: Spans::default(),
        }
    }

    /// Replays the next payload. Returns a frame if the payload belongs with its own checkpoint.
    pub fn add(&mut self, payload: &dyn Replayable, tables: &mut dyn Renumber) -> Option<Frame> {
        payload.update_totals(&mut self.totals);
        payload.replay(self, tables)
    }

    /// Returns the totals as of the checkpoint whose payloads have just been added, from which a reader can cut a stretch.
    pub fn end_checkpoint(&mut self, permanent: &Permanent) -> Vec<Frame> {
        let mut frames = Vec::new();
        if let Some(births) = self.births() {
            frames.push(Frame::Births(births));
        }
        if !permanent.region_names.is_empty() {
            let mut regions = Regions::default();
            if self.written.is_empty() {
                (regions.names, regions.counters) =
                    (permanent.region_names.clone(), permanent.region_counters.clone());
                self.written.resize(regions.names.len(), RegionTotal::default());
            }
            for total in self.totals.regions.values() {
                let total = self.region_total(total);
                if let Some(written) =
                    self.written.get_mut(total.region as usize).filter(|written| **written != total)
                {
                    *written = total.clone();
                    regions.totals.push(total);
                }
            }
            frames.push(Frame::Regions(regions));
        }
        if !self.totals.suspensions.is_empty() {
            let suspensions = self.totals.suspensions.values().map(|total| self.suspension(total));
            frames.push(Frame::Suspensions(suspensions.collect()));
        }
        frames
    }

    /// Returns the frames that follow the last checkpoint.
    pub fn finish(mut self, permanent: &Permanent) -> Vec<Frame> {
        let mut frames = Vec::new();
        if !self.written.is_empty() {
            let mut regions = Regions::default();
            regions.set_samples(self.region_samples.drain(..));
            let open = permanent.open_spans.iter().map(|span| self.expired.clip(span)).collect();
            let spans = Spans { open, ..std::mem::take(&mut self.spans) };
            frames.extend([Frame::Regions(regions), Frame::Spans(spans)]);
        }
        if !permanent.ranks.is_empty() {
            frames.push(Frame::Ranks(permanent.ranks.iter().map(|(pid, rank)| (*pid, *rank)).collect()));
        }
        if !permanent.jit_runtimes.is_empty() {
            let runtimes = permanent.jit_runtimes.clone();
            frames.push(Frame::JitNames(JitNames { runtimes, names: Vec::new() }));
        }
        frames.extend(permanent.gpu_definitions.clone().map(Frame::GpuDefinitions));
        if !permanent.monitored_gpus.is_empty() {
            frames.push(Frame::MonitoredGpus(permanent.monitored_gpus.clone()));
        }
        frames.extend(permanent.unsampled.clone().map(Frame::Unsampled));
        frames.extend(permanent.caveats.iter().cloned().map(Frame::Caveat));
        frames
    }

    fn births(&self) -> Option<Births> {
        let now = self.totals.births?;
        let then = self.expired.totals.births.unwrap_or_default();
        Some(Births {
            threads: now.threads - then.threads,
            processes: now.processes - then.processes,
            // These can shrink, because an older thread may have had its first sample in the replay.
            unlisted_threads: now.unlisted_threads.saturating_sub(then.unlisted_threads),
            unlisted_processes: now.unlisted_processes.saturating_sub(then.unlisted_processes),
        })
    }

    fn suspension(&self, now: &Suspension) -> Suspension {
        let then = self.expired.totals.suspensions.get(&now.region).copied().unwrap_or_default();
        Suspension {
            region: now.region,
            wall_ns: now.wall_ns.saturating_sub(then.wall_ns),
            unobserved_ns: now.unobserved_ns.saturating_sub(then.unobserved_ns),
        }
    }

    fn region_total(&self, now: &RegionTotal) -> RegionTotal {
        let zero = RegionTotal::default();
        let then = self.expired.totals.regions.get(&now.region).unwrap_or(&zero);
        let wall_ns = now.wall_ns.saturating_sub(then.wall_ns);
        let suspension = self.totals.suspensions.get(&now.region);
        let was_open = wall_ns > 0 || suspension.is_some_and(|total| self.suspension(total).wall_ns > 0);
        let mut readings = Vec::new();
        for (index, reading) in now.readings.iter().enumerate() {
            readings.push(reading.since(then.readings.get(index).copied().unwrap_or_default()));
        }
        // A region that was open throughout counts as one call, as it does in any window.
        let calls = now.calls.saturating_sub(then.calls).max(was_open.into());
        RegionTotal { region: now.region, calls, wall_ns, readings }
    }
}
