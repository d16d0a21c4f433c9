//! Merges the agents' trees of regions into one, and adds each region's totals to its parent's.

use std::collections::HashMap;

use indexmap::IndexMap;
use perftap_common::recording::frame;

use super::counters::{ScaledSum, not_counted, weaken_source};
use super::profiles::why_unsampled;
use crate::analysis::model::{self, CounterTotal, MissingStatus, NoSamples, RegionSummary, Window};
use crate::recording::read::MergedFile;
use crate::support::sum::saturating_sum;

/// Why a region that may have run unobserved has no counters.
const UNOBSERVED_REASON: &str = "a `with` block that awaits or yields shares its thread with other code; \
                                 put the block in a function, and use perftap.region as its decorator";

/// Those totals of a region that are also added to its parent's.
#[derive(Clone, Default)]
struct RegionTotals {
    wall_ns: u64,
    samples: u64,
    weight: u64,
    all_samples: u64,
    /// There is one for each of the counters that [`collect_counters`] returns.
    counters: Vec<ScaledSum>,
}

impl RegionTotals {
    fn add(&mut self, other: &Self) {
        self.wall_ns = self.wall_ns.saturating_add(other.wall_ns);
        self.samples += other.samples;
        self.weight = self.weight.saturating_add(other.weight);
        self.all_samples += other.all_samples;
        for (sum, other) in self.counters.iter_mut().zip(&other.counters) {
            sum.add(other);
        }
    }

    /// Returns the totals of `counters`, which are all missing if the region may have run unobserved.
    fn to_counters(&self, counters: &[frame::Counter], is_unobserved: bool) -> Vec<CounterTotal> {
        let to_counter = |(counter, sum): (&frame::Counter, &ScaledSum)| CounterTotal {
            name: counter.name.clone(),
            unit: counter.unit,
            scale: None,
            outcome: match &counter.source {
                Err(missing) => Err(missing.clone()),
                Ok(_) if is_unobserved => Err(not_counted(UNOBSERVED_REASON)),
                Ok(source) => sum.extrapolated().to_count(*source),
            },
        };
        counters.iter().zip(&self.counters).map(to_counter).collect()
    }
}

/// One path of regions, summed over all files.
#[derive(Default)]
struct MergedRegion<'a> {
    name: &'a str,
    parent: Option<usize>,
    calls: u64,
    /// The totals without those of the children.
    exclusive: RegionTotals,
    unsampled: Option<NoSamples>,
    /// The time for which its calls were suspended, as in a coroutine that awaits. Suspended calls overlap,
    /// so this is not added to the parent's time.
    suspended_ns: u64,
    /// Whether it may have run while it was not being counted or sampled.
    is_unobserved: bool,
}

/// Returns the regions in depth-first order, with the longest of each region's children first.
pub fn summarize_regions(files: &[MergedFile]) -> Vec<RegionSummary> {
    let counters = collect_counters(files);
    let merged = merge_trees(files, &counters);

    // A child comes after its parent, so a backward pass finishes each region before it is added to another.
    let mut inclusive: Vec<RegionTotals> = merged.iter().map(|region| region.exclusive.clone()).collect();
    let mut children: Vec<Vec<usize>> = vec![Vec::new(); merged.len()];
    let mut roots = Vec::new();
    for (index, region) in merged.iter().enumerate().rev() {
        if let Some(parent) = region.parent {
            let (before, from_index) = inclusive.split_at_mut(index);
            before[parent].add(&from_index[0]);
        }
        // An agent can list a path that had no call in the window, and that is left out. A generator that
        // began in another region has had no call here either, but it has taken time.
        let is_shown = region.calls > 0
            || region.exclusive.wall_ns > 0
            || region.suspended_ns > 0
            || !children[index].is_empty();
        if is_shown {
            region.parent.map_or(&mut roots, |parent| &mut children[parent]).push(index);
        }
    }
    let wall_ns = |index: usize| inclusive[index].wall_ns.saturating_add(merged[index].suspended_ns);
    for siblings in children.iter_mut().chain([&mut roots]) {
        siblings.sort_by_key(|sibling| wall_ns(*sibling));
    }

    // Each entry is a region's index in `merged`, and its parent's in `summaries`. The longest is popped first.
    let mut pending: Vec<(usize, Option<usize>)> = roots.iter().map(|root| (*root, None)).collect();
    let mut summaries: Vec<RegionSummary> = Vec::new();
    while let Some((index, parent)) = pending.pop() {
        pending.extend(children[index].iter().map(|child| (*child, Some(summaries.len()))));
        let (region, totals) = (&merged[index], &inclusive[index]);
        let children_ns = saturating_sum(children[index].iter().map(|child| wall_ns(*child)));
        let has_unobserved_child = children[index].iter().any(|child| merged[*child].is_unobserved);
        summaries.push(RegionSummary {
            name: region.name.into(),
            parent,
            depth: parent.map_or(0, |parent| summaries[parent].depth + 1),
            calls: region.calls,
            wall_ns: wall_ns(index),
            self_wall_ns: wall_ns(index).saturating_sub(children_ns),
            samples: totals.samples,
            self_samples: region.exclusive.samples,
            weight: totals.weight,
            self_weight: region.exclusive.weight,
            all_samples: totals.all_samples,
            all_self_samples: region.exclusive.all_samples,
            unsampled: region.unsampled.clone(),
            counters: totals.to_counters(&counters, region.is_unobserved),
            self_counters: region
                .exclusive
                .to_counters(&counters, region.is_unobserved || has_unobserved_child),
            is_fully_observed: !region.is_unobserved,
        });
    }
    summaries
}

/// Gives the regions' counters the scales that the window's have from sysfs.
pub fn copy_scales(window: &mut Window) {
    for with_scale in window.counters.iter().filter(|counter| counter.scale.is_some()) {
        for region in &mut window.regions {
            let counters = region.counters.iter_mut().chain(&mut region.self_counters);
            for counter in counters.filter(|counter| counter.name == with_scale.name) {
                counter.scale.clone_from(&with_scale.scale);
            }
        }
    }
}

/// Returns a warning for each reason why regions lack a counter that the window has.
pub fn describe_missing_counters(window: &Window) -> Vec<String> {
    let mut names_by_reason: IndexMap<&str, Vec<&str>> = IndexMap::new();
    // A region that may have run unobserved has a caveat of its own.
    for region in window.regions.iter().filter(|region| region.is_fully_observed) {
        for counter in &region.counters {
            // An ordinary user's regions never have switches and migrations, so that is no news.
            if let Err(missing) = &counter.outcome
                && !(missing.status == MissingStatus::Denied && is_from_switch_records(window, &counter.name))
                && model::counter_value(&window.counters, &counter.name).is_some()
            {
                let names = names_by_reason.entry(&missing.why).or_default();
                if !names.contains(&counter.name.as_str()) {
                    names.push(&counter.name);
                }
            }
        }
    }
    let describe = |(reason, names): (&str, Vec<&str>)| {
        let place = if reason == frame::Reading::NEVER_SCHEDULED { "some regions" } else { "regions" };
        format!("{} in {place}: {reason}", names.join(", "))
    };
    names_by_reason.into_iter().map(describe).collect()
}

fn is_from_switch_records(window: &Window, name: &str) -> bool {
    let counter = window.counters.iter().find(|counter| counter.name == name);
    counter.is_some_and(|counter| {
        counter.outcome.as_ref().is_ok_and(|count| count.source == frame::Source::SwitchRecords)
    })
}

/// Returns every counter that some file reads in its regions, with the weakest source that it has in any.
fn collect_counters(files: &[MergedFile]) -> Vec<frame::Counter> {
    let mut counters: Vec<frame::Counter> = Vec::new();
    for counter in files.iter().flat_map(|file| &file.contents.regions.counters) {
        match counters.iter_mut().find(|known| known.name == counter.name) {
            Some(known) => weaken_source(&mut known.source, &counter.source),
            None => counters.push(counter.clone()),
        }
    }
    counters
}

/// Sums the regions that have the same path in different files. A parent comes before its children.
fn merge_trees<'a>(files: &'a [MergedFile], counters: &[frame::Counter]) -> Vec<MergedRegion<'a>> {
    let no_totals =
        RegionTotals { counters: vec![ScaledSum::default(); counters.len()], ..RegionTotals::default() };
    let mut merged: Vec<MergedRegion<'a>> = Vec::new();
    let mut by_parent_and_name: HashMap<(Option<usize>, &str), usize> = HashMap::new();
    for MergedFile { contents, samples, .. } in files {
        let tree = &contents.regions;
        let unsampled = why_unsampled(contents);
        let index_of =
            |counter: &frame::Counter| counters.iter().position(|known| known.name == counter.name);
        let counter_indices: Vec<usize> = tree.counters.iter().filter_map(index_of).collect();
        // This has the index in `merged` of each of the file's regions.
        let mut merged_indices: Vec<usize> = Vec::new();
        for (index_in_file, (name, total)) in tree.names.iter().zip(&tree.totals).enumerate() {
            let parent = name.parent.map(|parent| merged_indices[parent as usize]);
            let index = *by_parent_and_name.entry((parent, &name.name)).or_insert(merged.len());
            if index == merged.len() {
                merged.push(MergedRegion {
                    name: &name.name,
                    parent,
                    exclusive: no_totals.clone(),
                    unsampled: unsampled.clone(),
                    ..MergedRegion::default()
                });
            }
            merged_indices.push(index);

            let region = &mut merged[index];
            if unsampled.is_none() {
                region.unsampled = None;
            }
            region.calls = region.calls.saturating_add(total.calls);
            let exclusive = &mut region.exclusive;
            exclusive.wall_ns = exclusive.wall_ns.saturating_add(total.wall_ns);
            exclusive.samples += samples.selected.by_region[index_in_file].samples;
            exclusive.weight =
                exclusive.weight.saturating_add(samples.selected.by_region[index_in_file].weight);
            exclusive.all_samples += samples.all.by_region[index_in_file].samples;
            for (counter, reading) in counter_indices.iter().zip(&total.readings) {
                exclusive.counters[*counter].add_reading(*reading);
            }
        }
        for suspension in tree.suspensions.values() {
            let region = &mut merged[merged_indices[suspension.region as usize]];
            region.suspended_ns = region.suspended_ns.saturating_add(suspension.wall_ns);
            region.is_unobserved |= suspension.unobserved_ns > 0;
        }
    }
    merged
}
