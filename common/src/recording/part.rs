//! Reads one agent's file into tables whose references are all known to be valid.

use std::collections::BTreeMap;

use super::codec::{Flaw, Frames, HeaderError};
use super::frame::{
    Begin, Births, ClockOffset, Counter, Counts, Ending, Frame, Location, MachineTime, Missing, Profile,
    Reading, RegionName, RegionTotal, Regions, Scope, Source, Spans, Suspension, Wait,
};

use crate::process::Pid;
use crate::rank::Rank;

/// Far more than any window has. It keeps a small file from describing a vast series.
const MOST_COUNTERS: usize = 1024;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PartError {
    #[error(transparent)]
    Header(#[from] HeaderError),
    #[error("its first frame is missing or damaged")]
    NoBeginning,
}

/// All that a file holds up to its first flaw.
#[derive(Debug, PartialEq)]
pub struct Part {
    pub begin: Begin,
    pub profile: Profile,
    /// The latest reading of each counter, by scope and place in [`Begin::counters`].
    pub readings: BTreeMap<(Scope, u32), Reading>,
    /// `None` until the counters have been written once.
    pub elapsed_ns: Option<u64>,
    pub span_ns: u64,
    /// Each time that the counters were written, and every counter's total by then.
    pub series: Vec<(u64, Vec<u64>)>,
    pub lost_samples: u64,
    pub agent_cpu_ns: u64,
    /// Processes whose times and I/O from `/proc` have been found to lack much. No frame says this.
    pub incomplete_usage: BTreeMap<Pid, Missing>,
    pub births: Option<Births>,
    pub machine_time: Option<MachineTime>,
    pub regions: RegionTree,
    pub waits: Vec<Wait>,
    pub ranks: BTreeMap<Pid, Rank>,
    pub clock: Option<ClockOffset>,
    /// What made the window open itself.
    pub cause: Option<String>,
    pub caveats: Vec<String>,
    pub ending: Option<Ending>,
    pub flaw: Option<Flaw>,
}

#[derive(Debug, Default, PartialEq)]
pub struct RegionTree {
    /// A parent comes before its children.
    pub names: Vec<RegionName>,
    pub counters: Vec<Counter>,
    /// One for each name.
    pub totals: Vec<RegionTotal>,
    /// Places in the profile's samples, and a region that each is in.
    pub samples: Vec<(usize, u32)>,
    pub spans: Spans,
    /// The latest, by region.
    pub suspensions: BTreeMap<u32, Suspension>,
}

impl Part {
    /// Reads the first frame alone, for which the beginning of the file is enough.
    pub fn begin(file: &[u8]) -> Result<Begin, PartError> {
        let first = Frames::of(file)?.next().and_then(|raw| Frame::decode(&raw.ok()?).ok()?);
        match first {
            Some(Frame::Begin(begin)) if begin.counters.len() <= MOST_COUNTERS => Ok(*begin),
            _ => Err(PartError::NoBeginning),
        }
    }

    pub fn read(file: &[u8]) -> Result<Self, PartError> {
        Self::read_with(file, |_| {})
    }

    /// Tells `progress` of each frame's length.
    pub fn read_with(file: &[u8], progress: impl Fn(usize)) -> Result<Self, PartError> {
        let mut part = Self {
            begin: Self::begin(file)?,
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
            regions: RegionTree::default(),
            waits: Vec::new(),
            ranks: BTreeMap::new(),
            clock: None,
            cause: None,
            caveats: Vec::new(),
            ending: None,
            flaw: None,
        };
        let outcome = Frames::of(file)?.skip(1).try_for_each(|raw| {
            let raw = raw?;
            progress(raw.payload.len());
            match Frame::decode(&raw)? {
                Some(frame) => part.add(frame).ok_or(Flaw::Damaged { offset: raw.offset }),
                None => Ok(()),
            }
        });
        part.flaw = outcome.err();
        Ok(part)
    }

    /// `None`, with nothing added, if the frame refers to something that is not there.
    fn add(&mut self, frame: Frame) -> Option<()> {
        self.ending = None;
        match frame {
            Frame::Begin(_) => return None,
            Frame::Profile(profile) => self.add_profile(profile)?,
            Frame::Counts(counts) => self.add_counts(counts)?,
            Frame::Regions(regions) => self.add_regions(regions)?,
            Frame::Suspensions(new) => {
                let RegionTree { names, suspensions, .. } = &mut self.regions;
                if new.iter().any(|suspension| suspension.region as usize >= names.len()) {
                    return None;
                }
                suspensions.extend(new.into_iter().map(|suspension| (suspension.region, suspension)));
            }
            Frame::Spans(new) => {
                let RegionTree { names, spans, .. } = &mut self.regions;
                new.ended
                    .iter()
                    .chain(&new.open)
                    .all(|span| (span.region as usize) < names.len())
                    .then_some(())?;
                spans.ended.extend(new.ended);
                (spans.open, spans.left_out) = (new.open, spans.left_out.saturating_add(new.left_out));
            }
            Frame::Ranks(ranks) => self.add_ranks(ranks),
            Frame::Births(births) => self.births = Some(births),
            Frame::MachineTime(time) => self.machine_time = Some(time),
            Frame::Clock(clock) => self.clock = Some(clock),
            Frame::Cause(cause) => self.cause = Some(cause),
            Frame::Waits(waits) => {
                let Profile { threads, nodes, .. } = &self.profile;
                let is_valid = |wait: &Wait| {
                    (wait.thread as usize) < threads.len() && (wait.node as usize) < nodes.len()
                };
                waits.iter().all(is_valid).then(|| self.waits.extend(waits))?;
            }
            Frame::Caveat(text) => self.caveats.push(text),
            Frame::End(ending) => self.ending = Some(ending),
        }
        Some(())
    }

    /// A root that turns out to have other ranks below it is their launcher, and no rank itself.
    fn add_ranks(&mut self, ranks: Vec<(Pid, Rank)>) {
        let root = self.begin.process.pid;
        if self.ranks.get(&root).is_some_and(|own| ranks.iter().any(|(_, rank)| rank != own)) {
            self.ranks.remove(&root);
            self.begin.rank = None;
        }
        self.ranks.extend(ranks);
    }

    fn add_profile(&mut self, new: Profile) -> Option<()> {
        let old = &mut self.profile;
        let threads = old.threads.len() + new.threads.len();
        let modules = old.modules.len() + new.modules.len();
        let locations = old.locations.len() + new.locations.len();
        let nodes = old.nodes.len() + new.nodes.len();
        let is_valid = new.locations.iter().all(|location| match location {
            Location::Native { module, .. } => (*module as usize) < modules,
            Location::Jit(_) | Location::Unknown => true,
        }) && (old.nodes.len()..).zip(&new.nodes).all(|(index, node)| {
            node.caller_distance as usize <= index && (node.location as usize) < locations
        }) && new
            .samples
            .iter()
            .all(|sample| (sample.thread as usize) < threads && (sample.node as usize) < nodes);
        is_valid.then(|| {
            old.threads.extend(new.threads);
            old.modules.extend(new.modules);
            old.locations.extend(new.locations);
            old.nodes.extend(new.nodes);
            old.samples.extend(new.samples);
        })
    }

    fn add_regions(&mut self, new: Regions) -> Option<()> {
        let tree = &mut self.regions;
        let is_named = |region: u32| (region as usize) < tree.names.len() + new.names.len();
        let is_valid = (tree.names.len()..)
            .zip(&new.names)
            .all(|(at, name)| name.parent.is_none_or(|up| (up as usize) < at))
            && new.counters.as_ref().is_none_or(|counters| counters.len() <= MOST_COUNTERS)
            && new.totals.iter().all(|total| is_named(total.region))
            && new
                .samples()
                .all(|(sample, region)| sample < self.profile.samples.len() as u64 && is_named(region));
        is_valid.then(|| {
            tree.samples.extend(new.samples().map(|(sample, region)| (sample as usize, region)));
            tree.names.extend(new.names);
            tree.totals.resize(tree.names.len(), RegionTotal::default());
            new.counters.into_iter().for_each(|counters| tree.counters = counters);
            new.totals.into_iter().for_each(|total| tree.totals[total.region as usize].clone_from(&total));
        })
    }

    fn add_counts(&mut self, counts: Counts) -> Option<()> {
        let mut named = counts.rows.iter().map(|row| row.counter).chain(counts.withdrawn.iter().map(|w| w.0));
        if named.any(|counter| counter as usize >= self.begin.counters.len()) {
            return None;
        }
        self.elapsed_ns = Some(counts.elapsed_ns);
        self.lost_samples = counts.lost_samples;
        self.agent_cpu_ns = counts.agent_cpu_ns;
        self.span_ns = counts.span_ns;
        let mut totals =
            self.series.last().map_or_else(|| vec![0; self.begin.counters.len()], |last| last.1.clone());
        for row in &counts.rows {
            let before = self.readings.insert((row.scope, row.counter), row.reading).unwrap_or_default();
            // A thread's figure from /proc is in its process's already.
            let counter = row.counter as usize;
            if !matches!(
                (row.scope, &self.begin.counters[counter].source),
                (Scope::Thread(..), Ok(Source::Procfs))
            ) {
                totals[counter] =
                    totals[counter].wrapping_add(row.reading.estimate()).wrapping_sub(before.estimate());
            }
        }
        self.series.push((counts.elapsed_ns, totals));
        for (counter, missing) in counts.withdrawn {
            self.begin.counters[counter as usize].source = Err(missing);
        }
        Some(())
    }

    /// A process with no rank of its own has that of the agent's, whose helper it is.
    pub fn rank_of(&self, pid: Pid) -> Option<u32> {
        self.ranks.get(&pid).map(|rank| rank.number).or(self.begin.rank)
    }

    /// Those that stay keep their times and their regions.
    pub fn retain_samples(&mut self, is_kept: &[bool]) {
        let (mut verdicts, mut skipped_us) = (is_kept.iter(), 0_u64);
        self.profile.samples.retain_mut(|sample| {
            skipped_us = skipped_us.saturating_add(sample.after_us);
            let is_kept = verdicts.next() == Some(&true);
            sample.after_us = if is_kept { std::mem::take(&mut skipped_us) } else { 0 };
            is_kept
        });
        let count =
            |kept: &mut usize, is_kept: &bool| Some(std::mem::replace(kept, *kept + usize::from(*is_kept)));
        let places: Vec<usize> = is_kept.iter().scan(0, count).collect();
        self.regions.samples.retain(|(sample, _)| is_kept[*sample]);
        self.regions.samples.iter_mut().for_each(|(sample, _)| *sample = places[*sample]);
    }
}
