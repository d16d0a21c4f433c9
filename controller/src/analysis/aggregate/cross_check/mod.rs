//! Checks a window's independent measurements against each other, and warns where they disagree.
//!
//! `samples` compares the samples with the count of their event, and `cpu_time` compares the CPU time from
//! `/proc` with `task-clock`. Each file is checked by itself, so the gap at an `exec` plays no part.

mod balance;
mod checked_file;
mod cpu_time;
mod finding;
mod samples;

use checked_file::CheckedFile;

use super::counters;
use crate::analysis::model;
use crate::recording::read::MergedFile;
use crate::recording::stretch::Interpolation;

/// Returns a warning for each kind of disagreement, and withdraws the counters that are known to be too low.
pub fn check_window(files: &mut [MergedFile], interpolation: &Interpolation) -> Vec<String> {
    // A stretch has exactly its own samples, which an uncertain count of the sampled event cannot contradict.
    let can_judge_samples = interpolation.margins.is_empty() || {
        let counters = counters::sum_window(&Vec::from_iter(files.iter().map(|file| &file.contents)));
        let sampling = files.iter().find_map(|file| file.contents.begin.sampling.as_ref());
        let is_compared =
            |name: &str| name == "task-clock" || sampling.is_some_and(|sampling| sampling.event == name);
        !model::uncertain_counters(&counters, interpolation).any(|counter| is_compared(&counter.name))
    };
    let mut sample_findings = Vec::new();
    let mut time_findings = Vec::new();
    // A file that ends before its first readings has nothing to compare.
    for (index, file) in files.iter().enumerate().filter(|(_, file)| file.contents.elapsed_ns.is_some()) {
        let checked = CheckedFile::new(index, file);
        if can_judge_samples {
            sample_findings.extend(samples::check(&checked));
        }
        time_findings.extend(cpu_time::check(&checked));
    }
    let mut warnings = Vec::new();
    for findings in finding::group_by_cause(&mut sample_findings) {
        warnings.push(samples::describe(findings, files));
    }
    for findings in finding::group_by_cause(&mut time_findings) {
        let warning = cpu_time::describe(findings, files);
        let is_window_affected = cpu_time::withdraw_usage(findings, &warning, files);
        // The reason why one of the window's own counters is missing becomes a warning anyway.
        if !is_window_affected {
            warnings.push(warning);
        }
    }
    warnings
}
