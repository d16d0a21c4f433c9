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

use crate::recording::read::MergedFile;

/// Returns a warning for each kind of disagreement, and withdraws the counters that are known to be too low.
pub fn check_window(files: &mut [MergedFile]) -> Vec<String> {
    let mut sample_findings = Vec::new();
    let mut time_findings = Vec::new();
    // A file that ends before its first readings has nothing to compare.
    for (index, file) in files.iter().enumerate().filter(|(_, file)| file.contents.elapsed_ns.is_some()) {
        let checked = CheckedFile::new(index, file);
        sample_findings.extend(samples::check(&checked));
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
