//! Reads counter files as AMD's tools have them: a `pmc:` line for each set of events.

use super::parse::{is_between_events, split_outside_brackets};
use super::{Catalog, Event, EventError, MAX_SETS};
use crate::metric;

/// Lines that choose GPU kernels and devices.
const GPU_LINES: [&str; 3] = ["range", "gpu", "kernel"];

/// How the counters of AMD's GPU blocks, and the metrics derived from them, begin.
const GPU_COUNTERS: [&str; 30] = [
    "SQ_",
    "SQC_",
    "SPI_",
    "TA_",
    "TD_",
    "TCA_",
    "TCC_",
    "TCP_",
    "GRBM_",
    "GL1",
    "GL2",
    "CPC_",
    "CPF_",
    "GDS",
    "LDS",
    "VALU",
    "SALU",
    "VFETCH",
    "SFETCH",
    "VWRITE",
    "FLAT",
    "FETCH",
    "WRITESIZE",
    "WRITE_SIZE",
    "WRITEUNIT",
    "MEMUNIT",
    "L2CACHEHIT",
    "WAVEFRONTS",
    "GPUBUSY",
    "GPU_UTIL",
];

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
    let mut counters = Counters::default();
    let (mut gpu_lines, mut gpu_names, mut has_pmc_line) = (Vec::new(), Vec::new(), false);
    for (number, line) in
        (1..).zip(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").split(['\n', '\r']))
    {
        let line = line.split('#').next().unwrap_or_default().trim();
        let (key, list) = line.split_once(':').unwrap_or((line, ""));
        match key.trim().to_ascii_lowercase().as_str() {
            _ if line.is_empty() => {}
            "pmc" => {
                has_pmc_line = true;
                let set = set(list, catalog, pass_over, &mut gpu_names)
                    .map_err(|error| format!("line {number}: {error}"))?;
                counters.sets.extend(set);
            }
            key if GPU_LINES.contains(&key) => gpu_lines.push(format!("{key}:")),
            _ => {
                let start: String = line.chars().take(40).collect();
                return Err(format!(
                    "line {number}: {start:?} is not a list of counters; begin it with `pmc:`, or with # for a comment"
                ));
            }
        }
        if counters.sets.len() > MAX_SETS {
            return Err(format!("line {number}: {}", EventError::TooManySets));
        }
    }
    if !has_pmc_line {
        return Err("there is no `pmc:` line; write one like `pmc: task-clock page-faults`".into());
    }
    for (mut passed, what) in
        [(gpu_lines, "lines that are for a GPU"), (gpu_names, "counters that are no CPU events")]
    {
        passed.sort_unstable();
        passed.dedup();
        counters
            .notices
            .extend((!passed.is_empty()).then(|| format!("passing over {what}: {}", passed.join(" "))));
    }
    Ok(counters)
}

/// `None` if all its counters are passed over. A derived metric stands for the events that it needs.
fn set(
    list: &str,
    catalog: &Catalog,
    pass_over: PassOver,
    passed: &mut Vec<String>,
) -> Result<Option<Vec<Event>>, EventError> {
    let items = split_outside_brackets(list, |c| is_between_events(c) || c == ';');
    if items.len() > 4 * super::MAX_EVENTS {
        return Err(EventError::TooMany);
    }
    let (mut kept, mut needed) = (Vec::new(), Vec::new());
    for item in &items {
        let is_gpus = || {
            pass_over == PassOver::AllUnknown
                || GPU_COUNTERS.iter().any(|start| item.to_ascii_uppercase().starts_with(start))
        };
        match (catalog.list(item), metric::events_of_builtin(item)) {
            (Err(_), Some(events)) => needed.extend(events),
            (Err(_), None) if is_gpus() => passed.push((*item).into()),
            _ => kept.push(*item),
        }
    }
    if kept.is_empty() && needed.is_empty() && !items.is_empty() {
        return Ok(None);
    }
    let mut events =
        if kept.is_empty() && !needed.is_empty() { Vec::new() } else { catalog.list(&kept.join(","))? };
    crate::spec::add_missing(&mut events, needed);
    Ok(Some(events))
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
            ("pmc:", "line 1: no event"),
            ("pmc: cs cs", "line 1: the event context-switches is given twice"),
            ("# nothing", "there is no `pmc:` line"),
        ] {
            assert!(names(text).unwrap_err().starts_with(start), "{text:?}");
        }
    }
}
