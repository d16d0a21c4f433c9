//! Collects the files' traces, and merges them once all files have been read.

use perftap_common::recording::window_file::WindowFile;

use super::file::{self, StackOf, TracedFile};
use super::host::Host;
use super::sums::GpuSums;
use super::totals::{Totals, TraceTotals};
use crate::recording::filter::Filter;
use crate::recording::tables::{IndexSet, TableInterner, intern};

const DAMAGED: &str =
    "a GPU trace is damaged, so some of its work is missing; restore the window from a copy";

#[derive(Default)]
pub struct GpuMerger {
    filter: Filter,
    keeps_timeline: bool,
    keeps_time_slices: bool,
    files: Vec<TracedFile>,
}

impl GpuMerger {
    pub fn new(filter: Filter, keeps_timeline: bool, keeps_time_slices: bool) -> Self {
        Self { filter, keeps_timeline, keeps_time_slices, files: Vec::new() }
    }

    /// Takes the file's traces. This must come before the filter has removed any sample.
    pub fn add_file(&mut self, file: &mut WindowFile, thread_names: &[u32], stack_of: StackOf<'_>) {
        self.files.extend(file::take(file, &self.filter, thread_names, stack_of));
    }

    /// Has the launches summed by time slice, if stacks are weighted by them.
    pub fn keep_time_slices_if_weighing(&mut self) {
        self.keeps_time_slices = self.filter.gpu;
    }

    /// Merges the files that have been added since the last call. Returns `None` unless the session of one traces GPUs.
    pub fn finish(
        &mut self,
        tables: &mut TableInterner,
        thread_names: &mut IndexSet<String>,
    ) -> Option<GpuSums> {
        if self.files.is_empty() {
            return None;
        }
        let unknown_thread = intern(thread_names, "[unknown]".into());
        let mut files = std::mem::take(&mut self.files);
        files.sort_by(|one, other| one.host.cmp(&other.host));
        let mut totals = Totals::new(self.keeps_time_slices, unknown_thread);
        let (mut sums, mut has_damage) = (GpuSums::default(), files.iter().any(|file| file.has_damage));
        for files in files.chunk_by(|one, other| one.host == other.host) {
            let mut host = Host::new(files);
            for (index, file) in files.iter().enumerate() {
                for trace in &file.traces {
                    let mut of_trace = TraceTotals::new(&mut totals, tables, file, trace, &self.filter);
                    has_damage |= host.add_trace(index, trace, &mut of_trace, self.keeps_timeline).is_none();
                    of_trace.finish();
                }
            }
            host.finish(&mut sums, tables, unknown_thread);
        }
        sums.warnings.extend(has_damage.then(|| DAMAGED.into()));
        totals.finish(&mut sums);
        Some(sums)
    }
}
