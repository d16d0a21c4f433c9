//! Reads one agent's file into tables whose references are all known to be valid.

use std::collections::BTreeMap;

use super::codec::{Flaw, Frames, HeaderError};
use super::frame::{Begin, Counts, Ending, Frame, Location, Profile, Reading, Scope, Source};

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
    pub caveats: Vec<String>,
    pub ending: Option<Ending>,
    pub flaw: Option<Flaw>,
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
        let mut part = Self {
            begin: Self::begin(file)?,
            profile: Profile::default(),
            readings: BTreeMap::new(),
            elapsed_ns: None,
            span_ns: 0,
            series: Vec::new(),
            lost_samples: 0,
            agent_cpu_ns: 0,
            caveats: Vec::new(),
            ending: None,
            flaw: None,
        };
        let outcome = Frames::of(file)?.skip(1).try_for_each(|raw| {
            let raw = raw?;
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
            Frame::Caveat(text) => self.caveats.push(text),
            Frame::End(ending) => self.ending = Some(ending),
        }
        Some(())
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

    /// The locations of the stack that `node` stands for, innermost first.
    pub fn stack(&self, node: u32) -> impl Iterator<Item = u32> {
        let nodes = &self.profile.nodes;
        let caller =
            |&index: &u32| Some(nodes[index as usize].caller_distance).filter(|d| *d > 0).map(|d| index - d);
        std::iter::successors(Some(node), caller).map(|index| nodes[index as usize].location)
    }
}
