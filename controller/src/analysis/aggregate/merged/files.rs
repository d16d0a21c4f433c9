//! Adds up the files that one agent has written in many windows.

use std::collections::BTreeMap;
use std::mem;

use foldhash::HashMap;
use perftap_common::process::ProcessId;
use perftap_common::recording::frame::{
    Counter, Reading, RegionName, RegionTotal, Scope, Suspension, ThreadEntry,
};
use perftap_common::recording::window_file::{RegionTree, WindowFile};

use super::counters::{CounterList, ReadingSum, Treatment};
use crate::analysis::aggregate::counters::{not_counted, weaken_source};
use crate::recording::merge::{Amount, FileSamples, IndexSet, RankWeight, SampleSums};
use crate::recording::read::MergedFile;
use crate::support::sum::saturating_sum;

const NOT_IN_EVERY_WINDOW: &str = "only some of the merged windows have measured it there";

#[derive(Default)]
pub struct SummedFiles {
    files: Vec<SummedFile>,
    /// An agent has a sum for each way in which it has sampled.
    by_agent: HashMap<(String, ProcessId), Vec<usize>>,
    /// The counters that are read in regions, each with the number of files that have it.
    region_counters: Vec<(Counter, usize)>,
    files_with_regions: usize,
}

struct SummedFile {
    /// The first of the files, whose tables are kept below until the end.
    first: WindowFile,
    threads: IndexSet<ThreadEntry>,
    readings: BTreeMap<(Scope, u32), ReadingSum>,
    /// For each counter of memory, the readings of the one file that counts.
    levels: BTreeMap<u32, Level>,
    region_names: IndexSet<RegionName>,
    regions: Vec<RegionSum>,
    /// The samples that the filter selects, and all samples.
    samples: [SampleSums; 2],
    /// These are by rank and node: of all samples, of the selected ones, and of blocked time.
    by_rank: [HashMap<(u32, u32), u64>; 3],
    is_filtered: bool,
}

#[derive(Default)]
struct Level {
    /// The index of the window.
    window: usize,
    readings: Vec<(Scope, Reading)>,
}

impl Level {
    fn total(&self) -> u64 {
        saturating_sum(self.readings.iter().map(|(_, reading)| reading.value))
    }
}

#[derive(Default)]
struct RegionSum {
    calls: u64,
    wall_ns: u64,
    readings: Vec<ReadingSum>,
    suspension: Option<Suspension>,
}

impl SummedFiles {
    /// The window's totals must have been added to `counters`.
    pub fn add_window(&mut self, files: Vec<MergedFile>, counters: &CounterList) {
        for MergedFile { contents: mut file, samples, .. } in files {
            let threads = mem::take(&mut file.profile.threads);
            let (readings, regions) = (mem::take(&mut file.readings), mem::take(&mut file.regions));
            let treatments: Vec<_> =
                file.begin.counters.iter().map(|counter| counters.treatment(&counter.name)).collect();
            let region_counters = self.add_region_counters(&regions);
            let sum = self.sum_of(file);
            sum.add_readings(readings, &treatments);
            let threads: Vec<usize> =
                threads.into_iter().map(|thread| sum.threads.insert_full(thread).0).collect();
            let regions = sum.add_regions(regions, &region_counters);
            sum.add_samples(samples, &threads, &regions);
        }
    }

    /// Returns the index that each of the tree's counters has among those of all files.
    fn add_region_counters(&mut self, tree: &RegionTree) -> Vec<usize> {
        if tree.names.is_empty() {
            return Vec::new();
        }
        self.files_with_regions += 1;
        let mut indices = Vec::new();
        for counter in &tree.counters {
            let known = self.region_counters.iter().position(|(known, _)| known.name == counter.name);
            let index = known.unwrap_or_else(|| {
                self.region_counters.push((counter.clone(), 0));
                self.region_counters.len() - 1
            });
            let (known, files) = &mut self.region_counters[index];
            weaken_source(&mut known.source, &counter.source);
            *files += 1;
            indices.push(index);
        }
        indices
    }

    /// Returns the sum that a file belongs to, with the file's single figures added.
    fn sum_of(&mut self, file: WindowFile) -> &mut SummedFile {
        let indices = self.by_agent.entry((file.begin.host.clone(), file.begin.process)).or_default();
        let is_alike = |first: &WindowFile| {
            first.begin.sampling == file.begin.sampling && first.begin.rank == file.begin.rank
        };
        let Some(&index) = indices.iter().find(|index| is_alike(&self.files[**index].first)) else {
            indices.push(self.files.len());
            self.files.push(SummedFile::new(file));
            return self.files.last_mut().expect("it has just been added");
        };
        let sum = &mut self.files[index].first;
        sum.begin.start_span_ns = sum.begin.start_span_ns.max(file.begin.start_span_ns);
        sum.span_ns = sum.span_ns.max(file.span_ns);
        sum.lost_samples = sum.lost_samples.saturating_add(file.lost_samples);
        sum.agent_cpu_ns = sum.agent_cpu_ns.saturating_add(file.agent_cpu_ns);
        if let Some(births) = file.births {
            let all = sum.births.get_or_insert_default();
            all.unlisted_threads = all.unlisted_threads.saturating_add(births.unlisted_threads);
            all.unlisted_processes = all.unlisted_processes.saturating_add(births.unlisted_processes);
        }
        sum.scales.extend(file.scales);
        sum.ranks.extend(file.ranks);
        sum.incomplete_usage.extend(file.incomplete_usage);
        sum.unsampled = sum.unsampled.take().or(file.unsampled);
        if sum.monitored_gpus.is_empty() {
            sum.monitored_gpus = file.monitored_gpus;
        }
        &mut self.files[index]
    }

    pub fn finish(self, counters: &CounterList) -> Vec<MergedFile> {
        let mut region_counters = Vec::new();
        for (mut counter, files) in self.region_counters {
            if files < self.files_with_regions {
                weaken_source(&mut counter.source, &Err(not_counted(NOT_IN_EVERY_WINDOW)));
            }
            region_counters.push(counter);
        }
        let mut files: Vec<MergedFile> =
            self.files.into_iter().map(|file| file.finish(counters, &region_counters)).collect();
        files.sort_by_key(|file| file.contents.begin.start_unix_ns);
        files
    }
}

impl SummedFile {
    fn new(mut first: WindowFile) -> Self {
        (first.series, first.caveats, first.begin.counters) = Default::default();
        (first.begin.label, first.cause) = (None, None);
        let no_samples = SampleSums { by_thread: Vec::new(), by_region: Vec::new() };
        Self {
            first,
            threads: IndexSet::default(),
            readings: BTreeMap::new(),
            levels: BTreeMap::new(),
            region_names: IndexSet::default(),
            regions: Vec::new(),
            samples: [no_samples.clone(), no_samples],
            by_rank: Default::default(),
            is_filtered: false,
        }
    }

    fn add_readings(&mut self, readings: BTreeMap<(Scope, u32), Reading>, treatments: &[(u32, Treatment)]) {
        let mut levels: BTreeMap<u32, (Level, bool)> = BTreeMap::new();
        for ((scope, counter), reading) in readings {
            match treatments[counter as usize] {
                (counter, Treatment::Add) => self.readings.entry((scope, counter)).or_default().add(reading),
                (counter, Treatment::Replace { window, is_peak }) => {
                    let (level, _) =
                        levels.entry(counter).or_insert((Level { window, readings: Vec::new() }, is_peak));
                    level.readings.push((scope, reading));
                }
                (_, Treatment::Ignore) => {}
            }
        }
        // An agent has several files in one window after an `exec`.
        for (counter, (level, is_peak)) in levels {
            let kept = self.levels.entry(counter).or_default();
            if !is_peak || (level.window, level.total()) >= (kept.window, kept.total()) {
                *kept = level;
            }
        }
    }

    /// Returns the index that each of the tree's regions has here.
    fn add_regions(&mut self, tree: RegionTree, counter_indices: &[usize]) -> Vec<usize> {
        let mut indices: Vec<usize> = Vec::new();
        for (RegionName { parent, name }, total) in tree.names.into_iter().zip(tree.totals) {
            let parent = parent.map(|parent| indices[parent as usize] as u32);
            let (index, _) = self.region_names.insert_full(RegionName { parent, name });
            self.regions.resize_with(self.region_names.len(), RegionSum::default);
            let sum = &mut self.regions[index];
            sum.calls = sum.calls.saturating_add(total.calls);
            sum.wall_ns = sum.wall_ns.saturating_add(total.wall_ns);
            for (counter, reading) in counter_indices.iter().zip(total.readings) {
                sum.readings.resize(sum.readings.len().max(counter + 1), ReadingSum::default());
                sum.readings[*counter].add(reading);
            }
            indices.push(index);
        }
        for suspension in tree.suspensions.values() {
            let sum = self.regions[indices[suspension.region as usize]].suspension.get_or_insert_default();
            sum.wall_ns = sum.wall_ns.saturating_add(suspension.wall_ns);
            sum.unobserved_ns = sum.unobserved_ns.saturating_add(suspension.unobserved_ns);
        }
        indices
    }

    fn add_samples(&mut self, samples: FileSamples, threads: &[usize], regions: &[usize]) {
        let add = |sums: &mut Vec<Amount>, length: usize, indices: &[usize], amounts: Vec<Amount>| {
            sums.resize(length, Amount::default());
            for (index, amount) in indices.iter().zip(amounts) {
                sums[*index] += amount;
            }
        };
        for (sums, new) in self.samples.iter_mut().zip([samples.selected, samples.all]) {
            add(&mut sums.by_thread, self.threads.len(), threads, new.by_thread);
            add(&mut sums.by_region, self.regions.len(), regions, new.by_region);
        }
        self.is_filtered = samples.selected_by_rank.is_some();
        let by_rank =
            [samples.all_by_rank, samples.selected_by_rank.unwrap_or_default(), samples.blocked_by_rank];
        for (sums, entries) in self.by_rank.iter_mut().zip(by_rank) {
            for RankWeight { rank, node, weight } in entries {
                let sum = sums.entry((rank, node)).or_default();
                *sum = sum.saturating_add(weight);
            }
        }
    }

    fn finish(self, counters: &CounterList, region_counters: &[Counter]) -> MergedFile {
        let mut file = self.first;
        file.begin.counters = counters.descriptions();
        file.profile.threads = self.threads.into_iter().collect();
        for (key @ (_, counter), sum) in self.readings {
            file.readings.insert(key, counters.scaled(counter, sum));
        }
        for (counter, Level { window, readings }) in self.levels {
            if counters.level_window(counter) == Some(window) {
                file.readings
                    .extend(readings.into_iter().map(|(scope, reading)| ((scope, counter), reading)));
            }
        }
        let tree = &mut file.regions;
        tree.names = self.region_names.into_iter().collect();
        if !tree.names.is_empty() {
            tree.counters = region_counters.to_vec();
        }
        for (region, RegionSum { calls, wall_ns, readings, suspension }) in (0..).zip(self.regions) {
            let readings = readings.into_iter().map(|sum| sum.to_reading(1.0, 0)).collect();
            tree.totals.push(RegionTotal { region, calls, wall_ns, readings });
            tree.suspensions
                .extend(suspension.map(|suspension| (region, Suspension { region, ..suspension })));
        }
        let [all_by_rank, selected_by_rank, blocked_by_rank] = self.by_rank.map(|sums| {
            Vec::from_iter(sums.into_iter().map(|((rank, node), weight)| RankWeight { rank, node, weight }))
        });
        let [selected, all] = self.samples;
        let selected_by_rank = self.is_filtered.then_some(selected_by_rank);
        let samples = FileSamples {
            selected,
            all,
            all_by_rank,
            selected_by_rank,
            blocked_by_rank,
            timeline: Vec::new(),
            timed_waits: Vec::new(),
        };
        MergedFile { contents: file, samples, is_being_written: false }
    }
}
