//! The events that every Linux knows by name.

use perf_event_open_sys::bindings as sys;

use super::Code;

/// Each event's spellings, of which reports use the first, and what it counts.
#[rustfmt::skip]
const GENERIC: &[(&[&str], Code, &str)] = &[
    (&["task-clock"], Code::TASK_CLOCK, "time on a CPU"),
    (&["cpu-clock"], Code::CPU_CLOCK, "time on a CPU, by the CPU's timer"),
    (&["page-faults", "faults", "pagefaults"], Code::PAGE_FAULTS, "page faults"),
    (&["minor-faults"], Code::software(sys::PERF_COUNT_SW_PAGE_FAULTS_MIN), "page faults that needed no I/O"),
    (&["major-faults"], Code::software(sys::PERF_COUNT_SW_PAGE_FAULTS_MAJ), "page faults that waited for I/O"),
    (&["context-switches", "cs"], Code::CONTEXT_SWITCHES, "times that a thread left its CPU"),
    (&["cpu-migrations", "migrations"], Code::CPU_MIGRATIONS, "times that a thread changed CPU"),
    (&["alignment-faults"], Code::software(sys::PERF_COUNT_SW_ALIGNMENT_FAULTS), "unaligned accesses that trapped"),
    (&["emulation-faults"], Code::software(sys::PERF_COUNT_SW_EMULATION_FAULTS), "instructions that were emulated"),
    (&["cycles", "cpu-cycles"], Code::hardware(sys::PERF_COUNT_HW_CPU_CYCLES), "clock cycles"),
    (&["instructions"], Code::hardware(sys::PERF_COUNT_HW_INSTRUCTIONS), "instructions retired"),
    (&["branches", "branch-instructions"], Code::hardware(sys::PERF_COUNT_HW_BRANCH_INSTRUCTIONS), "branches retired"),
    (&["branch-misses"], Code::hardware(sys::PERF_COUNT_HW_BRANCH_MISSES), "branches mispredicted"),
    (&["cache-references"], Code::hardware(sys::PERF_COUNT_HW_CACHE_REFERENCES), "accesses to an outer cache"),
    (&["cache-misses"], Code::hardware(sys::PERF_COUNT_HW_CACHE_MISSES), "misses of that cache"),
    (&["bus-cycles"], Code::hardware(sys::PERF_COUNT_HW_BUS_CYCLES), "cycles of the bus clock"),
    (&["ref-cycles"], Code::hardware(sys::PERF_COUNT_HW_REF_CPU_CYCLES), "cycles at the nominal frequency"),
    (
        &["stalled-cycles-frontend", "idle-cycles-frontend", "frontend-stall-cycles"],
        Code::hardware(sys::PERF_COUNT_HW_STALLED_CYCLES_FRONTEND),
        "cycles with no instruction to issue",
    ),
    (
        &["stalled-cycles-backend", "idle-cycles-backend", "backend-stall-cycles"],
        Code::hardware(sys::PERF_COUNT_HW_STALLED_CYCLES_BACKEND),
        "cycles that waited for data or a unit",
    ),
];

/// In the kernel's order: each cache's spellings, what it is, and which operations it has.
const CACHES: [(&[&str], &str, &[usize]); 7] = [
    (&["L1-dcache", "l1-d", "l1d", "L1-data"], "L1 data cache", &[0, 1, 2]),
    (&["L1-icache", "l1-i", "l1i", "L1-instruction"], "L1 instruction cache", &[0, 2]),
    (&["LLC", "L2"], "last-level cache", &[0, 1, 2]),
    (&["dTLB", "d-tlb", "Data-TLB"], "data TLB", &[0, 1, 2]),
    (&["iTLB", "i-tlb", "Instruction-TLB"], "instruction TLB", &[0]),
    (&["branch", "bpu", "btb", "bpc"], "branch predictor", &[0]),
    (&["node"], "local NUMA node", &[0, 1, 2]),
];
/// The singular, the plural, and other spellings.
const OPERATIONS: [&[&str]; 3] =
    [&["load", "loads", "read"], &["store", "stores", "write"], &["prefetch", "prefetches"]];
const RESULTS: [&[&str]; 2] = [&["refs", "reference", "ops", "access"], &["misses", "miss"]];

fn cache_event(cache: usize, operation: usize, result: usize) -> (String, Code, String) {
    let ((names, what, _), words) = (CACHES[cache], OPERATIONS[operation]);
    let code = Code::of(sys::PERF_TYPE_HW_CACHE, (cache | operation << 8 | result << 16) as u64);
    match result {
        0 => (format!("{}-{}", names[0], words[1]), code, format!("{}: {}", what, words[1])),
        _ => (format!("{}-{}-misses", names[0], words[0]), code, format!("{}: {} misses", what, words[0])),
    }
}

/// Every event's name, code and description.
pub fn basic() -> Vec<(String, Code, String)> {
    let generic = GENERIC.iter().map(|(names, code, what)| (names[0].into(), *code, (*what).into()));
    let of_cache = |cache: usize| {
        CACHES[cache].2.iter().flat_map(move |op| [0, 1].map(|result| cache_event(cache, *op, result)))
    };
    generic.chain((0..CACHES.len()).flat_map(of_cache)).collect()
}

/// The name that reports use for `spelling`, and its code.
pub fn find(spelling: &str) -> Option<(String, Code)> {
    let spelling = spelling.replace('_', "-").to_ascii_lowercase();
    let generic = GENERIC.iter().find(|(names, ..)| names.contains(&spelling.as_str()));
    generic.map(|(names, code, _)| (names[0].into(), *code)).or_else(|| find_cache(&spelling))
}

/// `CACHE[-OPERATION][-RESULT]`, by default loads and accesses.
fn find_cache(spelling: &str) -> Option<(String, Code)> {
    let strip =
        |name: &&str| spelling.strip_prefix(&name.to_ascii_lowercase()).filter(|rest| rest.starts_with('-'));
    let (cache, rest) = CACHES
        .iter()
        .enumerate()
        .find_map(|(cache, (names, ..))| Some((cache, names.iter().find_map(strip)?)))?;
    let mut words = rest[1..].split('-').peekable();
    let mut take = |table: &[&[&str]]| {
        let found =
            table.iter().position(|spellings| words.peek().is_some_and(|word| spellings.contains(word)));
        found.inspect(|_| _ = words.next()).unwrap_or(0)
    };
    let (operation, result) = (take(&OPERATIONS), take(&RESULTS));
    let (name, code, _) = cache_event(cache, operation, result);
    (words.next().is_none() && CACHES[cache].2.contains(&operation)).then_some((name, code))
}

/// Up to three of `names`, the most like `spelling` first.
pub fn nearest(spelling: &str, names: impl Iterator<Item = String>) -> Vec<String> {
    let spelling = spelling.to_ascii_lowercase();
    let mut ranked: Vec<_> =
        names.map(|name| (strsim::jaro_winkler(&name.to_ascii_lowercase(), &spelling), name)).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked.into_iter().take(3).map(|(_, name)| name).collect()
}
