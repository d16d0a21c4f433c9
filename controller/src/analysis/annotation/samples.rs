//! The samples of one function by line and by address, which tell what has to be read to annotate it.

use std::collections::BTreeMap;

use perftap_common::recording::frame::FileOffset;

use crate::analysis::lines::{LocatedFrame, SortOrder, sum_by};
use crate::analysis::model::{Function, ModuleFile, Profile};
use crate::analysis::stack_sums::SelfAndTotal;

pub struct FunctionSamples<'a> {
    pub profile: &'a Profile,
    pub function: &'a Function,
    index: usize,
    pub amounts: SelfAndTotal,
    /// The module that has most of the samples. Other builds of it have other lines and addresses, so what follows
    /// leaves them out.
    pub module: Option<&'a ModuleFile>,
    pub in_other_builds: SelfAndTotal,
    /// The samples of each line by its number, in each file. The file with the largest total comes first.
    pub files: Vec<(&'a str, BTreeMap<u32, SelfAndTotal>)>,
    pub without_line: SelfAndTotal,
}

impl<'a> FunctionSamples<'a> {
    /// Sums the samples of the function with that index.
    pub fn of(profile: &'a Profile, index: usize) -> Self {
        let mut samples = Self {
            profile,
            function: &profile.tables.functions[index],
            index,
            amounts: SelfAndTotal::default(),
            module: None,
            in_other_builds: SelfAndTotal::default(),
            files: Vec::new(),
            without_line: SelfAndTotal::default(),
        };
        let by_module = samples.sum_by(|frame| Some(frame.location.address?.module));
        let hottest = by_module.into_iter().min_by_key(|(_, amounts)| SortOrder::Total.key(amounts));
        samples.amounts = samples.sum_by(|_| Some(())).remove(&()).unwrap_or_default();
        samples.module = hottest.map(|(module, _)| &profile.tables.modules[module as usize]);
        let is_other_build = |frame: LocatedFrame<'_>| {
            (frame.function == index && !samples.is_in_chosen_build(frame)).then_some(())
        };
        samples.in_other_builds = sum_by(profile, is_other_build).remove(&()).unwrap_or_default();

        let mut by_line = samples.sum_by(|frame| Some(frame.line().map(|line| (&*line.file, line.number))));
        samples.without_line = by_line.remove(&None).unwrap_or_default();
        let mut files = Vec::from_iter(samples.sum_by(|frame| Some(&*frame.line()?.file)));
        files.sort_by_key(|(_, amounts)| SortOrder::Total.key(amounts));
        for (file, _) in files {
            let in_file = by_line.range(Some((file, 0))..=Some((file, u32::MAX)));
            let lines = in_file.filter_map(|(line, amounts)| Some(((*line)?.1, *amounts)));
            samples.files.push((file, lines.collect()));
        }
        samples
    }

    /// Returns the sampled offsets in the module, by their totals.
    pub fn offsets(&self) -> Vec<FileOffset> {
        let mut offsets = Vec::from_iter(self.sum_by(|frame| Some(frame.location.address?.offset)));
        offsets.sort_by_key(|(_, amounts)| SortOrder::Total.key(amounts));
        offsets.into_iter().map(|(offset, _)| offset).collect()
    }

    /// Sums the function's frames in the chosen build by the keys that `key_of` gives them.
    pub(super) fn sum_by<Key: Ord + Copy>(
        &self,
        key_of: impl Fn(LocatedFrame<'a>) -> Option<Key>,
    ) -> BTreeMap<Key, SelfAndTotal> {
        sum_by(self.profile, |frame| {
            if frame.function == self.index && self.is_in_chosen_build(frame) { key_of(frame) } else { None }
        })
    }

    /// One build may be at several paths, as on the nodes of a job.
    fn is_in_chosen_build(&self, frame: LocatedFrame<'_>) -> bool {
        let (Some(chosen), Some(address)) = (self.module, frame.location.address) else { return true };
        let module = &self.profile.tables.modules[address.module as usize];
        std::ptr::eq(module, chosen) || (module.build_id.is_some() && module.build_id == chosen.build_id)
    }
}
