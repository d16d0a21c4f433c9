//! Puts the model of a window together from its parts.

use std::collections::{BTreeMap, HashSet};
use std::mem;
use std::path::Path;

use perftap_common::recording::frame;
use perftap_common::recording::window_file::WindowFile;

use super::checks::Findings;
use super::{
    changes, checks, counters, dump, gpu, processes, profiles, ranks, regions, shared_code, timelines,
    unsampled, warnings,
};
use crate::analysis::model::{Dump, Part, ProcessSummary, StackTables, Window};
use crate::analysis::{frame_choice, wall};
use crate::recording::filter::{Filter, FrameChoice};
use crate::recording::merge::MergedStacks;
use crate::recording::read::{MergedFile, RecordedWindow, WindowContents};
use crate::recording::symbols::WindowSymbols;
use crate::support::sum::saturating_sum;

/// Builds the model of a window that was read with this filter.
pub fn build_window(recorded: RecordedWindow, symbols: &WindowSymbols, filter: &Filter) -> Window {
    let RecordedWindow { directory, mut contents, stacks } = recorded;
    let findings = checks::check_files(&mut contents);
    let window = assemble(contents, findings, Vec::new(), stacks, symbols, filter);
    Window { recording: directory.parent().map(Path::to_owned), ..window }
}

/// Builds the model from files that have been checked. With `parts`, the files hold the sums of those windows.
pub fn assemble(
    contents: WindowContents,
    findings: Findings,
    parts: Vec<Part>,
    mut stacks: MergedStacks,
    symbols: &WindowSymbols,
    filter: &Filter,
) -> Window {
    let WindowContents { number, label, files: mut merged_files, problems, cut, .. } = contents;
    let subsample = mem::take(&mut stacks.subsample);
    let rates = mem::take(&mut stacks.rates);
    for file in &mut merged_files {
        file.samples.scale_weights(rates.scale_of(&file.contents));
    }
    let gpu_sums = stacks.gpu.take();
    let python_process_weight = stacks.sums.python_process_weight;
    let timelines = merged_files.iter_mut().map(timelines::take_timeline).collect();
    let weight_by_slice = mem::take(&mut stacks.sums.weight_by_slice).into_iter().collect();
    let samples_by_cpu = mem::take(&mut stacks.sums.samples_by_cpu);
    let shared_code = shared_code::describe_shared_code(&stacks, symbols);
    let unnamed_modules = warnings::describe_unnamed_modules(&stacks.modules, symbols);
    let profiles = profiles::build_profiles(stacks, symbols);
    let processes = processes::summarize_processes(&merged_files);
    let dump = take_dump(&mut merged_files, &profiles.samples.tables);

    let files: Vec<&WindowFile> = merged_files.iter().map(|file| &file.contents).collect();
    let sum_over_files = |field: fn(&WindowFile) -> u64| saturating_sum(files.iter().map(|file| field(file)));
    let first = files.first().map(|file| &file.begin);
    let start_unix_ns = first.map(|begin| begin.start_unix_ns);
    let duration_ns = if parts.is_empty() {
        duration_ns(&files)
    } else {
        Some(saturating_sum(parts.iter().filter_map(|part| part.duration_ns)))
    };
    let stretch = match (&cut, start_unix_ns, duration_ns) {
        (Some(cut), Some(start_unix_ns), Some(duration_ns)) if parts.is_empty() => {
            let from_ns = start_unix_ns.saturating_sub(cut.window_start_unix_ns);
            Some(from_ns..from_ns.saturating_add(duration_ns))
        }
        _ => None,
    };
    let clocks: ClocksByHost<'_> = files.iter().map(|file| (&*file.begin.host, file.clock)).collect();
    let unlisted_processes = sum_over_files(|file| file.births.map_or(0, |births| births.unlisted_processes));
    let unlisted_threads = sum_over_files(|file| file.births.map_or(0, |births| births.unlisted_threads));

    let gpu_figures = gpu::summarize_figures(&files);
    let gpu = gpu_sums.map(|sums| gpu::build(sums, &profiles.samples.tables, &gpu_figures));

    let mut window = Window {
        number,
        parts,
        stretch,
        interpolation: cut.map(|cut| cut.interpolation).unwrap_or_default(),
        recording: None,
        session: first.map(|begin| begin.session.clone()).unwrap_or_default(),
        label: label.or_else(|| first?.label.clone()),
        cause: files.iter().find_map(|file| file.cause.clone()),
        filter: filter.describe(),
        frame_choice: None,
        start_unix_ns,
        duration_ns,
        start_skew_ns: start_skew_ns(&files),
        skew_uncertainty_ns: skew_uncertainty_ns(&clocks),
        stop_skew_ns: stop_skew_ns(&files),
        host_count: clocks.len(),
        is_complete: findings.is_complete,
        is_being_written: findings.is_being_written,
        is_per_cpu: files.iter().any(|file| file.begin.is_per_cpu),
        counters: counters::sum_window(&files),
        user_metrics: first.map(|begin| begin.metrics.clone()).unwrap_or_default(),
        counters_by_cpu: counters::sum_each_cpu(&files),
        series: files.iter().map(|file| timelines::build_series(file, start_unix_ns.unwrap_or(0))).collect(),
        sampling: profiles::weakest_sampling(&files, &rates),
        lost_samples: sum_over_files(|file| file.lost_samples),
        unsampled: Vec::new(),
        is_python_job: python_process_weight > profiles.samples.weight() / 2,
        profile: profiles.samples,
        time_view: None,
        gpu,
        gpu_figures,
        script_profile: None,
        dump,
        blocked: profiles.waits,
        timelines,
        weight_by_slice,
        samples_by_cpu,
        changes: Vec::new(),
        ranks: None,
        process_count: unlisted_processes.saturating_add(processes.len() as u64),
        thread_count: unlisted_threads.saturating_add(count_job_threads(&processes)),
        processes,
        regions: regions::summarize_regions(&merged_files),
        calls_left_out: sum_over_files(|file| file.regions.spans.left_out),
        agent_cpu_ns: sum_over_files(|file| file.agent_cpu_ns),
        warnings: Vec::new(),
        damage: problems.damage,
    };
    if !window.parts.is_empty() {
        (window.series, window.timelines) = (Vec::new(), Vec::new());
    }
    // The agents' starts say nothing of a sum of windows, or of a stretch that begins later.
    if !window.parts.is_empty() || window.stretch.as_ref().is_some_and(|stretch| stretch.start > 0) {
        (window.start_skew_ns, window.skew_uncertainty_ns) = (cpu_start_skew_ns(&files), None);
    }
    window.changes = changes::find(&window, &subsample, filter.frames);
    window.ranks = ranks::summarize_ranks(&window, &merged_files, filter.frames != Some(FrameChoice::Native));
    window.unsampled = unsampled::find_unsampled(&window, &files);

    regions::copy_scales(&mut window);
    let mut all_warnings = window.damage.clone();
    all_warnings.extend(findings.omissions);
    all_warnings.extend(gpu::describe_omissions(&window, &all_warnings));
    all_warnings.extend(findings.disagreements);
    all_warnings.extend(warnings::describe_omissions(&window));
    all_warnings.extend(regions::describe_missing_counters(&window));
    all_warnings.extend(warnings::describe_python_under_old_agent(&files, &window.profile));
    all_warnings.extend(unnamed_modules);
    all_warnings.extend(shared_code);
    // The agents of many ranks often have the same caveat.
    let mut seen = HashSet::new();
    all_warnings.retain(|warning| seen.insert(warning.clone()));
    all_warnings.extend(problems.warnings);
    all_warnings.extend(symbols.warnings.iter().cloned());
    window.warnings = all_warnings;
    if let Some(threads) = filter.wall {
        wall::apply(&mut window, profiles.wall, threads);
    }
    if filter.gpu {
        gpu::show_launches(&mut window);
    }
    // The warnings are about the stacks as they were recorded, so frames are left out only now.
    frame_choice::apply(&mut window, filter.frames);
    window
}

/// Moves the dumps out of the files that have one, and joins them.
fn take_dump(files: &mut [MergedFile], tables: &StackTables) -> Option<Dump> {
    let mut parts = Vec::new();
    for MergedFile { contents, .. } in files {
        if let Some(part) = contents.dump.take() {
            parts.push((&*contents.begin.host, *part));
        }
    }
    (!parts.is_empty()).then(|| dump::join(parts.into_iter(), tables))
}

/// Returns the time from the first file's start to the latest end. `files` are sorted by their start.
pub fn duration_ns(files: &[&WindowFile]) -> Option<u64> {
    let ends =
        files.iter().filter_map(|file| Some(file.begin.start_unix_ns.saturating_add(file.elapsed_ns?)));
    Some(ends.max()? - files[0].begin.start_unix_ns)
}

/// Returns the number of listed threads, leaving out those of other agents.
fn count_job_threads(processes: &[ProcessSummary]) -> u64 {
    let threads = processes.iter().flat_map(|process| &process.threads);
    threads.filter(|thread| !frame::ThreadEntry::is_perftaps(thread.name.as_bytes())).count() as u64
}

/// Returns how far apart the agents, or the CPUs of a per-CPU window, started. `files` are sorted by their start.
fn start_skew_ns(files: &[&WindowFile]) -> Option<u64> {
    if files.is_empty() {
        return None;
    }
    let starts = files.iter().filter(|file| !file.begin.joined_late).map(|file| file.begin.start_unix_ns);
    let of_agents =
        starts.clone().next().zip(starts.clone().next_back()).map_or(0, |(first, last)| last - first);
    Some(of_agents.max(cpu_start_skew_ns(files).unwrap_or(0)))
}

fn cpu_start_skew_ns(files: &[&WindowFile]) -> Option<u64> {
    files.iter().filter(|file| file.begin.is_per_cpu).map(|file| file.begin.start_span_ns).max()
}

fn stop_skew_ns(files: &[&WindowFile]) -> Option<u64> {
    files.iter().filter(|file| file.begin.is_per_cpu && file.ending.is_some()).map(|file| file.span_ns).max()
}

/// Each host's offset from the controller's clock, if that was measured.
type ClocksByHost<'a> = BTreeMap<&'a str, Option<frame::ClockOffset>>;

/// Returns how far apart the corrected clocks of two hosts can be, or `None` if some host's was not measured.
fn skew_uncertainty_ns(clocks: &ClocksByHost<'_>) -> Option<u64> {
    if clocks.len() < 2 {
        return Some(0);
    }
    let mut uncertainties: Vec<u64> =
        clocks.values().map(|clock| Some(clock.as_ref()?.doubt_ns)).collect::<Option<_>>()?;
    uncertainties.sort_unstable();
    Some(saturating_sum(uncertainties.into_iter().rev().take(2)))
}
