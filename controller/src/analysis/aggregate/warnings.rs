//! Writes the warnings about what a window's numbers leave out.

use indexmap::IndexMap;
use perftap_common::formula::Formula;
use perftap_common::metric::GPU_COUNTERS;
use perftap_common::python::is_interpreter_name;
use perftap_common::recording::window_file::WindowFile;

use super::{incomplete_stacks, unnamed_code};
use crate::analysis::model::{self, JobSize, Profile, Source, Unit, Window};
use crate::recording::merge::ModuleKey;
use crate::recording::symbols::WindowSymbols;
use crate::support::sum::saturating_sum;
use crate::support::units::{amount, count, percent};

/// The number of ranks that one warning names, at most.
const MAX_NAMED: usize = 8;

/// About how many bytes a thread reads from its counters for each call of a region.
const READ_BYTES_PER_CALL: u64 = 200;

/// Sampling adds up to 20 µs to a context switch. That is worth a warning if a window has at least this many
/// switches, with less than this much CPU time for each.
const MIN_COSTLY_SWITCHES: u64 = 20_000;
const MAX_COSTLY_TURN_NS: u64 = 50_000;

/// Returns a warning for each thing that the finished model of a window lacks.
pub fn describe_omissions(window: &Window) -> Vec<String> {
    let warnings = [
        describe_interpolation(window),
        describe_missing_ranks(window),
        describe_excluded_kernel(window),
        describe_reads_by_regions(window),
        describe_costly_switches(window),
    ];
    let mut all = describe_unsampled(window);
    all.extend(describe_lost_samples(window));
    all.extend(incomplete_stacks::describe(&window.profile));
    all.extend(unnamed_code::describe(&window.profile));
    all.extend(warnings.into_iter().flatten());
    all.extend(describe_missing_measurements(window));
    all.extend(describe_absent_gpu_counters(window));
    all
}

/// Returns a warning for each module that could not be symbolized.
pub fn describe_unnamed_modules(modules: &[ModuleKey], symbols: &WindowSymbols) -> Vec<String> {
    let describe = |module: &ModuleKey| {
        let reason = symbols.failures.get(module)?;
        Some(format!("{} has no names: {reason}", String::from_utf8_lossy(&module.path)))
    };
    modules.iter().filter_map(describe).collect()
}

/// Warns if Python was sampled by an agent of the first release, which records only native frames.
pub fn describe_python_under_old_agent(files: &[&WindowFile], profile: &Profile) -> Option<String> {
    let tables = &*profile.tables;
    let is_in_interpreter = |node| {
        let address = tables.innermost(node).address;
        address.is_some_and(|address| is_interpreter_name(&tables.modules[address.module as usize].key.path))
    };
    let has_only_old_agents = files.iter().all(|file| file.version == 1);
    (has_only_old_agents && profile.stacks.iter().any(|(stack, _)| is_in_interpreter(stack.node))).then(
        || {
            "Python's lines were not read, because the job had the agent of an older perftap; launch it again"
                .into()
        },
    )
}

/// Names the ranks, processes and threads that were not sampled.
fn describe_unsampled(window: &Window) -> Vec<String> {
    if lacks_samples_as_a_whole(window) {
        return Vec::new();
    }
    let ranks = window.ranks.as_ref().map_or(0, |ranks| ranks.each.len());
    let job = JobSize { ranks, processes: window.processes.len() };
    window.unsampled.iter().map(|unsampled| unsampled.describe(job)).collect()
}

/// Whether there is nothing to name, because the job has no ranks and no agent could sample. The samples are
/// then listed with the counters that are missing for the same reason.
fn lacks_samples_as_a_whole(window: &Window) -> bool {
    window.sampled().is_none()
        && window.ranks.is_none()
        && window.processes.iter().all(|process| process.unsampled.is_some())
}

fn describe_interpolation(window: &Window) -> Option<String> {
    let interval_ns = Some(window.interpolation.interval_ns).filter(|interval_ns| *interval_ns > 0)?;
    let mut uncertain = Vec::new();
    for counter in model::uncertain_counters(&window.counters, &window.interpolation) {
        let margin = window.interpolation.margin(&counter.name) as u64;
        uncertain.push(format!("{} by {}", counter.name, amount(margin, counter.unit)));
    }
    let errors = if uncertain.is_empty() {
        String::new()
    } else {
        format!(", and can be wrong: {}", list_some(&uncertain))
    };
    Some(format!(
        "counters, waits and the totals of regions were read {} apart, so at this stretch's ends they are \
         interpolated{errors}",
        amount(interval_ns, Unit::Nanoseconds)
    ))
}

fn describe_lost_samples(window: &Window) -> Option<String> {
    let lost = window.lost_samples;
    (lost > 0).then(|| {
        format!(
            "{} samples ({}) were lost to full buffers; lower -F or --stack-size, or raise `ulimit -l`",
            count(lost),
            percent(lost, window.all_samples().saturating_add(lost))
        )
    })
}

/// Names the ranks that the launcher has announced, but that have no file in the window.
fn describe_missing_ranks(window: &Window) -> Option<String> {
    let ranks = window.ranks.as_ref()?;
    let expected = ranks.expected?;
    let is_missing = |number: &u32| ranks.each.binary_search_by_key(number, |rank| rank.number).is_err();
    let missing: Vec<String> =
        (0..expected).filter(is_missing).take(MAX_NAMED + 1).map(|number| number.to_string()).collect();
    let noun = match missing.len() {
        0 => return None,
        1 => "rank",
        _ => "ranks",
    };
    Some(format!(
        "{noun} {} of {expected}: no file of this window is here; a node with a disk of its own keeps it there",
        list_some(&missing)
    ))
}

/// Says which measurements leave out the kernel, because the user may not see it.
fn describe_excluded_kernel(window: &Window) -> Option<String> {
    let user_only = window.counters.iter().filter(|counter| counter.is_user_only());
    let counters = user_only.map(|counter| &*counter.name).collect::<Vec<_>>().join(", ");
    let is_unsampled =
        window.sampling.as_ref().is_some_and(|sampling| sampling.source == Ok(Source::PerfUserOnly));
    let exclusion = match (is_unsampled, counters.is_empty()) {
        (false, true) => return None,
        (false, false) => format!("left out of {counters}"),
        (true, true) => "not sampled".into(),
        (true, false) => format!("not sampled, and left out of {counters}"),
    };
    let share = window.kernel_share().map(|share| format!(" ({share} of the CPU time)")).unwrap_or_default();
    Some(format!("kernel time{share} is {exclusion}; that needs root or kernel.perf_event_paranoid=1"))
}

/// Warns if more than 1% of `read-bytes` may be perftap's own. A thread reads its counters when it enters
/// or leaves a region, and the kernel counts that as its input.
fn describe_reads_by_regions(window: &Window) -> Option<String> {
    let read_bytes = model::counter_value(&window.counters, "read-bytes").filter(|bytes| *bytes > 0)?;
    let calls = saturating_sum(window.regions.iter().map(|region| region.calls));
    (calls.saturating_mul(READ_BYTES_PER_CALL) > read_bytes / 100).then(|| {
        format!(
            "read-bytes includes the regions' reads of their counters, some {READ_BYTES_PER_CALL} bytes for \
             each call"
        )
    })
}

/// Warns if the job switched threads so often that sampling will have slowed it. The kernel stops and starts
/// a sampler at each switch, unless that belongs to a whole CPU.
fn describe_costly_switches(window: &Window) -> Option<String> {
    let switches = model::counter_value(&window.counters, "context-switches")?;
    let turn_ns = model::counter_value(&window.counters, "task-clock")? / switches.max(1);
    let is_costly = switches >= MIN_COSTLY_SWITCHES && turn_ns < MAX_COSTLY_TURN_NS;
    (is_costly && window.sampled().is_some() && !window.is_per_cpu).then(|| {
        format!(
            "threads ran for {} between context switches, and sampling slows each switch, so the job was \
             slower than usual; -F 99 costs less, and -F 0 least",
            amount(turn_ns, Unit::Nanoseconds)
        )
    })
}

/// Returns one warning for each reason why samples or counters are missing, with all that it applies to.
fn describe_missing_measurements(window: &Window) -> Vec<String> {
    let mut names_by_reason: IndexMap<&str, Vec<&str>> = IndexMap::new();
    if let Some(Err(missing)) = window.sampling.as_ref().map(|sampling| &sampling.source)
        && lacks_samples_as_a_whole(window)
    {
        names_by_reason.entry(&missing.why).or_default().push("samples");
    }
    for counter in &window.counters {
        if let Err(missing) = &counter.outcome {
            names_by_reason.entry(&missing.why).or_default().push(&counter.name);
        }
    }
    names_by_reason.into_iter().map(|(reason, names)| format!("{}: {reason}", names.join(", "))).collect()
}

/// Names the GPU's counters that a user's metric needs. A window has them only if its node has a GPU to read.
fn describe_absent_gpu_counters(window: &Window) -> Option<String> {
    let formulas = window.user_metrics.iter().flat_map(|metric| Formula::parse_verbatim(&metric.formula));
    let formulas = Vec::from_iter(formulas);
    let mut absent = Vec::from(GPU_COUNTERS);
    absent.retain(|name| formulas.iter().any(|formula| formula.names().contains(name)));
    absent.retain(|name| window.counters.iter().all(|counter| counter.name != *name));
    (!absent.is_empty()).then(|| {
        format!(
            "{}: no GPU's figures were read; `perftap doctor` says whether the node has any",
            absent.join(", ")
        )
    })
}

/// Lists the first [`MAX_NAMED`] of `names`, and says so if there are more.
fn list_some(names: &[String]) -> String {
    if names.len() > MAX_NAMED { names[..MAX_NAMED].join(", ") + " and more" } else { names.join(", ") }
}
