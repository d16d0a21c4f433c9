//! Merges many windows into one, a window at a time.
//!
//! Each window is checked by itself. Its files are then added to those of the same agent from the earlier windows, so
//! that memory grows with the number of processes and not with that of files. The sums look like one window's files,
//! and are built into a model in the same way.

mod counters;
mod files;
mod warnings;

use perftap_common::recording::frame::Sampling;
use perftap_common::recording::window_file::WindowFile;
use perftap_common::spec::Rate;

use self::counters::CounterList;
use self::files::SummedFiles;
use self::warnings::WarningGroups;
use super::checks::{self, Findings};
use super::window;
use crate::analysis::model::{Part, Window};
use crate::recording::filter::Filter;
use crate::recording::merge::{MergedStacks, PackedWeights};
use crate::recording::read::{Cut, WindowContents};
use crate::recording::symbols::WindowSymbols;
use crate::support::sum::saturating_sum;
use crate::support::units::count;

/// The agents of two windows that follow each other may overlap by their skew.
const MAX_IGNORED_OVERLAP_NS: u64 = 50_000_000;

#[derive(Default)]
pub struct WindowMerger {
    parts: Vec<Part>,
    counters: CounterList,
    files: SummedFiles,
    warnings: WarningGroups,
    damage: Vec<String>,
    cut: Option<Cut>,
    is_being_written: bool,
    /// Whether the first window has measured whole CPUs.
    is_per_cpu: Option<bool>,
    first_sampling: Option<Sampling>,
    obstacle: Option<String>,
}

impl WindowMerger {
    pub fn add(&mut self, mut contents: WindowContents, weights: PackedWeights) {
        let findings = checks::check_files(&mut contents);
        let WindowContents { number, label, files, problems, cut, .. } = contents;
        self.warnings.add(number, [findings.omissions, findings.disagreements, problems.warnings].concat());
        self.damage.extend(problems.damage);
        self.is_being_written |= findings.is_being_written;
        if let Some(cut) = cut {
            self.cut.get_or_insert_default().interpolation.add(cut.interpolation);
        }

        let window_files: Vec<&WindowFile> = files.iter().map(|file| &file.contents).collect();
        let obstacle = window_files.iter().find_map(|file| self.find_obstacle(file));
        if let Some(obstacle) = obstacle.filter(|_| self.obstacle.is_none()) {
            self.obstacle = Some(format!("window {number} {obstacle}"));
        }
        let first = window_files.first().map(|file| &file.begin);
        let duration_ns = window::duration_ns(&window_files);
        let totals = super::counters::sum_window(&window_files);
        let is_sampled =
            |file: &&WindowFile| file.begin.sampling.as_ref().is_some_and(|sampling| sampling.source.is_ok());
        let selected = files.iter().flat_map(|file| &file.samples.selected.by_thread);
        let part = Part {
            number,
            label: label.or_else(|| first?.label.clone()),
            start_unix_ns: first.map(|begin| begin.start_unix_ns),
            duration_ns,
            is_complete: findings.is_complete,
            samples: window_files
                .iter()
                .any(is_sampled)
                .then(|| saturating_sum(selected.map(|amount| amount.samples))),
            counters: self.counters.add(&totals, duration_ns.unwrap_or(0)),
            weights,
        };
        self.files.add_window(files, &self.counters);
        self.parts.push(part);
    }

    /// Says why a file's figures cannot be added to those of the earlier ones, if they cannot.
    fn find_obstacle(&mut self, file: &WindowFile) -> Option<String> {
        let is_per_cpu = file.begin.is_per_cpu;
        if *self.is_per_cpu.get_or_insert(is_per_cpu) != is_per_cpu {
            let measured = if is_per_cpu { "whole CPUs" } else { "processes" };
            return Some(format!("measured {measured}, unlike the earlier ones"));
        }
        let sampling = file.begin.sampling.as_ref()?;
        let first = self.first_sampling.get_or_insert_with(|| sampling.clone());
        if first.event != sampling.event {
            return Some(format!("sampled {}, and an earlier one {}", sampling.event, first.event));
        }
        // The samples of different frequencies get weights, but those of a period have none.
        let are_frequencies = matches!((first.rate, sampling.rate), (Rate::Hertz(_), Rate::Hertz(_)));
        (!are_frequencies && first.rate != sampling.rate)
            .then(|| "was sampled with another -c than an earlier one".into())
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// Says why the sums would mislead, if they would. The parts are right in any case.
    pub fn obstacle(&self) -> Option<&str> {
        self.obstacle.as_deref()
    }

    /// Some window must have been added.
    pub fn finish(self, stacks: MergedStacks, symbols: &WindowSymbols, filter: &Filter) -> Window {
        let parts = self.parts;
        let mut omissions = self.warnings.describe(parts.len());
        omissions.extend(self.counters.describe_partial(parts.len()));
        omissions.extend(describe_overlap(&parts));
        let sampled = parts.iter().filter(|part| part.samples.is_some()).count();
        if (1..parts.len()).contains(&sampled) {
            let [sampled, all] = [sampled, parts.len()].map(|number| count(number as u64));
            omissions.push(format!("only {sampled} of the {all} windows have samples"));
        }
        let findings = Findings {
            is_complete: parts.iter().all(|part| part.is_complete),
            is_being_written: self.is_being_written,
            omissions,
            disagreements: Vec::new(),
        };
        let mut contents = WindowContents::empty(parts[0].number);
        contents.files = self.files.finish(&self.counters);
        contents.label =
            parts[0].label.clone().filter(|_| parts.iter().all(|part| part.label == parts[0].label));
        (contents.problems.damage, contents.cut) = (self.damage, self.cut);
        window::assemble(contents, findings, parts, stacks, symbols, filter)
    }
}

/// Warns of windows that share some time, as a snapshot does with those that a schedule has taken beside it.
fn describe_overlap(parts: &[Part]) -> Option<String> {
    let times_of = |part: &Part| Some((part.start_unix_ns?, part.duration_ns?, part.number));
    let mut times: Vec<_> = parts.iter().filter_map(times_of).collect();
    times.sort_unstable();
    let overlaps =
        |pair: &&[(u64, u64, _)]| pair[0].1.saturating_sub(pair[1].0 - pair[0].0) > MAX_IGNORED_OVERLAP_NS;
    let pair = times.windows(2).find(overlaps)?;
    Some(format!(
        "windows {} and {} overlap in time, so what both have measured counts twice; -w can leave one out",
        pair[0].2, pair[1].2
    ))
}
