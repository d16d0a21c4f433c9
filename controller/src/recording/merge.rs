//! Joins the stacks of a window's files into one tree, a file at a time. So memory grows with the
//! number of distinct stacks, and not with that of samples or ranks. Pure.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{Identity, Location, Module};
use perftap_common::recording::part::Part;

use super::filter::Filter;
use crate::support::table::Table;

pub const BLOCKS: usize = 32;

/// A location on top of its caller's stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    /// [`Node::ROOT`] for the outermost frame that was found.
    pub caller: u32,
    pub location: u32,
}

impl Node {
    pub const ROOT: u32 = u32::MAX;
}

/// A stack, in threads of one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site {
    pub thread_name: u32,
    pub node: u32,
    pub is_whole: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub samples: u64,
    /// The events that the samples stand for, or their number where they all weigh the same.
    pub weight: u64,
}

impl std::ops::AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.samples = self.samples.saturating_add(other.samples);
        self.weight = self.weight.saturating_add(other.weight);
    }
}

/// A sample with its time, for the formats that have a time line.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    /// After its file's start.
    pub after_ns: u64,
    /// Its place in its file's threads.
    pub thread: u32,
    pub cpu: u32,
    pub site: Site,
    pub weight: u64,
}

/// A rank, an innermost location, whether an MPI call led there, and the weight of such samples.
pub type Leaf = (u32, u32, bool, u64);

/// What is left of one file's samples.
#[derive(Default)]
pub struct Digest {
    /// The chosen samples, by the place in the file's threads, and in its regions.
    pub thread_samples: Vec<u64>,
    pub region_samples: Vec<u64>,
    pub leaves: Vec<Leaf>,
    /// The same three with the samples that the filter left out.
    pub thread_totals: Vec<Amount>,
    pub region_totals: Vec<u64>,
    pub all_leaves: Vec<Leaf>,
    pub moments: Vec<Moment>,
}

/// One file's samples by thread, by region and by leaf.
#[derive(Clone)]
struct Totals {
    threads: Vec<Amount>,
    regions: Vec<u64>,
    leaves: Vec<Leaf>,
}

impl Totals {
    /// `nodes` are those of [`Merged::add_tables`].
    fn of(part: &Part, nodes: &[(u32, u32, bool)]) -> Self {
        let ranks: Vec<Option<u32>> =
            part.profile.threads.iter().map(|thread| part.rank_of(thread.pid)).collect();
        let mut threads = vec![Amount::default(); ranks.len()];
        let mut leaves: HashMap<_, u64> = HashMap::default();
        for sample in &part.profile.samples {
            let weight = sample.weight.max(1);
            threads[sample.thread as usize] += Amount { samples: 1, weight };
            if let Some(rank) = ranks[sample.thread as usize] {
                let (_, location, is_in_mpi) = nodes[sample.node as usize];
                let leaf = leaves.entry((rank, location, is_in_mpi)).or_default();
                *leaf = leaf.saturating_add(weight);
            }
        }
        let mut regions = vec![0; part.regions.names.len()];
        for (_, region) in &part.regions.samples {
            regions[*region as usize] += 1;
        }
        let leaves = leaves
            .into_iter()
            .map(|((rank, location, is_in_mpi), weight)| (rank, location, is_in_mpi, weight));
        Self { threads, regions, leaves: leaves.collect() }
    }
}

#[derive(Default)]
pub struct Merged {
    pub modules: Table<(Vec<u8>, Identity)>,
    /// For each module, processes that had it mapped.
    pub seen_in: Vec<BTreeSet<Pid>>,
    pub locations: Table<Location>,
    pub nodes: Table<Node>,
    pub thread_names: Table<String>,
    pub samples: HashMap<Site, Amount>,
    /// How often threads blocked, and for how many nanoseconds.
    pub waits: HashMap<Site, Amount>,
    pub cpu_samples: BTreeMap<u32, u64>,
    /// The weight of each node in each of [`BLOCKS`] equal stretches of time.
    pub blocks: HashMap<(u32, u8), u64>,
}

fn is_mpi(module: &Module) -> bool {
    module.path.rsplit(|byte| *byte == b'/').next().is_some_and(|name| name.starts_with(b"libmpi"))
}

impl Merged {
    /// Takes all but the threads out of the part's profile. What the filter leaves out is only counted.
    pub fn add_chosen(
        &mut self,
        part: &mut Part,
        filter: &Filter,
        keeps_moments: bool,
        keeps_blocks: bool,
    ) -> Digest {
        let nodes = self.add_tables(part);
        let all = Totals::of(part, &nodes);
        filter.apply(part);
        let chosen = if filter.describe().is_some() { Totals::of(part, &nodes) } else { all.clone() };
        part.regions.samples = Vec::new();
        let (samples, waits) = (std::mem::take(&mut part.profile.samples), std::mem::take(&mut part.waits));
        let threads = &part.profile.threads;
        let names: Vec<u32> =
            threads.iter().map(|thread| self.thread_names.number(thread.name.clone())).collect();
        let site = |thread: u32, node: u32, is_whole| Site {
            thread_name: names[thread as usize],
            node: nodes[node as usize].0,
            is_whole,
        };

        let mut digest = Digest {
            thread_samples: chosen.threads.iter().map(|amount| amount.samples).collect(),
            region_samples: chosen.regions,
            leaves: chosen.leaves,
            thread_totals: all.threads,
            region_totals: all.regions,
            all_leaves: all.leaves,
            moments: Vec::new(),
        };
        let (mut cpus, mut after_us) = (HashMap::default(), 0_u64);
        for run in samples.chunk_by(|a, b| a.cpu == b.cpu) {
            *cpus.entry(run[0].cpu).or_insert(0) += run.len() as u64;
        }
        let block_us = part.elapsed_ns.unwrap_or(0) / 1000 / BLOCKS as u64 + 1;
        for sample in &samples {
            let (site, weight) = (site(sample.thread, sample.node, sample.whole), sample.weight.max(1));
            *self.samples.entry(site).or_default() += Amount { samples: 1, weight };
            after_us = after_us.saturating_add(sample.after_us);
            if keeps_blocks {
                let sum = self
                    .blocks
                    .entry((site.node, (after_us / block_us).min(BLOCKS as u64 - 1) as u8))
                    .or_default();
                *sum = sum.saturating_add(weight);
            }
            if keeps_moments {
                digest.moments.push(Moment {
                    after_ns: after_us.saturating_mul(1000),
                    thread: sample.thread,
                    cpu: sample.cpu,
                    site,
                    weight,
                });
            }
        }
        for wait in waits {
            *self.waits.entry(site(wait.thread, wait.node, wait.whole)).or_default() +=
                Amount { samples: wait.times, weight: wait.blocked_ns };
        }
        cpus.into_iter().for_each(|(cpu, samples)| *self.cpu_samples.entry(cpu).or_default() += samples);
        if !keeps_moments {
            part.regions.spans.ended = Vec::new();
        }
        digest
    }

    /// For each of the part's nodes: ours, its location, and whether MPI is on its stack.
    fn add_tables(&mut self, part: &mut Part) -> Vec<(u32, u32, bool)> {
        let tables = &mut part.profile;
        let module = |module: Module| {
            let (is_mpi, number) = (is_mpi(&module), self.modules.number((module.path, module.identity)));
            self.seen_in.resize(self.modules.all.len(), BTreeSet::new());
            let seen_in = &mut self.seen_in[number as usize];
            seen_in.extend((seen_in.len() < 64).then_some(module.seen_in));
            (number, is_mpi)
        };
        let modules: Vec<_> = std::mem::take(&mut tables.modules).into_iter().map(module).collect();
        let location = |mut location: Location| {
            let mut is_mpi = false;
            if let Location::Native { module, .. } = &mut location {
                (*module, is_mpi) = modules[*module as usize];
            }
            (self.locations.number(location), is_mpi)
        };
        let locations: Vec<_> = std::mem::take(&mut tables.locations).into_iter().map(location).collect();
        let mut nodes: Vec<(u32, u32, bool)> = Vec::with_capacity(tables.nodes.len());
        for node in std::mem::take(&mut tables.nodes) {
            let (caller, _, is_under_mpi) = match node.caller_distance {
                0 => (Node::ROOT, 0, false),
                distance => nodes[nodes.len() - distance as usize],
            };
            let (location, is_mpi) = locations[node.location as usize];
            nodes.push((self.nodes.number(Node { caller, location }), location, is_under_mpi || is_mpi));
        }
        nodes
    }

    /// Frees what only adding needs.
    pub fn finish(&mut self) {
        self.locations.finish();
        self.nodes.finish();
    }
}
