//! Checks the files of one window, and withdraws the counters that would be wrong.

use super::{cgroup, cross_check, gpu, interruptions};
use crate::recording::read::{Cut, MergedFile, WindowContents};
use crate::recording::stretch::Interpolation;
use crate::support::units::plural;

/// What the checks have found.
#[derive(Default)]
pub struct Findings {
    pub is_complete: bool,
    pub is_being_written: bool,
    /// The warnings about times and things that the agents have not measured.
    pub omissions: Vec<String>,
    /// The warnings about measurements that contradict each other.
    pub disagreements: Vec<String>,
}

/// This must come before anything reads the counters.
pub fn check_files(WindowContents { files, problems, cut, .. }: &mut WindowContents) -> Findings {
    gpu::keep_figures_once(files);
    let cgroup_warnings = cgroup::check_window(files);
    let no_interpolation = Interpolation::default();
    let interpolation = cut.as_ref().map_or(&no_interpolation, |cut| &cut.interpolation);
    let disagreements = cross_check::check_window(files, interpolation);
    let interruptions = interruptions::find_interruptions(files, problems);

    let mut omissions = interruptions.warnings;
    let mut is_complete = interruptions.is_uninterrupted && problems.damage.is_empty();
    if let Some(Cut { broken_off: broken_off @ 1.., .. }) = cut {
        omissions.push(format!(
            "{} off before this stretch",
            plural(*broken_off, "recording breaks", "recordings break")
        ));
        is_complete = false;
    }
    omissions.extend(cgroup_warnings);
    omissions.extend(files.iter().flat_map(|file| file.contents.caveats.iter().cloned()));
    let is_being_written = files.iter().any(|file| file.is_being_written && !is_continued(file, files));
    Findings { is_complete, is_being_written, omissions, disagreements }
}

/// Returns whether the file's process has gone on in a later file, as it does after `exec`.
fn is_continued(file: &MergedFile, files: &[MergedFile]) -> bool {
    let begin = &file.contents.begin;
    files.iter().map(|other| &other.contents.begin).any(|other| {
        other.start_unix_ns > begin.start_unix_ns
            && other.host == begin.host
            && other.process == begin.process
    })
}
