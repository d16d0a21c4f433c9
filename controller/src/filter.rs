//! Chooses some of a window's samples. Its counters stay those of the whole.

use clap::Args;
use perftap_common::recording::frame::RegionName;
use perftap_common::recording::part::Part;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Which samples")]
pub struct Filter {
    /// Only those in this region or below it: a name, or the end of a path such as step/solve
    #[arg(long, value_name = "REGION")]
    pub region: Option<String>,
}

impl Filter {
    /// `None` if every sample is chosen.
    pub fn describe(&self) -> Option<String> {
        self.region.as_ref().map(|region| format!("region {region}"))
    }

    /// Returns whether the part has what the filter names, with samples or without.
    pub fn apply(&self, part: &mut Part) -> bool {
        let Some(wanted) = &self.region else { return true };
        let names = &part.regions.names;
        let mut is_within: Vec<bool> = Vec::new();
        for name in names {
            is_within.push(
                name.parent.is_some_and(|parent| is_within[parent as usize])
                    || ends_path(names, name, wanted),
            );
        }
        let mut is_chosen = vec![false; part.profile.samples.len()];
        part.regions
            .samples
            .iter()
            .for_each(|(sample, region)| is_chosen[*sample] |= is_within[*region as usize]);
        part.retain_samples(&is_chosen);
        is_within.contains(&true)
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
