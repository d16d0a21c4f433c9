//! Reads a window file into tables in which every reference is known to be valid.

use std::collections::BTreeMap;
use std::ops::Range;

use super::codec::{Flaw, Frames, HeaderError};
use super::dump::Dump;
use super::frame::{
    Begin, Births, CgroupActivity, ClockOffset, Counter, Counts, Ending, Frame, JitNames, MachineTime,
    Missing, MissingStatus, Profile, Reading, RegionName, RegionTotal, Regions, Scope, Source, Spans,
    Suspension, Unsampled, Wait,
};
use super::gpu::{GpuActivity, GpuDefinitions, MonitoredGpu, ProbedState};
use crate::event::{self, Scale};
use crate::process::Pid;
use crate::rank::Rank;

/// This is far more than any window has. The limit keeps a small file from describing a vast series.
const MAX_COUNTERS: usize = 1024;

/// The reason why nothing at all can be read from a file.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum WindowFileError {
    #[error(transparent)]
    Header(#[from] HeaderError),
    #[error("its first frame is missing or damaged")]
    NoBeginning,
}

/// The contents of a window file, which is one agent's share of a window, up to its first flaw.
#[derive(Debug, PartialEq)]
pub struct WindowFile {
    /// The version of the format that the file was written in.
    pub version: u32,
    pub begin: Begin,
    /// What one count stands for, by the name of its counter. Most counters have no entry.
    pub scales: BTreeMap<String, Scale>,
    pub profile: Profile,
    /// The latest reading of each counter, by scope and index in [`Begin::counters`].
    pub readings: BTreeMap<(Scope, u32), Reading>,
    /// The time of the last checkpoint, or `None` if the counters were never written.
    pub elapsed_ns: Option<u64>,
    pub span_ns: u64,
    /// The time of each checkpoint, with every counter's total by then.
    pub series: Vec<(u64, Vec<u64>)>,
    pub lost_samples: u64,
    pub agent_cpu_ns: u64,
    /// Processes whose times and I/O from `/proc` have been found to be far too low. No frame
    /// holds this: the controller's cross-checks fill it in.
    pub incomplete_usage: BTreeMap<Pid, Missing>,
    pub births: Option<Births>,
    pub machine_time: Option<MachineTime>,
    /// The sum of the file's frames of this kind, or `None` if it is not of a cgroup.
    pub cgroup: Option<CgroupActivity>,
    pub regions: RegionTree,
    pub waits: Vec<WaitsUntil>,
    /// Where the threads were when a trigger fired, or when the flight recorder was saved.
    pub dump: Option<Box<Dump>>,
    /// This is `None` unless the file's session traces GPUs.
    pub gpu: Option<GpuFrames>,
    pub monitored_gpus: Vec<MonitoredGpu>,
    /// The file's frames of this kind, joined. Their names are in the profile's locations already.
    pub jit: JitNames,
    pub ranks: BTreeMap<Pid, Rank>,
    pub clock: Option<ClockOffset>,
    /// The trigger that opened the window.
    pub cause: Option<String>,
    pub unsampled: Option<Unsampled>,
    pub caveats: Vec<String>,
    pub ending: Option<Ending>,
    pub flaw: Option<Flaw>,
}

/// A file's frames about its traces, joined.
#[derive(Debug, Default, PartialEq)]
pub struct GpuFrames {
    pub definitions: Vec<GpuDefinitions>,
    pub activity: GpuActivity,
}

/// The waits of one checkpoint.
#[derive(Debug, PartialEq)]
pub struct WaitsUntil {
    /// The times of the previous checkpoint and of this one, since the start.
    pub elapsed_ns: Range<u64>,
    pub waits: Vec<Wait>,
}

/// The regions of a window file. A region's number is its index in `names`.
#[derive(Debug, Default, PartialEq)]
pub struct RegionTree {
    /// A parent comes before its children.
    pub names: Vec<RegionName>,
    pub counters: Vec<Counter>,
    /// One total for each name.
    pub totals: Vec<RegionTotal>,
    /// Indices in the profile's samples, each with a region that the sample is in.
    pub samples: Vec<(usize, u32)>,
    pub spans: Spans,
    /// The latest suspended time of each region.
    pub suspensions: BTreeMap<u32, Suspension>,
}

/// A frame refers to something that the file does not have, or is a second `Begin`.
struct InvalidFrame;

fn require(is_valid: bool) -> Result<(), InvalidFrame> {
    if is_valid { Ok(()) } else { Err(InvalidFrame) }
}

/// An old agent records an event that it does not understand under a placeholder's name. With that name, the
/// other agents' counts of the event would pass for the whole window's.
fn rename_placeholder(name: &mut String, source: &mut Result<Source, Missing>) {
    if let Some(real_name) = event::name_behind_placeholder(name) {
        *name = real_name.to_owned();
        let why =
            "a process has the agent of an older perftap, which cannot measure it; launch the job again";
        *source = Err(Missing { status: MissingStatus::Unsupported, why: why.into() });
    }
}

impl WindowFile {
    /// Reads the first frame alone, for which the beginning of the file is enough.
    pub fn read_begin(file: &[u8]) -> Result<Begin, WindowFileError> {
        let first = Frames::of(file)?.next().and_then(|raw| Frame::decode(&raw.ok()?).ok()?);
        match first {
            Some(Frame::Begin(mut begin)) if begin.counters.len() <= MAX_COUNTERS => {
                for counter in &mut begin.counters {
                    rename_placeholder(&mut counter.name, &mut counter.source);
                }
                if let Some(sampling) = &mut begin.sampling {
                    rename_placeholder(&mut sampling.event, &mut sampling.source);
                }
                Ok(*begin)
            }
            _ => Err(WindowFileError::NoBeginning),
        }
    }

    pub fn read(file: &[u8]) -> Result<Self, WindowFileError> {
        Self::read_with_progress(file, |_| {})
    }

    /// Reads a file, and calls `progress` with the length of each frame's payload.
    pub fn read_with_progress(file: &[u8], progress: impl Fn(usize)) -> Result<Self, WindowFileError> {
        let mut contents = Self {
            version: Frames::of(file)?.version(),
            begin: Self::read_begin(file)?,
            scales: BTreeMap::new(),
            profile: Profile::default(),
            readings: BTreeMap::new(),
            elapsed_ns: None,
            span_ns: 0,
            series: Vec::new(),
            lost_samples: 0,
            agent_cpu_ns: 0,
            incomplete_usage: BTreeMap::new(),
            births: None,
            machine_time: None,
            cgroup: None,
            regions: RegionTree::default(),
            waits: Vec::new(),
            dump: None,
            gpu: None,
            monitored_gpus: Vec::new(),
            jit: JitNames::default(),
            ranks: BTreeMap::new(),
            clock: None,
            cause: None,
            unsampled: None,
            caveats: Vec::new(),
            ending: None,
            flaw: None,
        };
        contents.flaw = contents.add_frames(Frames::of(file)?, progress).err();
        contents.jit.apply(&mut contents.profile.locations);
        contents.jit.names = Vec::new();
        Ok(contents)
    }

    /// Adds all frames after the first, and skips those of unknown kinds.
    fn add_frames(&mut self, frames: Frames<'_>, progress: impl Fn(usize)) -> Result<(), Flaw> {
        for raw in frames.skip(1) {
            let raw = raw?;
            progress(raw.payload.len());
            if let Some(frame) = Frame::decode(&raw)? {
                self.add(frame).map_err(|InvalidFrame| Flaw::Damaged { offset: raw.offset })?;
            }
        }
        Ok(())
    }

    /// Adds one frame. Nothing of an invalid frame is added.
    fn add(&mut self, frame: Frame) -> Result<(), InvalidFrame> {
        self.ending = None;
        match frame {
            Frame::Begin(_) => return Err(InvalidFrame),
            Frame::Profile(profile) => self.add_profile(profile)?,
            Frame::Counts(counts) => self.add_counts(counts)?,
            Frame::Regions(regions) => self.add_regions(regions)?,
            Frame::Suspensions(suspensions) => self.add_suspensions(suspensions)?,
            Frame::Spans(spans) => self.add_spans(spans)?,
            Frame::Waits(waits) => self.add_waits(waits)?,
            Frame::Dump(dump) => {
                require(dump.is_valid())?;
                self.dump = Some(dump);
            }
            Frame::GpuDefinitions(new) => self.gpu.get_or_insert_default().definitions.extend(new),
            Frame::GpuActivity(activity) => self.add_gpu_activity(*activity)?,
            Frame::MonitoredGpus(gpus) => self.monitored_gpus = gpus,
            Frame::JitNames(new) => {
                self.jit.runtimes.extend(new.runtimes);
                self.jit.names.extend(new.names);
            }
            Frame::Scales(scales) => {
                require(scales.iter().all(|(_, scale)| scale.factor.is_finite()))?;
                self.scales.extend(scales);
            }
            Frame::Ranks(ranks) => self.add_ranks(ranks),
            Frame::Births(births) => self.births = Some(births),
            Frame::MachineTime(time) => self.machine_time = Some(time),
            Frame::Cgroup(activity) => self.add_cgroup_activity(activity),
            Frame::Clock(clock) => self.clock = Some(clock),
            Frame::Cause(cause) => self.cause = Some(cause),
            Frame::Unsampled(unsampled) => self.unsampled = Some(unsampled).filter(|all| all.threads > 0),
            Frame::Caveat(text) => self.caveats.push(text),
            Frame::End(ending) => self.ending = Some(ending),
        }
        Ok(())
    }

    fn add_gpu_activity(&mut self, new: GpuActivity) -> Result<(), InvalidFrame> {
        let (threads, nodes) = (self.profile.threads.len(), self.profile.nodes.len());
        for stack in &new.stacks {
            require((stack.thread as usize) < threads && (stack.node as usize) < nodes)?;
        }
        for probe in &new.probes {
            require((probe.thread as usize) < threads)?;
            require(!matches!(probe.state, ProbedState::Blocked { node, .. } if node as usize >= nodes))?;
        }
        let all = &mut self.gpu.get_or_insert_default().activity;
        all.origin_ns = new.origin_ns;
        all.batches.extend(new.batches);
        all.stacks.extend(new.stacks);
        all.probes.extend(new.probes);
        all.ended.extend(new.ended);
        Ok(())
    }

    fn add_cgroup_activity(&mut self, new: CgroupActivity) {
        let total = self.cgroup.get_or_insert_default();
        total.cpu_ns = total.cpu_ns.saturating_add(new.cpu_ns);
        total.changes.extend(new.changes);
    }

    fn add_suspensions(&mut self, new: Vec<Suspension>) -> Result<(), InvalidFrame> {
        let RegionTree { names, suspensions, .. } = &mut self.regions;
        require(new.iter().all(|suspension| (suspension.region as usize) < names.len()))?;
        suspensions.extend(new.into_iter().map(|suspension| (suspension.region, suspension)));
        Ok(())
    }

    fn add_spans(&mut self, new: Spans) -> Result<(), InvalidFrame> {
        let RegionTree { names, spans, .. } = &mut self.regions;
        require(new.ended.iter().chain(&new.open).all(|span| (span.region as usize) < names.len()))?;
        spans.ended.extend(new.ended);
        spans.open = new.open;
        spans.left_out = spans.left_out.saturating_add(new.left_out);
        Ok(())
    }

    fn add_waits(&mut self, new: Vec<Wait>) -> Result<(), InvalidFrame> {
        let Profile { threads, nodes, .. } = &self.profile;
        for wait in &new {
            require((wait.thread as usize) < threads.len() && (wait.node as usize) < nodes.len())?;
        }
        let previous_ns = self.series.iter().nth_back(1).map_or(0, |(elapsed_ns, _)| *elapsed_ns);
        self.waits.push(WaitsUntil { elapsed_ns: previous_ns..self.elapsed_ns.unwrap_or(0), waits: new });
        Ok(())
    }

    /// Adds ranks. A root that turns out to have other ranks below it is their launcher, and loses its rank.
    fn add_ranks(&mut self, ranks: Vec<(Pid, Rank)>) {
        let root = self.begin.process.pid;
        if self.ranks.get(&root).is_some_and(|own| ranks.iter().any(|(_, rank)| rank != own)) {
            self.ranks.remove(&root);
            self.begin.rank = None;
        }
        self.ranks.extend(ranks);
    }

    fn add_profile(&mut self, new: Profile) -> Result<(), InvalidFrame> {
        let old = &mut self.profile;
        require(old.can_append(&new))?;
        old.threads.extend(new.threads);
        old.modules.extend(new.modules);
        old.locations.extend(new.locations);
        old.nodes.extend(new.nodes);
        old.samples.extend(new.samples);
        Ok(())
    }

    fn add_regions(&mut self, new: Regions) -> Result<(), InvalidFrame> {
        let tree = &mut self.regions;
        let regions = tree.names.len() + new.names.len();
        for (index, name) in (tree.names.len()..).zip(&new.names) {
            require(name.parent.is_none_or(|parent| (parent as usize) < index))?;
        }
        require(new.counters.as_ref().is_none_or(|counters| counters.len() <= MAX_COUNTERS))?;
        require(new.totals.iter().all(|total| (total.region as usize) < regions))?;
        for (sample, region) in new.samples() {
            require(sample < self.profile.samples.len() as u64 && (region as usize) < regions)?;
        }
        tree.samples.extend(new.samples().map(|(sample, region)| (sample as usize, region)));
        tree.names.extend(new.names);
        tree.totals.resize(regions, RegionTotal::default());
        if let Some(mut counters) = new.counters {
            for counter in &mut counters {
                rename_placeholder(&mut counter.name, &mut counter.source);
            }
            tree.counters = counters;
        }
        for total in new.totals {
            let region = total.region as usize;
            tree.totals[region] = total;
        }
        Ok(())
    }

    fn add_counts(&mut self, counts: Counts) -> Result<(), InvalidFrame> {
        let counters = self.begin.counters.len();
        require(counts.rows.iter().all(|row| (row.counter as usize) < counters))?;
        require(counts.withdrawn.iter().all(|(counter, _)| (*counter as usize) < counters))?;
        self.elapsed_ns = Some(counts.elapsed_ns);
        self.lost_samples = counts.lost_samples;
        self.agent_cpu_ns = counts.agent_cpu_ns;
        self.span_ns = counts.span_ns;
        let mut totals = self.series.last().map_or_else(|| vec![0; counters], |(_, totals)| totals.clone());
        for row in &counts.rows {
            let before = self.readings.insert((row.scope, row.counter), row.reading).unwrap_or_default();
            let counter = row.counter as usize;
            // A thread's count from /proc is already included in its process's row.
            let is_in_process_row = matches!(row.scope, Scope::Thread(..))
                && self.begin.counters[counter].source == Ok(Source::Procfs);
            if !is_in_process_row {
                totals[counter] =
                    totals[counter].wrapping_add(row.reading.estimate()).wrapping_sub(before.estimate());
            }
        }
        self.series.push((counts.elapsed_ns, totals));
        for (counter, missing) in counts.withdrawn {
            self.begin.counters[counter as usize].source = Err(missing);
        }
        Ok(())
    }

    /// Returns the rank of a process. One with no rank of its own is a helper of the root, and has its rank.
    pub fn rank_of(&self, pid: Pid) -> Option<u32> {
        self.ranks.get(&pid).map(|rank| rank.number).or(self.begin.rank)
    }

    /// Removes each sample whose entry in `is_kept` is false. The others keep their times and regions.
    pub fn retain_samples(&mut self, is_kept: &[bool]) {
        let mut verdicts = is_kept.iter();
        let mut since_last_kept_us = 0_u64;
        self.profile.samples.retain_mut(|sample| {
            since_last_kept_us = since_last_kept_us.saturating_add(sample.after_us);
            let is_kept = verdicts.next() == Some(&true);
            if is_kept {
                sample.after_us = std::mem::take(&mut since_last_kept_us);
            }
            is_kept
        });

        let mut new_indices = Vec::with_capacity(is_kept.len());
        let mut kept = 0;
        for is_kept in is_kept {
            new_indices.push(kept);
            kept += usize::from(*is_kept);
        }
        self.regions.samples.retain(|(sample, _)| is_kept[*sample]);
        for (sample, _) in &mut self.regions.samples {
            *sample = new_indices[*sample];
        }
    }
}
