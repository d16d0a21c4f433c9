//! Selects some of a window's samples, by rank, process, thread, CPU or region, and some of their frames.
//!
//! Counters cannot be divided in that way, so they stay those of the whole window.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::str::FromStr;

use perftap_common::cpus;
use perftap_common::recording::frame::{RegionName, ThreadEntry};
use perftap_common::recording::window_file::WindowFile;

use super::stretch::Stretch;

/// The terms that a sample must meet, all at once. A term that is `None` is met by every sample.
#[derive(Clone, Default)]
pub struct Filter {
    pub rank: Option<RankList>,
    /// The pid or the command of a process.
    pub process: Option<String>,
    /// The tid or the name of a thread.
    pub thread: Option<String>,
    pub cpu: Option<BTreeSet<u32>>,
    /// The name of a region, or the end of its path, such as `step/solve`. The regions below it count too.
    pub region: Option<String>,
    /// The frames that stacks show. This selects no samples. Without it, each view makes its own choice.
    pub frames: Option<FrameChoice>,
    /// With this, stacks are weighted by wall time, on and off the CPU. It selects no samples either.
    pub wall: Option<WallThreads>,
    /// With this, stacks are weighted by the device time that they have launched.
    pub gpu: bool,
    /// With this, each window is cut to a range of time before the terms apply. That cuts its counters too.
    pub stretch: Option<Stretch>,
}

/// The threads whose wall time is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WallThreads {
    All,
    /// Each idle thread would otherwise weigh as much as one that does the job's work.
    NotIdle,
}

/// Which frames a stack shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FrameChoice {
    /// Those of Python, JavaScript and the like, and PyTorch's operators.
    Script,
    Native,
    #[default]
    All,
}

/// A list of ranks and ranges of ranks, such as `0,2-5`.
#[derive(Clone)]
pub struct RankList {
    /// The list as the user wrote it, which is how reports show it.
    text: String,
    ranges: Vec<RangeInclusive<u32>>,
}

#[derive(Debug, thiserror::Error)]
#[error("write it like 0,2-5")]
pub struct InvalidRankList;

impl FromStr for RankList {
    type Err = InvalidRankList;

    fn from_str(text: &str) -> Result<Self, InvalidRankList> {
        let parse_rank = |rank: &str| rank.trim().parse::<u32>().map_err(|_| InvalidRankList);
        let mut ranges = Vec::new();
        for item in text.trim().trim_end_matches(',').split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let range = parse_rank(first)?..=parse_rank(last)?;
            if range.is_empty() {
                return Err(InvalidRankList);
            }
            ranges.push(range);
        }
        Ok(Self { text: text.trim().into(), ranges })
    }
}

impl RankList {
    pub fn contains(&self, rank: u32) -> bool {
        self.ranges.iter().any(|range| range.contains(&rank))
    }
}

impl Filter {
    /// Returns whether the filter has no term, so that it selects every sample.
    pub fn selects_all(&self) -> bool {
        matches!(self, Self { rank: None, process: None, thread: None, cpu: None, region: None, .. })
    }

    /// Returns the filter in words, such as `rank 0, CPU 2-5`, or `None` if it selects every sample.
    pub fn describe(&self) -> Option<String> {
        let terms = [
            self.rank.as_ref().map(|ranks| format!("rank {}", ranks.text)),
            self.process.as_ref().map(|process| format!("process {process}")),
            self.thread.as_ref().map(|thread| format!("thread {thread}")),
            self.cpu.as_ref().map(|numbers| format!("CPU {}", cpus::spell(numbers))),
            self.region.as_ref().map(|region| format!("region {region}")),
        ];
        let terms: Vec<String> = terms.into_iter().flatten().collect();
        (!terms.is_empty()).then(|| terms.join(", "))
    }

    /// Returns whether the file has the threads and the region that the filter names, with samples or without.
    pub fn matches(&self, file: &WindowFile) -> bool {
        self.selects_all()
            || (self.selected_threads(file).contains(&true)
                && self.selected_regions(file).is_none_or(|regions| regions.contains(&true)))
    }

    /// Removes the samples and the waits that are not selected from the file.
    pub fn apply(&self, file: &mut WindowFile) {
        if self.selects_all() {
            return;
        }
        let threads = self.selected_threads(file);
        let mut is_selected = vec![self.region.is_none(); file.profile.samples.len()];
        if let Some(regions) = self.selected_regions(file) {
            for (sample, region) in &file.regions.samples {
                is_selected[*sample] |= regions[*region as usize];
            }
        }
        for (is_selected, sample) in is_selected.iter_mut().zip(&file.profile.samples) {
            *is_selected &= threads[sample.thread as usize]
                && self.cpu.as_ref().is_none_or(|cpus| cpus.contains(&sample.cpu));
        }
        file.retain_samples(&is_selected);
        if (self.cpu.is_some() || self.region.is_some()) && !file.waits.is_empty() {
            file.waits.clear();
            file.caveats.push(
                "the stacks that threads blocked in have no CPU or region, so --cpu and --region leave them all out"
                    .into(),
            );
        }
        for checkpoint in &mut file.waits {
            checkpoint.waits.retain(|wait| threads[wait.thread as usize]);
        }
    }

    /// Returns whether a path, whose names have slashes between them, is of the wanted region or of one below it.
    pub fn selects_path(&self, path: Option<&str>) -> bool {
        self.region.as_ref().is_none_or(|wanted| {
            path.is_some_and(|path| format!("/{path}/").contains(&format!("/{wanted}/")))
        })
    }

    /// Returns for each of the file's threads whether it is selected.
    pub fn selected_threads(&self, file: &WindowFile) -> Vec<bool> {
        let threads = &file.profile.threads;
        // A process's command is the name of its main thread.
        let mut pids_with_command = BTreeSet::new();
        for thread in threads {
            if thread.tid == thread.pid.main_thread() && self.process.as_ref() == Some(&thread.name) {
                pids_with_command.insert(thread.pid);
            }
        }
        let is_number = |wanted: &str, number: u32| wanted.trim().parse() == Ok(number);
        let is_selected = |thread: &ThreadEntry| {
            let has_rank =
                |ranks: &RankList| file.rank_of(thread.pid).is_some_and(|rank| ranks.contains(rank));
            let is_process =
                |wanted: &str| pids_with_command.contains(&thread.pid) || is_number(wanted, thread.pid.0);
            let is_thread = |wanted: &str| wanted == thread.name || is_number(wanted, thread.tid.0);
            self.rank.as_ref().is_none_or(has_rank)
                && self.process.as_deref().is_none_or(is_process)
                && self.thread.as_deref().is_none_or(is_thread)
        };
        threads.iter().map(is_selected).collect()
    }

    /// Returns for each of the file's regions whether it is the wanted one or below it, or `None` if the
    /// filter names no region.
    fn selected_regions(&self, file: &WindowFile) -> Option<Vec<bool>> {
        let wanted = self.region.as_ref()?;
        let regions = &file.regions.names;
        let mut is_selected: Vec<bool> = Vec::new();
        for region in regions {
            let has_selected_parent = region.parent.is_some_and(|parent| is_selected[parent as usize]);
            is_selected.push(has_selected_parent || path_ends_with(regions, region, wanted));
        }
        Some(is_selected)
    }
}

/// Returns whether the path of `region` ends with `wanted`. A region's own name may have slashes, so
/// `wanted` cannot simply be split at them.
fn path_ends_with<'a>(regions: &'a [RegionName], mut region: &'a RegionName, mut wanted: &str) -> bool {
    while wanted != region.name {
        let outer = wanted.strip_suffix(&region.name).and_then(|outer| outer.strip_suffix('/'));
        let (Some(outer), Some(parent)) = (outer, region.parent) else { return false };
        wanted = outer;
        region = &regions[parent as usize];
    }
    true
}
