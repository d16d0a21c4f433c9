//! Joins the agents' trees of regions into one, and adds children to their parents.

use std::collections::HashMap;

use perftap_common::recording::frame;

use super::NoSamples;
use super::counters::{Total, weaker};
use super::model::{Counter, Region};
use crate::recording::read::RecordedPart;

const UNOBSERVED: &str = "a `with` block that awaits or yields shares its thread with other code; \
                          put the block in a function, and use perftap.region as its decorator";

#[derive(Clone)]
struct Sum {
    wall_ns: u64,
    samples: u64,
    all_samples: u64,
    counters: Vec<Total>,
}

impl Sum {
    fn add(&mut self, other: &Self) {
        self.wall_ns = self.wall_ns.saturating_add(other.wall_ns);
        self.samples += other.samples;
        self.all_samples += other.all_samples;
        self.counters.iter_mut().zip(&other.counters).for_each(|(total, other)| total.add(other));
    }
}

struct Joined<'a> {
    name: &'a str,
    parent: Option<usize>,
    calls: u64,
    own: Sum,
    unsampled: Option<NoSamples>,
    /// Suspended calls overlap, so this is not added to the parent's time.
    suspended_ns: u64,
    is_unobserved: bool,
}

/// In the order of an outline, with the longest of each region's children first.
pub fn of(parts: &[RecordedPart]) -> Vec<Region> {
    let counters = counters_of(parts);
    let joined = join(parts, &counters);
    let mut inclusive: Vec<Sum> = joined.iter().map(|region| region.own.clone()).collect();
    let mut children = vec![Vec::new(); joined.len() + 1];
    for (index, region) in joined.iter().enumerate().rev() {
        let (above, below) = inclusive.split_at_mut(index);
        region.parent.into_iter().for_each(|parent| above[parent].add(&below[0]));
        // A path that an agent only glimpsed has had no call.
        // A generator that began in another region has had none either, but has taken time.
        if region.calls > 0
            || region.own.wall_ns > 0
            || region.suspended_ns > 0
            || !children[index].is_empty()
        {
            children[region.parent.unwrap_or(joined.len())].push(index);
        }
    }
    let counted = |sum: &Sum, is_unobserved: bool| {
        let counter = |(counter, total): (&frame::Counter, &Total)| Counter {
            name: counter.name.clone(),
            unit: counter.unit,
            outcome: counter.source.clone().and_then(|source| {
                if is_unobserved {
                    return Err(frame::Missing {
                        status: frame::MissingStatus::NotCounted,
                        why: UNOBSERVED.into(),
                    });
                }
                total.count(source)
            }),
        };
        counters.iter().zip(&sum.counters).map(counter).collect()
    };
    let wall_ns = |index: usize| inclusive[index].wall_ns.saturating_add(joined[index].suspended_ns);
    for siblings in &mut children {
        siblings.sort_by_key(|child| wall_ns(*child));
    }
    let mut waiting: Vec<(usize, Option<usize>)> =
        children[joined.len()].iter().map(|root| (*root, None)).collect();
    let mut outline: Vec<Region> = Vec::new();
    while let Some((index, parent)) = waiting.pop() {
        waiting.extend(children[index].iter().map(|child| (*child, Some(outline.len()))));
        let (region, all) = (&joined[index], &inclusive[index]);
        let children_ns = children[index].iter().map(|child| wall_ns(*child)).fold(0, u64::saturating_add);
        let has_unobserved_child = children[index].iter().any(|child| joined[*child].is_unobserved);
        outline.push(Region {
            name: region.name.into(),
            parent,
            depth: parent.map_or(0, |parent| outline[parent].depth + 1),
            calls: region.calls,
            wall_ns: wall_ns(index),
            self_wall_ns: wall_ns(index).saturating_sub(children_ns),
            samples: all.samples,
            self_samples: region.own.samples,
            all_samples: all.all_samples,
            all_self_samples: region.own.all_samples,
            unsampled: region.unsampled.clone(),
            counters: counted(all, region.is_unobserved),
            self_counters: counted(&region.own, region.is_unobserved || has_unobserved_child),
            has_all_samples: !region.is_unobserved,
        });
    }
    outline
}

fn counters_of(parts: &[RecordedPart]) -> Vec<frame::Counter> {
    let mut all: Vec<frame::Counter> = Vec::new();
    for counter in parts.iter().flat_map(|recorded| &recorded.part.regions.counters) {
        match all.iter_mut().find(|known| known.name == counter.name) {
            Some(known) => weaker(&mut known.source, &counter.source),
            None => all.push(counter.clone()),
        }
    }
    all
}

/// A parent comes before its children.
fn join<'a>(parts: &'a [RecordedPart], counters: &[frame::Counter]) -> Vec<Joined<'a>> {
    let mut joined: Vec<Joined<'a>> = Vec::new();
    let mut known: HashMap<(Option<usize>, &str), usize> = HashMap::new();
    for RecordedPart { part, digest, .. } in parts {
        let (tree, unsampled) = (&part.regions, NoSamples::of(part));
        let place = |counter: &frame::Counter| counters.iter().position(|known| known.name == counter.name);
        let places: Vec<usize> = tree.counters.iter().filter_map(place).collect();
        let mut own: Vec<usize> = Vec::new();
        for (name, total) in tree.names.iter().zip(&tree.totals) {
            let parent = name.parent.map(|parent| own[parent as usize]);
            let index = *known.entry((parent, &name.name)).or_insert_with(|| {
                let own = Sum {
                    wall_ns: 0,
                    samples: 0,
                    all_samples: 0,
                    counters: vec![Total::default(); counters.len()],
                };
                joined.push(Joined {
                    name: &name.name,
                    parent,
                    calls: 0,
                    own,
                    unsampled: unsampled.clone(),
                    suspended_ns: 0,
                    is_unobserved: false,
                });
                joined.len() - 1
            });
            own.push(index);
            let region = &mut joined[index];
            if unsampled.is_none() {
                region.unsampled = None;
            }
            region.calls = region.calls.saturating_add(total.calls);
            region.own.wall_ns = region.own.wall_ns.saturating_add(total.wall_ns);
            for (place, reading) in places.iter().zip(&total.readings) {
                region.own.counters[*place].add(&Total::of(*reading));
            }
        }
        for suspension in tree.suspensions.values() {
            let region = &mut joined[own[suspension.region as usize]];
            region.suspended_ns = region.suspended_ns.saturating_add(suspension.wall_ns);
            region.is_unobserved |= suspension.unobserved_ns > 0;
        }
        for (place, index) in own.into_iter().enumerate() {
            joined[index].own.samples += digest.region_samples[place];
            joined[index].own.all_samples += digest.region_totals[place];
        }
    }
    joined
}
