//! Merges the stacks of a window's files into one call tree, a file at a time. It does no I/O.
//!
//! Each file's samples are dropped once they are counted, so memory grows with the number of distinct
//! stacks, and not with the number of samples or ranks. Samples are counted both before and after the
//! filter, so that a report can tell "filtered out" from "none".

use std::collections::BTreeSet;
use std::mem;
use std::ops::Range;

use foldhash::HashMap;
use perftap_common::process::Pid;
use perftap_common::recording::dump::Dump;
use perftap_common::recording::frame::Location;
use perftap_common::recording::window_file::WindowFile;

use super::filter::Filter;
use super::gpu::{GpuMerger, GpuSums};
use super::off_cpu::{self, ThreadRole};
use super::rates::{self, SampleRates};
use super::subsample::Subsample;
pub use super::sums::*;
pub use super::tables::{CallTreeNode, IndexSet, ModuleKey, PYTHON_PREFIX};
use super::tables::{InternedNode, TableInterner, intern};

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
    /// This is empty if the stacks are of several windows.
    pub subsample: Subsample,
    /// This is `None` unless the window's session traces GPUs.
    pub gpu: Option<GpuSums>,
}

/// Builds [`MergedStacks`] from each file that is added.
#[derive(Default)]
pub struct StackMerger {
    /// Whether each sample is kept with its time, which takes memory for each.
    keeps_timeline: bool,
    /// Whether weights are also summed by time slice.
    keeps_time_slices: bool,
    wants_wall_time: bool,
    wants_gpu_time: bool,
    tables: TableInterner,
    thread_names: IndexSet<String>,
    /// A clock's samples weigh their period here, since a later file may have another.
    sums: StackSums,
    rates: SampleRates,
    subsample: Subsample,
    gpu: GpuMerger,
    /// This is `None` unless the files of several windows are added.
    several: Option<EndedWindows>,
}

/// The sums of the windows that have ended.
#[derive(Default)]
struct EndedWindows {
    /// Whether the caller needs the weights by time slice. Each window's weights are summed in any case.
    keeps_time_slices: bool,
    weight_by_slice: HashMap<StackInSlice, u64>,
    gpu: Option<GpuSums>,
}

/// What the numbers in one file stand for.
struct FileKeys {
    nodes: Vec<InternedNode>,
    thread_names: Vec<u32>,
    /// This is empty if the file has no off-CPU time.
    roles: Vec<ThreadRole>,
    slice_ns: u64,
}

impl FileKeys {
    fn role_of(&self, thread: u32) -> ThreadRole {
        self.roles.get(thread as usize).copied().unwrap_or_default()
    }

    fn stack_of(&self, thread: u32, node: u32, is_whole: bool) -> ThreadStack {
        let (thread_name, node) = (self.thread_names[thread as usize], self.nodes[node as usize].index);
        ThreadStack { thread_name, node, is_whole, is_waiting: false, role: ThreadRole::default() }
    }

    fn slice_at(&self, elapsed_ns: u64) -> u8 {
        (elapsed_ns / self.slice_ns).min(TIME_SLICES as u64 - 1) as u8
    }
}

impl StackMerger {
    pub fn new(keeps_timeline: bool, keeps_time_slices: bool, filter: &Filter) -> Self {
        let gpu = GpuMerger::new(filter.clone(), keeps_timeline, keeps_time_slices && filter.gpu);
        Self {
            keeps_timeline,
            keeps_time_slices,
            wants_wall_time: filter.wall.is_some(),
            wants_gpu_time: filter.gpu,
            gpu,
            ..Self::default()
        }
    }

    /// Prepares for the files of several windows, each of which [`Self::end_window`] must end.
    pub fn expect_several_windows(&mut self) {
        let keeps_time_slices = mem::replace(&mut self.keeps_time_slices, true);
        self.several = Some(EndedWindows { keeps_time_slices, ..EndedWindows::default() });
        self.gpu.keep_time_slices_if_weighing();
    }

    /// Returns the weights of the stacks in the files that have been added since the last call.
    pub fn end_window(&mut self) -> PackedWeights {
        let several = self.several.get_or_insert_default();
        // The time between two windows must not pass for a device's idle time, so each window's traces end here.
        let gpu = self.gpu.finish(&mut self.tables, &mut self.thread_names);
        let packed = match &gpu {
            _ if !self.wants_gpu_time => {
                PackedWeights::new(self.sums.weight_by_slice.iter().map(|(a, b)| (*a, *b)))
            }
            Some(gpu) => PackedWeights::new(gpu.launches_by_slice.iter().copied()),
            None => PackedWeights::default(),
        };
        for (stack, weight) in self.sums.weight_by_slice.drain().filter(|_| several.keeps_time_slices) {
            let sum = several.weight_by_slice.entry(stack).or_default();
            *sum = sum.saturating_add(weight);
        }
        if let Some(mut gpu) = gpu {
            gpu.launches_by_slice.retain(|_| several.keeps_time_slices);
            several.gpu.get_or_insert_default().add(gpu);
        }
        packed
    }

    pub fn location_count(&self) -> usize {
        self.tables.locations.len()
    }

    /// Moves the stacks, samples and waits out of `file`. Of its profile, only the threads remain.
    pub fn add_file(&mut self, file: &mut WindowFile, filter: &Filter) -> FileSamples {
        off_cpu::add_time_without_stacks(file);
        let threads = file.profile.threads.iter();
        let keys = FileKeys {
            thread_names: threads.map(|thread| intern(&mut self.thread_names, thread.name.clone())).collect(),
            roles: if file.waits.is_empty() { Vec::new() } else { off_cpu::find_roles(file) },
            nodes: self.tables.add(&mut file.profile),
            slice_ns: match self.several {
                Some(EndedWindows { keeps_time_slices: false, .. }) => u64::MAX,
                _ => (file.elapsed_ns.unwrap_or(0) / 1000 / TIME_SLICES as u64 + 1) * 1000,
            },
        };
        file.dump.take_if(|_| self.several.is_some());
        if let Some(dump) = &mut file.dump {
            self.add_dump(dump);
        }
        self.rates.add_file(file);
        self.gpu.add_file(file, &keys.thread_names, &|thread, node, is_whole| {
            keys.stack_of(thread, node, is_whole)
        });
        let (all, all_by_rank) = (sum_samples(file), sum_samples_by_rank(file, &keys));
        let blocked_by_rank = sum_waits_by_rank(file, &keys);
        filter.apply(file);
        let selected = if filter.selects_all() { all.clone() } else { sum_samples(file) };
        let selected_by_rank = (!filter.selects_all()).then(|| sum_samples_by_rank(file, &keys));
        file.regions.samples = Vec::new();
        if !self.keeps_timeline {
            file.regions.spans.ended = Vec::new();
        }
        let timed_waits = self.add_waits(file, &keys);
        FileSamples {
            selected,
            all,
            all_by_rank,
            selected_by_rank,
            blocked_by_rank,
            timeline: self.add_samples(file, &keys),
            timed_waits,
        }
    }

    /// Moves a dump's tables into the call tree, whose nodes its stacks then refer to.
    pub fn add_dump(&mut self, dump: &mut Dump) {
        let nodes = self.tables.add(&mut dump.tables);
        for thread in dump.processes.iter_mut().flat_map(|process| &mut process.threads) {
            for stack in &mut thread.stacks {
                stack.node = nodes[stack.node as usize].index;
            }
        }
    }

    /// Returns the result, and frees the hash tables that only interning needs.
    pub fn finish(mut self) -> MergedStacks {
        let gpu = match self.several.take() {
            Some(EndedWindows { weight_by_slice, gpu, .. }) => {
                self.sums.weight_by_slice = weight_by_slice;
                gpu.map(GpuSums::joined)
            }
            None => self.gpu.finish(&mut self.tables, &mut self.thread_names),
        };
        if let Some(period_ns) = self.rates.common_period_ns() {
            let StackSums { samples, samples_by_cpu, python_process_weight, weight_by_slice, .. } =
                &mut self.sums;
            let weights =
                samples.values_mut().chain(samples_by_cpu.values_mut()).map(|amount| &mut amount.weight);
            let by_slice = weight_by_slice.values_mut().filter(|_| !self.wants_wall_time);
            for weight in weights.chain(by_slice).chain([python_process_weight]) {
                *weight /= period_ns;
            }
        }
        MergedStacks {
            gpu,
            modules: self.tables.modules.into_iter().collect(),
            mapped_by: self.tables.mapped_by,
            locations: self.tables.locations.into_iter().collect(),
            nodes: self.tables.nodes.into_iter().collect(),
            thread_names: self.thread_names.into_iter().collect(),
            sums: self.sums,
            rates: self.rates,
            subsample: self.subsample,
        }
    }

    /// Moves the file's samples into the sums, and returns its timeline if that is kept.
    fn add_samples(&mut self, file: &mut WindowFile, keys: &FileKeys) -> Vec<TimedSample> {
        let samples = mem::take(&mut file.profile.samples);
        // The samples of different CPUs alternate, so they are counted in a hash table, which is quicker.
        let mut samples_by_cpu: HashMap<u32, Amount> = HashMap::default();
        let mut by_thread = vec![ThreadWeight::default(); keys.thread_names.len()];
        let period_ns = rates::period_ns(file);
        let wall_ns = self.wants_wall_time.then(|| rates::cpu_ns_per_sample(file).unwrap_or(0));
        let cpu_ns = rates::cpu_ns_per_sample(file);
        let mut timeline = Vec::new();
        let mut after_ns = 0_u64;
        for sample in &samples {
            let stack = keys.stack_of(sample.thread, sample.node, sample.whole);
            let weight = sample.weight.max(1).saturating_mul(period_ns);
            *self.sums.samples.entry(stack).or_default() += Amount { samples: 1, weight };
            *samples_by_cpu.entry(sample.cpu).or_default() += Amount { samples: 1, weight };
            if let Some(weight @ 1..) = wall_ns {
                let stack = ThreadStack { role: keys.role_of(sample.thread), ..stack };
                *self.sums.wall.entry(stack).or_default() += Amount { samples: 1, weight };
            }
            let thread = &mut by_thread[sample.thread as usize];
            thread.weight = thread.weight.saturating_add(weight);
            thread.has_python |= keys.nodes[sample.node as usize].has_python;
            after_ns = after_ns.saturating_add(sample.after_us.saturating_mul(1000));
            if self.keeps_time_slices {
                self.add_to_slice(stack, keys.slice_at(after_ns), wall_ns.unwrap_or(weight));
            }
            if self.several.is_none() {
                let time_unix_ns = file.begin.start_unix_ns.saturating_add(after_ns);
                self.subsample.offer(time_unix_ns, stack.node, cpu_ns.unwrap_or(weight));
            }
            if self.keeps_timeline {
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
        timeline
    }

    /// Moves the file's waits into the sums, and returns them with their times if the timeline is kept.
    fn add_waits(&mut self, file: &mut WindowFile, keys: &FileKeys) -> Vec<TimedWait> {
        let mut timed_waits = Vec::new();
        for checkpoint in mem::take(&mut file.waits) {
            let Range { start, end } = checkpoint.elapsed_ns;
            let slices = keys.slice_at(start.min(end))..=keys.slice_at(end);
            for wait in checkpoint.waits {
                let role = keys.role_of(wait.thread);
                let stack = ThreadStack {
                    is_waiting: true,
                    role,
                    ..keys.stack_of(wait.thread, wait.node, wait.whole)
                };
                let amount = Amount { samples: wait.times, weight: wait.blocked_ns };
                if !keys.nodes[wait.node as usize].is_wait_for_cpu {
                    *self.sums.waits.entry(stack).or_default() += amount;
                }
                if self.keeps_timeline {
                    let (thread, waited_ns) = (wait.thread, wait.blocked_ns);
                    timed_waits.push(TimedWait { between_ns: start..end, thread, stack, waited_ns });
                }
                if self.wants_wall_time && amount.weight > 0 {
                    *self.sums.wall.entry(stack).or_default() += amount;
                }
                if self.wants_wall_time && self.keeps_time_slices {
                    for slice in slices.clone() {
                        self.add_to_slice(stack, slice, wait.blocked_ns / slices.len() as u64);
                    }
                }
            }
        }
        timed_waits
    }

    fn add_to_slice(&mut self, stack: ThreadStack, slice: u8, weight: u64) {
        let key =
            StackInSlice { node: stack.node, slice, is_waiting_helper: stack.role == ThreadRole::Helper };
        let sum = self.sums.weight_by_slice.entry(key).or_default();
        *sum = sum.saturating_add(weight);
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

/// Sums the samples that the file has now.
fn sum_samples(file: &WindowFile) -> SampleSums {
    let mut by_thread = vec![Amount::default(); file.profile.threads.len()];
    for sample in &file.profile.samples {
        by_thread[sample.thread as usize] += Amount { samples: 1, weight: sample.weight.max(1) };
    }
    let mut by_region = vec![Amount::default(); file.regions.names.len()];
    for (sample, region) in &file.regions.samples {
        by_region[*region as usize] +=
            Amount { samples: 1, weight: file.profile.samples[*sample].weight.max(1) };
    }
    SampleSums { by_thread, by_region }
}

fn sum_samples_by_rank(file: &WindowFile, keys: &FileKeys) -> Vec<RankWeight> {
    let samples = file.profile.samples.iter();
    sum_by_rank(
        file,
        samples.map(|sample| (sample.thread, keys.nodes[sample.node as usize].index, sample.weight.max(1))),
    )
}

fn sum_waits_by_rank(file: &WindowFile, keys: &FileKeys) -> Vec<RankWeight> {
    let waits = file.waits.iter().flat_map(|checkpoint| &checkpoint.waits);
    let blocked = waits.filter(|wait| {
        keys.role_of(wait.thread) == ThreadRole::Main && !keys.nodes[wait.node as usize].is_wait_for_cpu
    });
    sum_by_rank(
        file,
        blocked.map(|wait| (wait.thread, keys.nodes[wait.node as usize].index, wait.blocked_ns)),
    )
}

/// Each entry is one of the file's threads, a node of the call tree, and a weight.
fn sum_by_rank(file: &WindowFile, entries: impl Iterator<Item = (u32, u32, u64)>) -> Vec<RankWeight> {
    let ranks: Vec<Option<u32>> =
        file.profile.threads.iter().map(|thread| file.rank_of(thread.pid)).collect();
    let mut sums: HashMap<(u32, u32), u64> = HashMap::default();
    for (thread, node, weight) in entries {
        if let Some(rank) = ranks[thread as usize] {
            let sum = sums.entry((rank, node)).or_default();
            *sum = sum.saturating_add(weight);
        }
    }
    sums.into_iter().map(|((rank, node), weight)| RankWeight { rank, node, weight }).collect()
}
