//! Parses the counter files of AMD's tools, which have a `pmc:` line for each set of events.
//!
//! Such a file may also have counters and settings for a GPU. The settings are skipped, with a notice, and so are the
//! counters unless the session traces GPUs.

use std::collections::BTreeSet;

use super::catalog::Catalog;
use super::definition::{Event, add_missing};
use super::error::{EventError, MAX_EVENTS, MAX_SETS};
use super::syntax::{is_event_separator, split_outside_brackets};
use crate::metric;

/// The keys of the lines that choose GPU kernels and devices, or calls to trace.
const GPU_LINES: [&str; 6] = ["range", "gpu", "kernel", "kernels", "hip", "hsa"];

/// The keys of the lines that ask for a GPU's thread trace. Its parameters follow as `NAME=VALUE` lines.
const THREAD_TRACE_LINES: [&str; 2] = ["att", "sqtt"];

/// The prefixes of the counters of AMD's GPU blocks, and of the metrics that are derived from them.
const GPU_COUNTER_PREFIXES: &str = "SQ_ SQC_ SQG_ SPI_ TA_ TD_ TCA_ TCC_ TCP_ GRBM_ GL1 GL2 CPC_ CPF_ CP_ CU_ EA_ SE_ SIMD \
    GCEA_ GDS LDS VALU SALU VFETCH SFETCH VWRITE FLAT FETCH WRITESIZE WRITE_SIZE WRITE_REQ WRITEUNIT MEMUNIT \
    MEMWRITES L2CACHEHIT L2CACHETAG L1ICACHEHIT SL1D VL1D WAVE GPU MFMA VMEM SMEM OCCUPANCY MEANOCCUPANCY \
    ACTIVE_ AGGSYS ALUSTALLED AVGNUM BANDWIDTH_ CPUTIL EAATOMIC EARD EAUTIL EAWR ELAPSED_CYCLES ENGINE_ FP64_ \
    INSTRFETCH KERNEL_DURATION MAX_WAVE RDATA WDATA SCAPIPE SPIUTIL TAUTIL TCUTIL TENSOR_ TOTAL_16 TOTAL_32 TOTAL_64";

/// A notice lists this many names, since one line of a GPU's counters can have a hundred.
const MAX_NAMES_IN_NOTICE: usize = 12;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CounterFileError {
    #[error("line {line}: {error}")]
    Event { line: usize, error: EventError },
    #[error(
        "line {line}: {start:?} is not a list of counters; begin it with `pmc:`, or with # for a comment"
    )]
    UnknownLine { line: usize, start: String },
    #[error("there is no `pmc:` line; write one like `pmc: task-clock page-faults`")]
    NoPmcLine,
}

/// What a counter file asks for.
#[derive(Debug, Default, PartialEq)]
pub struct CounterFile {
    /// There are no sets if every counter was a GPU's.
    pub sets: Vec<Vec<Event>>,
    /// The names that are no CPU events, by the lines that have any.
    pub gpu_sets: Vec<Vec<String>>,
    /// The messages that tell the user what was skipped.
    pub notices: Vec<String>,
}

impl CounterFile {
    /// Takes back the notice that the GPU's counters are skipped.
    pub fn keep_gpu_sets(&mut self) {
        if !self.gpu_sets.is_empty() {
            self.notices.pop();
        }
    }
}

/// Which unknown names are skipped. Any other is an error.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SkipPolicy {
    /// Only names that look like a GPU's counters are skipped.
    GpuNames,
    /// All are skipped, because the text was written for AMD's tool and not for perftap.
    AllUnknown,
}

/// Parses a file of `pmc:` lines.
pub fn parse(
    text: &str,
    catalog: &Catalog,
    skip_policy: SkipPolicy,
) -> Result<CounterFile, CounterFileError> {
    let mut reader = SetReader::new(catalog, skip_policy);
    let (mut gpu_lines, mut has_pmc_line, mut has_thread_trace) = (Vec::new(), false, false);
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        let line = line.split('#').next().unwrap_or_default().trim();
        let (key, list) = line.split_once(':').unwrap_or((line, ""));
        match key.trim().to_ascii_lowercase().as_str() {
            _ if line.is_empty() || line.starts_with("//") => {}
            "pmc" => {
                has_pmc_line = true;
                reader.add(list).map_err(|error| CounterFileError::Event { line: number, error })?;
            }
            key if GPU_LINES.contains(&key) || THREAD_TRACE_LINES.contains(&key) => {
                has_thread_trace |= THREAD_TRACE_LINES.contains(&key);
                gpu_lines.push(format!("{key}:"));
            }
            key if has_thread_trace && key.contains('=') => {}
            _ => {
                return Err(CounterFileError::UnknownLine {
                    line: number,
                    start: line.chars().take(40).collect(),
                });
            }
        }
    }
    if !has_pmc_line && gpu_lines.is_empty() {
        return Err(CounterFileError::NoPmcLine);
    }
    Ok(reader.finish("lines that are for a GPU", gpu_lines))
}

/// Collects the sets of a counter file. The controller's readers of JSON and YAML files use it too.
pub struct SetReader<'a> {
    catalog: &'a Catalog,
    skip_policy: SkipPolicy,
    sets: Vec<Vec<Event>>,
    gpu_sets: Vec<Vec<String>>,
    skipped_names: BTreeSet<String>,
}

impl<'a> SetReader<'a> {
    pub fn new(catalog: &'a Catalog, skip_policy: SkipPolicy) -> Self {
        Self { catalog, skip_policy, sets: Vec::new(), gpu_sets: Vec::new(), skipped_names: BTreeSet::new() }
    }

    /// Adds the list's CPU events as a set, if it has any. A derived metric stands for the events that
    /// it needs.
    pub fn add(&mut self, list: &str) -> Result<(), EventError> {
        let items = split_outside_brackets(list, |c| is_event_separator(c) || c == ';');
        if items.len() > 4 * MAX_EVENTS {
            return Err(EventError::TooMany);
        }
        let (mut event_items, mut events_of_metrics) = (Vec::new(), Vec::new());
        for &item in &items {
            if self.skipped_names.contains(item) {
                continue;
            }
            match (self.catalog.parse_list(item), metric::events_of_builtin(item)) {
                (Err(_), Some(events)) => events_of_metrics.extend(events),
                (Err(_), None) if self.may_skip(item) => {
                    self.skipped_names.insert(item.into());
                }
                _ => event_items.push(item),
            }
        }
        let skipped = items.iter().filter(|item| self.skipped_names.contains(**item));
        let gpu_set: Vec<String> = skipped.map(|item| (*item).into()).collect();
        if !gpu_set.is_empty() && self.gpu_sets.len() < MAX_SETS {
            self.gpu_sets.push(gpu_set);
        }
        let mut events = if event_items.is_empty() {
            Vec::new()
        } else {
            self.catalog.parse_list(&event_items.join(","))?
        };
        add_missing(&mut events, events_of_metrics);
        if !events.is_empty() {
            self.sets.push(events);
        }
        if self.sets.len() > MAX_SETS { Err(EventError::TooManySets) } else { Ok(()) }
    }

    fn may_skip(&self, unknown_name: &str) -> bool {
        let name = unknown_name.to_ascii_uppercase();
        self.skip_policy == SkipPolicy::AllUnknown
            || GPU_COUNTER_PREFIXES.split(' ').any(|prefix| name.starts_with(prefix))
    }

    /// Returns the sets and the notices. `others` are the parts of the file that the caller has skipped,
    /// and `kind` says what they are.
    pub fn finish(self, kind: &str, others: Vec<String>) -> CounterFile {
        let notices = [
            notice(kind, others.into_iter().collect()),
            notice("counters that are no CPU events", self.skipped_names),
        ];
        CounterFile {
            sets: self.sets,
            gpu_sets: self.gpu_sets,
            notices: notices.into_iter().flatten().collect(),
        }
    }
}

fn notice(kind: &str, skipped: BTreeSet<String>) -> Option<String> {
    let listed = skipped.iter().take(MAX_NAMES_IN_NOTICE).cloned().collect::<Vec<_>>().join(" ");
    match skipped.len() {
        0 => None,
        1..=MAX_NAMES_IN_NOTICE => Some(format!("passing over {kind}: {listed}")),
        count => Some(format!("passing over {kind}: {listed} and {} more", count - MAX_NAMES_IN_NOTICE)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(text: &str) -> Result<Vec<String>, CounterFileError> {
        let counters = parse(text, &Catalog::default(), SkipPolicy::GpuNames)?;
        Ok(counters
            .sets
            .iter()
            .map(|set| set.iter().map(|event| &*event.name).collect::<Vec<_>>().join(" "))
            .collect())
    }

    #[test]
    fn reads_files_as_people_write_them() {
        for text in [
            "pmc: task-clock page-faults\npmc: cycles instructions\n",
            "\u{feff}# mine\r\n\r\nPMC : Task-Clock, PAGE_FAULTS,  # both\r\n\tpmc:cycles\tinstructions",
            "pmc: task-clock\u{a0}pagefaults SQ_WAVES\rrange: 0:1\rgpu: 0\rpmc: Wavefronts TCC_HIT[0]\rpmc: cycles IPC\rkernel: a b",
        ] {
            assert_eq!(names(text).unwrap(), ["task-clock page-faults", "cycles instructions"], "{text:?}");
        }
    }

    #[test]
    fn says_what_it_skips() {
        let counters = parse(
            "pmc: faults SQ_WAVES\ngpu: 0\nrange: 1\ngpu: 1",
            &Catalog::default(),
            SkipPolicy::GpuNames,
        )
        .unwrap();
        assert!(
            counters.notices[0].ends_with("GPU: gpu: range:")
                && counters.notices[1].ends_with("events: SQ_WAVES")
        );
    }

    #[test]
    fn names_the_line_of_a_mistake() {
        for (text, start) in [
            ("pmc: faults\npmc: cycels", "line 2: unknown event \"cycels\"; the nearest names are cycles"),
            ("\nfaults cycles", "line 2: \"faults cycles\" is not a list"),
            ("pmc: faults\nSE_MASK=1", "line 2: \"SE_MASK=1\" is not a list"),
            ("pmc: cs:uu", "line 1: cannot use the event \"cs:uu\": the modifier u is given twice"),
            ("# nothing", "there is no `pmc:` line"),
        ] {
            assert!(names(text).unwrap_err().to_string().starts_with(start), "{text:?}");
        }
    }
}
