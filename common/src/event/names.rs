//! The built-in names: those of the generic events and the cache events, which every Linux defines.

use perf_event_open_sys::bindings as sys;

use super::code::EventCode;
use crate::sort;

/// Each generic event's spellings, its code and its description. Reports use the first spelling.
#[rustfmt::skip]
const GENERIC: &[(&[&str], EventCode, &str)] = &[
    (&["task-clock"], EventCode::TASK_CLOCK, "time on a CPU"),
    (&["cpu-clock"], EventCode::CPU_CLOCK, "time on a CPU, by the CPU's timer"),
    (&["page-faults", "faults", "pagefaults"], EventCode::PAGE_FAULTS, "page faults"),
    (&["minor-faults"], EventCode::software(sys::PERF_COUNT_SW_PAGE_FAULTS_MIN), "page faults that needed no I/O"),
    (&["major-faults"], EventCode::software(sys::PERF_COUNT_SW_PAGE_FAULTS_MAJ), "page faults that waited for I/O"),
    (&["context-switches", "cs"], EventCode::CONTEXT_SWITCHES, "times that a thread left its CPU"),
    (&["cpu-migrations", "migrations"], EventCode::CPU_MIGRATIONS, "times that a thread changed CPU"),
    (&["alignment-faults"], EventCode::software(sys::PERF_COUNT_SW_ALIGNMENT_FAULTS), "unaligned accesses that trapped"),
    (&["emulation-faults"], EventCode::software(sys::PERF_COUNT_SW_EMULATION_FAULTS), "instructions that were emulated"),
    (&["cgroup-switches"], EventCode::CGROUP_SWITCHES, "switches to a thread of another cgroup"),
    (&["cycles", "cpu-cycles"], EventCode::hardware(sys::PERF_COUNT_HW_CPU_CYCLES), "clock cycles"),
    (&["instructions"], EventCode::hardware(sys::PERF_COUNT_HW_INSTRUCTIONS), "instructions retired"),
    (&["branches", "branch-instructions"], EventCode::hardware(sys::PERF_COUNT_HW_BRANCH_INSTRUCTIONS), "branches retired"),
    (&["branch-misses"], EventCode::hardware(sys::PERF_COUNT_HW_BRANCH_MISSES), "branches mispredicted"),
    (&["cache-references"], EventCode::hardware(sys::PERF_COUNT_HW_CACHE_REFERENCES), "accesses to an outer cache"),
    (&["cache-misses"], EventCode::hardware(sys::PERF_COUNT_HW_CACHE_MISSES), "misses of that cache"),
    (&["bus-cycles"], EventCode::hardware(sys::PERF_COUNT_HW_BUS_CYCLES), "cycles of the bus clock"),
    (&["ref-cycles"], EventCode::hardware(sys::PERF_COUNT_HW_REF_CPU_CYCLES), "cycles at the nominal frequency"),
    (
        &["stalled-cycles-frontend", "idle-cycles-frontend", "frontend-stall-cycles"],
        EventCode::hardware(sys::PERF_COUNT_HW_STALLED_CYCLES_FRONTEND),
        "cycles with no instruction to issue",
    ),
    (
        &["stalled-cycles-backend", "idle-cycles-backend", "backend-stall-cycles"],
        EventCode::hardware(sys::PERF_COUNT_HW_STALLED_CYCLES_BACKEND),
        "cycles that waited for data or a unit",
    ),
];

/// The software events that count nothing, and so are not listed.
const UNLISTED: [(&str, EventCode); 2] =
    [("dummy", EventCode::DUMMY), ("bpf-output", EventCode::software(sys::PERF_COUNT_SW_BPF_OUTPUT))];

/// The spellings of each `PERF_COUNT_HW_CACHE_OP_*`: the singular, the plural, and then others.
const OPERATIONS: [&[&str]; 3] =
    [&["load", "loads", "read"], &["store", "stores", "write"], &["prefetch", "prefetches"]];
const READ: usize = 0;
const WRITE: usize = 1;
const PREFETCH: usize = 2;

/// The spellings of each `PERF_COUNT_HW_CACHE_RESULT_*`.
const RESULTS: [&[&str]; 2] = [&["refs", "reference", "ops", "access"], &["misses", "miss"]];
const ACCESS: usize = 0;
const MISS: usize = 1;

struct Cache {
    /// Reports use the first spelling.
    spellings: &'static [&'static str],
    description: &'static str,
    operations: &'static [usize],
}

/// The caches, in the order of `PERF_COUNT_HW_CACHE_*`.
#[rustfmt::skip]
const CACHES: [Cache; 7] = [
    Cache { spellings: &["L1-dcache", "l1-d", "l1d", "L1-data"], description: "L1 data cache", operations: &[READ, WRITE, PREFETCH] },
    Cache { spellings: &["L1-icache", "l1-i", "l1i", "L1-instruction"], description: "L1 instruction cache", operations: &[READ, PREFETCH] },
    Cache { spellings: &["LLC", "L2"], description: "last-level cache", operations: &[READ, WRITE, PREFETCH] },
    Cache { spellings: &["dTLB", "d-tlb", "Data-TLB"], description: "data TLB", operations: &[READ, WRITE, PREFETCH] },
    Cache { spellings: &["iTLB", "i-tlb", "Instruction-TLB"], description: "instruction TLB", operations: &[READ] },
    Cache { spellings: &["branch", "bpu", "btb", "bpc"], description: "branch predictor", operations: &[READ] },
    Cache { spellings: &["node"], description: "local NUMA node", operations: &[READ, WRITE, PREFETCH] },
];

/// An event that has a built-in name.
pub struct BuiltinEvent {
    pub name: String,
    pub code: EventCode,
    pub description: String,
}

/// Returns the generic events, and then the cache events.
pub fn builtin_events() -> Vec<BuiltinEvent> {
    let mut events = Vec::new();
    for &(spellings, code, description) in GENERIC {
        events.push(BuiltinEvent { name: spellings[0].into(), code, description: description.into() });
    }
    for (index, cache) in CACHES.iter().enumerate() {
        for &operation in cache.operations {
            events.extend([ACCESS, MISS].map(|result| cache_event(index, operation, result)));
        }
    }
    events
}

/// Returns the name that reports use for `spelling`, and its code.
pub fn find(spelling: &str) -> Option<(String, EventCode)> {
    let spelling = spelling.replace('_', "-").to_ascii_lowercase();
    if let Some((_, code)) = UNLISTED.iter().find(|(name, _)| *name == spelling) {
        return Some((spelling, *code));
    }
    match GENERIC.iter().find(|(spellings, ..)| spellings.contains(&spelling.as_str())) {
        Some((spellings, code, _)) => Some((spellings[0].into(), *code)),
        None => parse_cache_event(&spelling).map(|event| (event.name, event.code)),
    }
}

/// Whether `perf stat` takes this name for a time that it measures without the kernel's events.
pub fn is_tool_event(spelling: &str) -> bool {
    ["duration_time", "user_time", "system_time"].iter().any(|name| name.eq_ignore_ascii_case(spelling))
}

/// Takes an index into each of `CACHES`, `OPERATIONS` and `RESULTS`.
fn cache_event(cache: usize, operation: usize, result: usize) -> BuiltinEvent {
    let code = EventCode::of(sys::PERF_TYPE_HW_CACHE, (cache | operation << 8 | result << 16) as u64);
    let (name, description) = (CACHES[cache].spellings[0], CACHES[cache].description);
    let (singular, plural) = (OPERATIONS[operation][0], OPERATIONS[operation][1]);
    let (name, description) = match result {
        ACCESS => (format!("{name}-{plural}"), format!("{description}: {plural}")),
        _ => (format!("{name}-{singular}-misses"), format!("{description}: {singular} misses")),
    };
    BuiltinEvent { name, code, description }
}

/// Parses a cache in lower case, and then its operation and its result in any order. The defaults are loads
/// and accesses.
fn parse_cache_event(spelling: &str) -> Option<BuiltinEvent> {
    let strip_cache = |name: &&str| {
        spelling
            .strip_prefix(&name.to_ascii_lowercase())
            .filter(|rest| rest.is_empty() || rest.starts_with('-'))
    };
    let (cache, rest) = CACHES
        .iter()
        .enumerate()
        .find_map(|(index, cache)| Some((index, cache.spellings.iter().find_map(strip_cache)?)))?;
    let rest = rest.replace("-speculative-read", "-prefetch").replace("-speculative-load", "-prefetch");
    let (mut operation, mut result) = (None, None);
    for word in rest.split('-').skip(1) {
        let index_in = |table: &[&[&str]]| table.iter().position(|spellings| spellings.contains(&word));
        match (index_in(&OPERATIONS), index_in(&RESULTS)) {
            (Some(index), _) if operation.is_none() => operation = Some(index),
            (_, Some(index)) if result.is_none() => result = Some(index),
            _ => return None,
        }
    }
    let operation = operation.unwrap_or(READ);
    CACHES[cache]
        .operations
        .contains(&operation)
        .then(|| cache_event(cache, operation, result.unwrap_or(ACCESS)))
}

/// Returns up to three of `names`, beginning with the one that is most like `spelling`.
pub fn nearest(spelling: &str, names: Vec<String>) -> Vec<String> {
    let spelling = spelling.to_ascii_lowercase();
    let with_similarity = |name: String| (strsim::jaro_winkler(&name.to_ascii_lowercase(), &spelling), name);
    let mut ranked: Vec<_> = names.into_iter().map(with_similarity).collect();
    sort::by(&mut ranked, |(a, _), (b, _)| b.total_cmp(a));
    ranked.into_iter().take(3).map(|(_, name)| name).collect()
}
