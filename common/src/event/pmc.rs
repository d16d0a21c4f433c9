//! Reads counter files as AMD's tools have them: a `pmc:` line for each set of events.

use std::collections::BTreeSet;

use super::parse::{is_between_events, split_outside_brackets};
use super::{Catalog, Event, EventError, MAX_SETS};
use crate::metric;

/// Lines that choose GPU kernels and devices, or calls to trace.
const GPU_LINES: [&str; 6] = ["range", "gpu", "kernel", "kernels", "hip", "hsa"];

/// Lines that ask for a GPU's thread trace. Its parameters follow as `NAME=VALUE` lines.
const THREAD_TRACE_LINES: [&str; 2] = ["att", "sqtt"];

/// How the counters of AMD's GPU blocks, and the metrics derived from them, begin.
const GPU_COUNTERS: &str = "SQ_ SQC_ SQG_ SPI_ TA_ TD_ TCA_ TCC_ TCP_ GRBM_ GL1 GL2 CPC_ CPF_ CP_ CU_ EA_ SE_ SIMD \
    GCEA_ GDS LDS VALU SALU VFETCH SFETCH VWRITE FLAT FETCH WRITESIZE WRITE_SIZE WRITE_REQ WRITEUNIT MEMUNIT \
    MEMWRITES L2CACHEHIT L2CACHETAG L1ICACHEHIT SL1D VL1D WAVE GPU MFMA VMEM SMEM OCCUPANCY MEANOCCUPANCY \
    ACTIVE_ AGGSYS ALUSTALLED AVGNUM BANDWIDTH_ CPUTIL EAATOMIC EARD EAUTIL EAWR ELAPSED_CYCLES ENGINE_ FP64_ \
    INSTRFETCH KERNEL_DURATION MAX_WAVE RDATA WDATA SCAPIPE SPIUTIL TAUTIL TCUTIL TENSOR_ TOTAL_16 TOTAL_32 TOTAL_64";

/// A notice lists this many names, since one line of a GPU's counters can have a hundred.
const MOST_LISTED: usize = 12;

#[derive(Debug, Default, PartialEq)]
pub struct Counters {
    /// Empty if every counter was a GPU's.
    pub sets: Vec<Vec<Event>>,
    /// What was passed over.
    pub notices: Vec<String>,
}

/// Which unknown names are passed over, and not refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PassOver {
    GpuNames,
    /// For text that was written for AMD's tool.
    AllUnknown,
}

pub fn parse(text: &str, catalog: &Catalog, pass_over: PassOver) -> Result<Counters, String> {
    let mut reader = SetReader::new(catalog, pass_over);
    let (mut gpu_lines, mut has_pmc_line, mut has_thread_trace) = (Vec::new(), false, false);
    for (number, line) in
        (1..).zip(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").split(['\n', '\r']))
    {
        let line = line.split('#').next().unwrap_or_default().trim();
        let (key, list) = line.split_once(':').unwrap_or((line, ""));
        match key.trim().to_ascii_lowercase().as_str() {
            _ if line.is_empty() || line.starts_with("//") => {}
            "pmc" => {
                has_pmc_line = true;
                reader.add(list).map_err(|error| format!("line {number}: {error}"))?;
            }
            key if GPU_LINES.contains(&key) || THREAD_TRACE_LINES.contains(&key) => {
                has_thread_trace |= THREAD_TRACE_LINES.contains(&key);
                gpu_lines.push(format!("{key}:"));
            }
            key if has_thread_trace && key.contains('=') => {}
            _ => {
                let start: String = line.chars().take(40).collect();
                return Err(format!(
                    "line {number}: {start:?} is not a list of counters; begin it with `pmc:`, or with # for a comment"
                ));
            }
        }
    }
    if !has_pmc_line && gpu_lines.is_empty() {
        return Err("there is no `pmc:` line; write one like `pmc: task-clock page-faults`".into());
    }
    Ok(reader.finish("lines that are for a GPU", gpu_lines))
}

/// Gathers the sets of a counter file, whatever its syntax.
pub struct SetReader<'a> {
    catalog: &'a Catalog,
    pass_over: PassOver,
    sets: Vec<Vec<Event>>,
    gpu_names: BTreeSet<String>,
}

impl<'a> SetReader<'a> {
    pub fn new(catalog: &'a Catalog, pass_over: PassOver) -> Self {
        Self { catalog, pass_over, sets: Vec::new(), gpu_names: BTreeSet::new() }
    }

    /// Adds the list's CPU events as a set, if it has any. A derived metric stands for the events that it needs.
    pub fn add(&mut self, list: &str) -> Result<(), EventError> {
        let items = split_outside_brackets(list, |c| is_between_events(c) || c == ';');
        if items.len() > 4 * super::MAX_EVENTS {
            return Err(EventError::TooMany);
        }
        let (mut kept, mut needed) = (Vec::new(), Vec::new());
        for item in items {
            if self.gpu_names.contains(item) {
                continue;
            }
            match (self.catalog.list(item), metric::events_of_builtin(item)) {
                (Err(_), Some(events)) => needed.extend(events),
                (Err(_), None) if self.is_passed_over(item) => _ = self.gpu_names.insert(item.into()),
                _ => kept.push(item),
            }
        }
        let mut events = if kept.is_empty() { Vec::new() } else { self.catalog.list(&kept.join(","))? };
        crate::spec::add_missing(&mut events, needed);
        if !events.is_empty() {
            self.sets.push(events);
        }
        if self.sets.len() > MAX_SETS { Err(EventError::TooManySets) } else { Ok(()) }
    }

    fn is_passed_over(&self, unknown_name: &str) -> bool {
        let name = unknown_name.to_ascii_uppercase();
        self.pass_over == PassOver::AllUnknown || GPU_COUNTERS.split(' ').any(|start| name.starts_with(start))
    }

    /// `others` are the parts of the file that the caller has passed over, and `kind` says what they are.
    pub fn finish(self, kind: &str, others: Vec<String>) -> Counters {
        let notices = [
            notice(kind, others.into_iter().collect()),
            notice("counters that are no CPU events", self.gpu_names),
        ];
        Counters { sets: self.sets, notices: notices.into_iter().flatten().collect() }
    }
}

fn notice(kind: &str, passed: BTreeSet<String>) -> Option<String> {
    let listed = passed.iter().take(MOST_LISTED).cloned().collect::<Vec<_>>().join(" ");
    match passed.len() {
        0 => None,
        1..=MOST_LISTED => Some(format!("passing over {kind}: {listed}")),
        count => Some(format!("passing over {kind}: {listed} and {} more", count - MOST_LISTED)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(text: &str) -> Result<Vec<String>, String> {
        let counters = parse(text, &Catalog::default(), PassOver::GpuNames)?;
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
    fn says_what_it_passes_over() {
        let counters =
            parse("pmc: faults SQ_WAVES\ngpu: 0\nrange: 1\ngpu: 1", &Catalog::default(), PassOver::GpuNames)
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
            ("pmc: cs cs", "line 1: the event context-switches is given twice"),
            ("# nothing", "there is no `pmc:` line"),
        ] {
            assert!(names(text).unwrap_err().starts_with(start), "{text:?}");
        }
    }
}
