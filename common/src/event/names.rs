//! The events that every Linux knows by name.

use perf_event_open_sys::bindings as sys;

use super::Code;

/// Each event's spellings; the first is the one that reports use.
const GENERIC: &[(&[&str], Code)] = &[
    (&["task-clock"], Code::TASK_CLOCK),
    (&["cpu-clock"], Code::CPU_CLOCK),
    (&["page-faults", "faults"], Code::PAGE_FAULTS),
    (&["minor-faults"], Code::software(sys::PERF_COUNT_SW_PAGE_FAULTS_MIN)),
    (&["major-faults"], Code::software(sys::PERF_COUNT_SW_PAGE_FAULTS_MAJ)),
    (&["context-switches", "cs"], Code::CONTEXT_SWITCHES),
    (&["cpu-migrations", "migrations"], Code::CPU_MIGRATIONS),
    (&["alignment-faults"], Code::software(sys::PERF_COUNT_SW_ALIGNMENT_FAULTS)),
    (&["emulation-faults"], Code::software(sys::PERF_COUNT_SW_EMULATION_FAULTS)),
    (&["cycles", "cpu-cycles"], Code::hardware(sys::PERF_COUNT_HW_CPU_CYCLES)),
    (&["instructions"], Code::hardware(sys::PERF_COUNT_HW_INSTRUCTIONS)),
    (&["branches", "branch-instructions"], Code::hardware(sys::PERF_COUNT_HW_BRANCH_INSTRUCTIONS)),
    (&["branch-misses"], Code::hardware(sys::PERF_COUNT_HW_BRANCH_MISSES)),
    (&["cache-references"], Code::hardware(sys::PERF_COUNT_HW_CACHE_REFERENCES)),
    (&["cache-misses"], Code::hardware(sys::PERF_COUNT_HW_CACHE_MISSES)),
    (&["bus-cycles"], Code::hardware(sys::PERF_COUNT_HW_BUS_CYCLES)),
    (&["ref-cycles"], Code::hardware(sys::PERF_COUNT_HW_REF_CPU_CYCLES)),
    (
        &["stalled-cycles-frontend", "idle-cycles-frontend"],
        Code::hardware(sys::PERF_COUNT_HW_STALLED_CYCLES_FRONTEND),
    ),
    (
        &["stalled-cycles-backend", "idle-cycles-backend"],
        Code::hardware(sys::PERF_COUNT_HW_STALLED_CYCLES_BACKEND),
    ),
];

/// The name that reports use for `spelling`, and its code.
pub fn find(spelling: &str) -> Option<(String, Code)> {
    let spelling = spelling.replace('_', "-");
    let (names, code) =
        GENERIC.iter().find(|(names, _)| names.iter().any(|name| name.eq_ignore_ascii_case(&spelling)))?;
    Some((names[0].into(), *code))
}

/// Up to three known names, the most like `spelling` first.
pub fn nearest(spelling: &str) -> Vec<String> {
    let spelling = spelling.to_ascii_lowercase();
    let likeness = |name: &&str| strsim::jaro_winkler(name, &spelling);
    let mut ranked: Vec<(f64, &str)> =
        GENERIC.iter().map(|(names, _)| (names.iter().map(likeness).fold(0.0, f64::max), names[0])).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked.into_iter().take(3).map(|(_, name)| name.into()).collect()
}
