//! Chooses some of a window's samples. Its counters stay those of the whole.

use std::collections::BTreeSet;

use clap::Args;
use perftap_common::cpus;
use perftap_common::recording::frame::{RegionName, Thread};
use perftap_common::recording::part::Part;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Which samples")]
pub struct Filter {
    /// Only those of these ranks, as in 0,2-5
    #[arg(long, value_name = "RANKS", value_parser = parse_numbers)]
    pub rank: Option<Numbers>,
    /// Only those of a process, by pid or command
    #[arg(long, visible_alias = "pid", value_name = "PROCESS")]
    pub process: Option<String>,
    /// Only those of a thread, by tid or name
    #[arg(long, visible_alias = "tid", value_name = "THREAD")]
    pub thread: Option<String>,
    /// Only those on these CPUs, as in 0,2-5
    #[arg(long, value_name = "CPUS", value_parser = |text: &str| cpus::parse_list(text).ok_or("write it like 0,2-5"))]
    pub cpu: Option<BTreeSet<u32>>,
    /// Only those in this region or below it: a name, or the end of a path such as step/solve
    #[arg(long, value_name = "REGION")]
    pub region: Option<String>,
}

#[derive(Clone)]
pub struct Numbers {
    text: String,
    ranges: Vec<std::ops::RangeInclusive<u32>>,
}

fn parse_numbers(text: &str) -> Result<Numbers, &'static str> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
    };
    let ranges = text.trim().trim_end_matches(',').split(',').map(range).collect::<Option<_>>();
    Ok(Numbers { text: text.trim().into(), ranges: ranges.ok_or("write it like 0,2-5")? })
}

impl Filter {
    /// `None` if every sample is chosen.
    pub fn describe(&self) -> Option<String> {
        let (ranks, cpus) =
            (self.rank.as_ref().map(|ranks| ranks.text.clone()), self.cpu.as_ref().map(cpus::spell));
        let terms = [
            ("rank", &ranks),
            ("process", &self.process),
            ("thread", &self.thread),
            ("CPU", &cpus),
            ("region", &self.region),
        ];
        let terms: Vec<String> =
            terms.iter().filter_map(|(kind, value)| Some(format!("{kind} {}", value.as_ref()?))).collect();
        (!terms.is_empty()).then(|| terms.join(", "))
    }

    /// Whether the part has what the filter names, with samples or without.
    pub fn matches(&self, part: &Part) -> bool {
        self.describe().is_none()
            || (self.threads(part).contains(&true)
                && self.regions(part).is_none_or(|regions| regions.contains(&true)))
    }

    /// Takes the samples and waits that are not chosen out of the part.
    pub fn apply(&self, part: &mut Part) {
        if self.describe().is_none() {
            return;
        }
        let threads = self.threads(part);
        let mut is_chosen = vec![self.region.is_none(); part.profile.samples.len()];
        if let Some(regions) = self.regions(part) {
            for (sample, region) in &part.regions.samples {
                is_chosen[*sample] |= regions[*region as usize];
            }
        }
        for (is_chosen, sample) in is_chosen.iter_mut().zip(&part.profile.samples) {
            *is_chosen &= threads[sample.thread as usize]
                && self.cpu.as_ref().is_none_or(|cpus| cpus.contains(&sample.cpu));
        }
        part.retain_samples(&is_chosen);
        if (self.cpu.is_some() || self.region.is_some()) && !part.waits.is_empty() {
            part.waits.clear();
            part.caveats.push(
                "the stacks that threads blocked in have no CPU or region, so --cpu and --region leave them all out"
                    .into(),
            );
        }
        part.waits.retain(|wait| threads[wait.thread as usize]);
    }

    /// Whether each of the part's threads is chosen.
    fn threads(&self, part: &Part) -> Vec<bool> {
        let threads = &part.profile.threads;
        let is_named =
            |wanted: &str, number: u32, name: &str| wanted == name || wanted.trim().parse() == Ok(number);
        let mains = threads.iter().filter(|thread| thread.tid == thread.pid.main_thread());
        let commands: BTreeSet<_> =
            mains.filter(|main| Some(&main.name) == self.process.as_ref()).map(|main| main.pid).collect();
        let is_wanted = |thread: &Thread| {
            let is_among = |ranks: &Numbers| {
                part.rank_of(thread.pid)
                    .is_some_and(|rank| ranks.ranges.iter().any(|range| range.contains(&rank)))
            };
            self.rank.as_ref().is_none_or(is_among)
                && self.process.as_ref().is_none_or(|wanted| {
                    commands.contains(&thread.pid) || wanted.trim().parse() == Ok(thread.pid.0)
                })
                && self.thread.as_ref().is_none_or(|wanted| is_named(wanted, thread.tid.0, &thread.name))
        };
        threads.iter().map(is_wanted).collect()
    }

    /// Whether each of the part's regions is the chosen one or below it; `None` if no region is chosen.
    fn regions(&self, part: &Part) -> Option<Vec<bool>> {
        let wanted = self.region.as_ref()?;
        let names = &part.regions.names;
        let mut is_within: Vec<bool> = Vec::new();
        for name in names {
            is_within.push(
                name.parent.is_some_and(|parent| is_within[parent as usize])
                    || ends_path(names, name, wanted),
            );
        }
        Some(is_within)
    }
}

/// A name may itself have slashes.
fn ends_path<'a>(names: &'a [RegionName], mut region: &'a RegionName, mut wanted: &str) -> bool {
    while wanted != region.name {
        let outer = wanted.strip_suffix(&region.name).and_then(|outer| outer.strip_suffix('/'));
        let Some((outer, parent)) = outer.zip(region.parent) else { return false };
        (wanted, region) = (outer, &names[parent as usize]);
    }
    true
}
