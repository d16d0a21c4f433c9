//! Merges the stacks of a window's files into one call tree, a file at a time. It does no I/O.
//!
//! Each file's samples are dropped once they are counted, so memory grows with the number of distinct
//! stacks, and not with the number of samples or ranks. Samples are counted both before and after the
//! filter, so that a report can tell "filtered out" from "none".

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::mem;

use foldhash::HashMap;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{Identity, Location, Mark, Module};
use perftap_common::recording::window_file::WindowFile;
use serde::{Deserialize, Serialize};

use super::filter::{Filter, FrameChoice};
use super::rates::{self, SampleRates};

type IndexSet<T> = indexmap::IndexSet<T, foldhash::fast::RandomState>;

/// The number of equal time slices that a diff divides a window into, to see how a function's share varies.
pub const TIME_SLICES: usize = 32;

/// The number of processes that are remembered for each module. One that still runs is enough to reach its file.
const MAX_PIDS_PER_MODULE: usize = 64;

/// `python -X perf` names the trampoline of a function `py::NAME:FILE`.
pub const PYTHON_PREFIX: &str = "py::";

/// Identifies a module across window files. Names files store this, so its fields cannot change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ModuleKey {
    pub path: Vec<u8>,
    pub identity: Identity,
}

/// A node of the call tree, which stands for a stack: a location on top of its caller's stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallTreeNode {
    /// The index of the caller's node, or [`Self::ROOT`] for the outermost frame that was found.
    pub caller: u32,
    pub location: u32,
}

impl CallTreeNode {
    pub const ROOT: u32 = u32::MAX;
}

/// A stack in the threads of one name. Samples are summed by this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ThreadStack {
    /// An index into the window's thread names.
    pub thread_name: u32,
    /// The index of the stack's innermost node.
    pub node: u32,
    /// Whether the unwinder reached the thread's root.
    pub is_whole: bool,
}

/// A number of samples and their weight. For blocked stacks, a number of waits and their nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub samples: u64,
    /// The events that the samples stand for, or their number where they all weigh the same. See [`rates`].
    pub weight: u64,
}

impl std::ops::AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.samples = self.samples.saturating_add(other.samples);
        self.weight = self.weight.saturating_add(other.weight);
    }
}

/// A single sample with its time, for the export formats that have a timeline.
#[derive(Clone, Copy, Debug)]
pub struct TimedSample {
    /// The time since the start of the sample's file.
    pub after_ns: u64,
    /// An index into the threads of the sample's file.
    pub thread: u32,
    pub cpu: u32,
    pub stack: ThreadStack,
    pub weight: u64,
}

/// A stack during one of the window's [`TIME_SLICES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StackInSlice {
    pub node: u32,
    pub slice: u8,
}

/// The location that some of a rank's samples count for: the innermost one of Python, or else the innermost.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RankLeaf {
    pub rank: u32,
    pub location: u32,
    /// Whether an MPI library is anywhere on the stack.
    pub is_in_mpi: bool,
}

/// The sums of some of one file's samples.
#[derive(Clone)]
pub struct SampleSums {
    /// There is an entry for each of the file's threads.
    pub by_thread: Vec<Amount>,
    /// There is an entry for each of the file's regions.
    pub by_region: Vec<Amount>,
    /// The weight of each leaf. Processes that are not ranks have none.
    pub by_leaf: Vec<(RankLeaf, u64)>,
}

/// What is kept of one file's samples, beside their share of the merged stacks.
pub struct FileSamples {
    /// The samples that the filter selected.
    pub selected: SampleSums,
    /// All samples, whatever the filter.
    pub all: SampleSums,
    /// Each selected sample. This is empty unless [`StackMerger::keeps_timeline`] is set.
    pub timeline: Vec<TimedSample>,
}

impl FileSamples {
    /// Multiplies every weight, which is the file's own at first, by [`SampleRates::scale_of`] the file.
    pub fn scale_weights(&mut self, scale: u64) {
        let mut weights: Vec<&mut u64> = Vec::new();
        for SampleSums { by_thread, by_region, by_leaf } in [&mut self.selected, &mut self.all] {
            weights.extend(by_thread.iter_mut().chain(by_region).map(|amount| &mut amount.weight));
            weights.extend(by_leaf.iter_mut().map(|(_, weight)| weight));
        }
        for weight in weights.into_iter().chain(self.timeline.iter_mut().map(|sample| &mut sample.weight)) {
            *weight = weight.saturating_mul(scale);
        }
    }
}

/// The sums of the selected samples and waits of all files.
#[derive(Default)]
pub struct StackSums {
    pub samples: HashMap<ThreadStack, Amount>,
    /// How often threads blocked in each stack, and for how many nanoseconds.
    pub waits: HashMap<ThreadStack, Amount>,
    pub samples_by_cpu: BTreeMap<u32, Amount>,
    /// The weight of the processes that have some sample in Python, with their threads that have none.
    pub python_process_weight: u64,
    /// This is empty unless [`StackMerger::keeps_time_slices`] is set.
    pub weight_by_slice: HashMap<StackInSlice, u64>,
}

/// The stacks of all of a window's files. Every index in it refers to one of its own lists.
pub struct MergedStacks {
    pub modules: Vec<ModuleKey>,
    /// For each module, some processes that had it mapped.
    pub mapped_by: Vec<BTreeSet<Pid>>,
    pub locations: Vec<Location>,
    /// A caller comes before what it calls.
    pub nodes: Vec<CallTreeNode>,
    pub thread_names: Vec<String>,
    pub sums: StackSums,
    pub rates: SampleRates,
}

/// Builds [`MergedStacks`], by interning the modules, locations and nodes of each file that is added.
#[derive(Default)]
pub struct StackMerger {
    /// Whether each sample is kept with its time, which takes memory for each.
    keeps_timeline: bool,
    /// Whether weights are also summed by time slice.
    keeps_time_slices: bool,
    modules: IndexSet<ModuleKey>,
    mapped_by: Vec<BTreeSet<Pid>>,
    locations: IndexSet<Location>,
    nodes: IndexSet<CallTreeNode>,
    thread_names: IndexSet<String>,
    /// A clock's samples weigh their period here, since a later file may have another.
    sums: StackSums,
    rates: SampleRates,
}

/// What a module or a location of one file has become in the merged stacks.
#[derive(Clone, Copy)]
struct InternedEntry {
    index: u32,
    /// Whether the module, or the location's module, is an MPI library.
    is_mpi: bool,
}

/// What a node of one file has become in the merged stacks.
#[derive(Clone, Copy)]
struct InternedNode {
    index: u32,
    location: u32,
    /// The innermost location of Python on the stack, which may be the mark for unread frames.
    python_location: Option<u32>,
    /// Whether an MPI library is anywhere on the stack.
    is_in_mpi: bool,
}

impl StackMerger {
    pub fn new(keeps_timeline: bool, keeps_time_slices: bool) -> Self {
        Self { keeps_timeline, keeps_time_slices, ..Self::default() }
    }

    /// Moves the stacks, samples and waits out of `file`. Of its profile, only the threads remain.
    pub fn add_file(&mut self, file: &mut WindowFile, filter: &Filter) -> FileSamples {
        let nodes = self.intern_stacks(file);
        self.rates.add_file(file);
        let blames_python = filter.frames != Some(FrameChoice::Native);
        let all = sum_samples(file, &nodes, blames_python);
        filter.apply(file);
        let selected =
            if filter.selects_all() { all.clone() } else { sum_samples(file, &nodes, blames_python) };
        file.regions.samples = Vec::new();
        if !self.keeps_timeline {
            file.regions.spans.ended = Vec::new();
        }
        FileSamples { selected, all, timeline: self.add_samples_and_waits(file, &nodes) }
    }

    /// Returns the result, and frees the hash tables that only interning needs.
    pub fn finish(mut self) -> MergedStacks {
        if let Some(period_ns) = self.rates.common_period_ns() {
            let StackSums { samples, samples_by_cpu, python_process_weight, weight_by_slice, .. } =
                &mut self.sums;
            let weights =
                samples.values_mut().chain(samples_by_cpu.values_mut()).map(|amount| &mut amount.weight);
            for weight in weights.chain(weight_by_slice.values_mut()).chain([python_process_weight]) {
                *weight /= period_ns;
            }
        }
        MergedStacks {
            modules: self.modules.into_iter().collect(),
            mapped_by: self.mapped_by,
            locations: self.locations.into_iter().collect(),
            nodes: self.nodes.into_iter().collect(),
            thread_names: self.thread_names.into_iter().collect(),
            sums: self.sums,
            rates: self.rates,
        }
    }

    /// Moves the file's modules, locations and nodes into ours, and returns what each of its nodes has become.
    fn intern_stacks(&mut self, file: &mut WindowFile) -> Vec<InternedNode> {
        let profile = &mut file.profile;
        let modules: Vec<InternedEntry> =
            mem::take(&mut profile.modules).into_iter().map(|module| self.intern_module(module)).collect();

        let mut locations: Vec<InternedEntry> = Vec::with_capacity(profile.locations.len());
        for mut location in mem::take(&mut profile.locations) {
            let mut is_mpi = false;
            if let Location::Native { module, .. } = &mut location {
                let interned = modules[*module as usize];
                *module = interned.index;
                is_mpi = interned.is_mpi;
            }
            locations.push(InternedEntry { index: intern(&mut self.locations, location), is_mpi });
        }

        let mut nodes: Vec<InternedNode> = Vec::with_capacity(profile.nodes.len());
        for node in mem::take(&mut profile.nodes) {
            let caller = match node.caller_distance {
                0 => InternedNode {
                    index: CallTreeNode::ROOT,
                    location: 0,
                    python_location: None,
                    is_in_mpi: false,
                },
                distance => nodes[nodes.len() - distance as usize],
            };
            let location = locations[node.location as usize];
            nodes.push(InternedNode {
                index: intern(
                    &mut self.nodes,
                    CallTreeNode { caller: caller.index, location: location.index },
                ),
                location: location.index,
                python_location: self.innermost_python(caller.python_location, location.index),
                is_in_mpi: caller.is_in_mpi || location.is_mpi,
            });
        }
        nodes
    }

    /// Returns the innermost location of Python on a stack, given that of its caller's stack and its own location.
    fn innermost_python(&self, of_caller: Option<u32>, location: u32) -> Option<u32> {
        let is_trampoline = |location: u32| matches!(&self.locations[location as usize], Location::Jit(name) if name.starts_with(PYTHON_PREFIX));
        let is_python = match &self.locations[location as usize] {
            Location::Python(_) => true,
            // A trampoline tells the function even where the interpreter's frames were not read.
            Location::Mark(Mark::UnreadPython) => !of_caller.is_some_and(is_trampoline),
            _ => is_trampoline(location),
        };
        if is_python { Some(location) } else { of_caller }
    }

    fn intern_module(&mut self, module: Module) -> InternedEntry {
        let file_name = module.path.rsplit(|byte| *byte == b'/').next();
        let is_mpi = file_name.is_some_and(|name| name.starts_with(b"libmpi"));
        let index = intern(&mut self.modules, ModuleKey { path: module.path, identity: module.identity });
        self.mapped_by.resize(self.modules.len(), BTreeSet::new());
        let pids = &mut self.mapped_by[index as usize];
        if pids.len() < MAX_PIDS_PER_MODULE {
            pids.insert(module.seen_in);
        }
        InternedEntry { index, is_mpi }
    }

    /// Moves the file's samples and waits into the sums, and returns its timeline if that is kept.
    fn add_samples_and_waits(&mut self, file: &mut WindowFile, nodes: &[InternedNode]) -> Vec<TimedSample> {
        let threads = file.profile.threads.iter();
        let thread_names: Vec<u32> =
            threads.map(|thread| intern(&mut self.thread_names, thread.name.clone())).collect();
        let stack_of = |thread: u32, node: u32, is_whole: bool| ThreadStack {
            thread_name: thread_names[thread as usize],
            node: nodes[node as usize].index,
            is_whole,
        };
        let samples = mem::take(&mut file.profile.samples);

        // The samples of different CPUs alternate, so they are counted in a hash table, which is quicker.
        let mut samples_by_cpu: HashMap<u32, Amount> = HashMap::default();
        let mut by_thread = vec![ThreadWeight::default(); thread_names.len()];
        let period_ns = rates::period_ns(file);
        let slice_us = file.elapsed_ns.unwrap_or(0) / 1000 / TIME_SLICES as u64 + 1;
        let mut timeline = Vec::new();
        let mut after_us = 0_u64;
        for sample in &samples {
            let stack = stack_of(sample.thread, sample.node, sample.whole);
            let weight = sample.weight.max(1).saturating_mul(period_ns);
            *self.sums.samples.entry(stack).or_default() += Amount { samples: 1, weight };
            *samples_by_cpu.entry(sample.cpu).or_default() += Amount { samples: 1, weight };
            let thread = &mut by_thread[sample.thread as usize];
            thread.weight = thread.weight.saturating_add(weight);
            thread.has_python |= nodes[sample.node as usize].python_location.is_some();
            after_us = after_us.saturating_add(sample.after_us);
            if self.keeps_time_slices {
                let slice = (after_us / slice_us).min(TIME_SLICES as u64 - 1) as u8;
                let sum =
                    self.sums.weight_by_slice.entry(StackInSlice { node: stack.node, slice }).or_default();
                *sum = sum.saturating_add(weight);
            }
            if self.keeps_timeline {
                let after_ns = after_us.saturating_mul(1000);
                timeline.push(TimedSample {
                    after_ns,
                    thread: sample.thread,
                    cpu: sample.cpu,
                    stack,
                    weight: sample.weight.max(1),
                });
            }
        }
        for (cpu, amount) in samples_by_cpu {
            *self.sums.samples_by_cpu.entry(cpu).or_default() += amount;
        }
        self.sums.python_process_weight =
            self.sums.python_process_weight.saturating_add(weigh_python_processes(file, &by_thread));
        for wait in mem::take(&mut file.waits) {
            *self.sums.waits.entry(stack_of(wait.thread, wait.node, wait.whole)).or_default() +=
                Amount { samples: wait.times, weight: wait.blocked_ns };
        }
        timeline
    }
}

#[derive(Clone, Default)]
struct ThreadWeight {
    weight: u64,
    has_python: bool,
}

/// Returns the weight of the file's processes in which some thread has run Python.
fn weigh_python_processes(file: &WindowFile, by_thread: &[ThreadWeight]) -> u64 {
    let threads = || file.profile.threads.iter().zip(by_thread);
    let pids: BTreeSet<Pid> =
        threads().filter(|(_, sums)| sums.has_python).map(|(thread, _)| thread.pid).collect();
    let in_python_processes = threads().filter(|(thread, _)| pids.contains(&thread.pid));
    in_python_processes.map(|(_, sums)| sums.weight).fold(0, u64::saturating_add)
}

/// Adds a value to the set unless it is there, and returns its index.
fn intern<T: Eq + Hash>(set: &mut IndexSet<T>, value: T) -> u32 {
    set.insert_full(value).0 as u32
}

/// Sums the samples that the file has now. `nodes` says what each of its nodes has become.
fn sum_samples(file: &WindowFile, nodes: &[InternedNode], blames_python: bool) -> SampleSums {
    let ranks: Vec<Option<u32>> =
        file.profile.threads.iter().map(|thread| file.rank_of(thread.pid)).collect();
    let mut by_thread = vec![Amount::default(); ranks.len()];
    let mut by_leaf: HashMap<RankLeaf, u64> = HashMap::default();
    for sample in &file.profile.samples {
        let weight = sample.weight.max(1);
        by_thread[sample.thread as usize] += Amount { samples: 1, weight };
        if let Some(rank) = ranks[sample.thread as usize] {
            let InternedNode { location, python_location, is_in_mpi, .. } = nodes[sample.node as usize];
            let location = python_location.filter(|_| blames_python).unwrap_or(location);
            let sum = by_leaf.entry(RankLeaf { rank, location, is_in_mpi }).or_default();
            *sum = sum.saturating_add(weight);
        }
    }
    let mut by_region = vec![Amount::default(); file.regions.names.len()];
    for (sample, region) in &file.regions.samples {
        by_region[*region as usize] +=
            Amount { samples: 1, weight: file.profile.samples[*sample].weight.max(1) };
    }
    SampleSums { by_thread, by_region, by_leaf: by_leaf.into_iter().collect() }
}
