//! Reads many windows into one call tree, with only a few of them in memory at a time.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::{mem, thread};

use indicatif::ProgressBar;
use perftap_common::recording::{WindowNumber, directory};

use super::filter::Filter;
use super::merge::{MergedStacks, PackedWeights};
use super::read::{Listing, PendingFile, ReadOptions, WindowBuilder, WindowContents};

/// Parsed files are handed to the merging thread once they have this many samples and nodes. Each handover may
/// cost a wake-up.
const HANDOVER_ENTRIES: usize = 20_000;
/// A file counts as at least this many of those.
const MIN_ENTRIES_PER_FILE: usize = 1000;

const REMOVED: &str = "it was removed while it was being read";

/// The stacks of many windows.
pub struct RecordedWindows {
    pub stacks: MergedStacks,
    /// The directory of each window that was the first to have some locations, and the indices of those.
    pub new_locations: Vec<(PathBuf, Range<usize>)>,
}

enum Parsed {
    Files(Vec<PendingFile>),
    EndOfWindow(WindowNumber, Listing),
}

/// Reads the windows in order, and gives each to `take` with the weights of its stacks. Those that have been removed
/// are left out.
pub fn read_windows(
    recording: &Path,
    numbers: &[WindowNumber],
    options: &ReadOptions,
    progress: &ProgressBar,
    mut take: impl FnMut(WindowContents, PackedWeights),
) -> RecordedWindows {
    let mut builder = WindowBuilder::new(options);
    builder.merger.expect_several_windows();
    let (mut new_locations, mut known_locations) = (Vec::new(), 0);
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::sync_channel(1);
        scope.spawn(move || parse_windows(recording, numbers, &options.filter, progress, &sender));
        for parsed in receiver.into_iter().flatten() {
            match parsed {
                Parsed::Files(batch) => builder.add_batch(batch),
                Parsed::EndOfWindow(number, listing) => {
                    let weights = builder.merger.end_window();
                    take(builder.end_window(number, listing), weights);
                    let locations = known_locations..builder.merger.location_count();
                    known_locations = locations.end;
                    if !locations.is_empty() {
                        new_locations.push((directory::window_path(recording, number), locations));
                    }
                }
            }
        }
    });
    RecordedWindows { stacks: builder.merger.finish(), new_locations }
}

fn parse_windows(
    recording: &Path,
    numbers: &[WindowNumber],
    filter: &Filter,
    progress: &ProgressBar,
    sender: &SyncSender<Vec<Parsed>>,
) {
    let (mut pending, mut entries) = (Vec::new(), 0);
    for &number in numbers {
        let Ok(mut listing) = Listing::read(recording, number, filter) else { continue };
        let mut has_files = false;
        let outcome = listing.parse(filter, progress, |batch| {
            has_files = true;
            for file in batch.iter().filter_map(|file| file.outcome.as_ref().ok()) {
                let profile = &file.contents.profile;
                entries += MIN_ENTRIES_PER_FILE.max(profile.samples.len() + profile.nodes.len());
            }
            pending.push(Parsed::Files(batch));
            if entries >= HANDOVER_ENTRIES {
                entries = 0;
                // The receiver is gone only if its thread has panicked.
                let _ = sender.send(mem::take(&mut pending));
            }
        });
        if outcome.is_err() {
            listing.warning = Some(REMOVED.into());
        }
        if has_files {
            pending.push(Parsed::EndOfWindow(number, listing));
        }
    }
    let _ = sender.send(pending);
}
