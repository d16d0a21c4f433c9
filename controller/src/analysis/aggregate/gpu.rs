//! Builds the GPU parts of a window's model.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use perftap_common::metric::GPU_COUNTERS;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{Counter, MissingStatus, Scope};
use perftap_common::recording::window_file::WindowFile;

use super::counters;
use crate::analysis::model::{
    Gpu, GpuFigures, GpuSums, Profile, StackTables, SymbolizedLocation, TimeKind, TimeView, Window,
};
use crate::recording::read::MergedFile;
use crate::support::units::percent;

/// A device's time that was not seen is worth a warning from one part in this many on.
const MIN_UNSEEN_PARTS: u64 = 100;

/// Every agent of a host records the figures of all its GPUs. This leaves them only in the files of the agent that has
/// measured for longest, so that no sum has them twice.
pub fn keep_figures_once(files: &mut [MergedFile]) {
    let mut measured_ns: BTreeMap<(String, Pid), u64> = BTreeMap::new();
    for MergedFile { contents: file, .. } in
        files.iter().filter(|file| !file.contents.monitored_gpus.is_empty())
    {
        let total_ns = measured_ns.entry((file.begin.host.clone(), file.begin.process.pid)).or_default();
        *total_ns = total_ns.saturating_add(file.elapsed_ns.unwrap_or(0));
    }
    let mut chosen: BTreeMap<&str, (u64, Pid)> = BTreeMap::new();
    for ((host, pid), total_ns) in &measured_ns {
        let best = chosen.entry(host).or_default();
        *best = (*total_ns, *pid).max(*best);
    }
    for MergedFile { contents: file, .. } in files {
        let chosen = chosen.get(&*file.begin.host);
        // A node can have NVML without a GPU, as when a whole cluster has one image.
        let lacks_gpu = |counter: &Counter| {
            counter.source.as_ref().is_err_and(|missing| missing.status == MissingStatus::Unsupported)
        };
        let is_redundant = match chosen {
            Some((_, pid)) => *pid != file.begin.process.pid,
            None => file.begin.counters.last().is_some_and(lacks_gpu),
        };
        if is_redundant {
            remove_figures(file);
        }
    }
}

/// Removes the figures of GPUs, which are the file's last counters.
fn remove_figures(file: &mut WindowFile) {
    while file.begin.counters.pop_if(|counter| GPU_COUNTERS.contains(&counter.name.as_str())).is_some() {}
    let counters = file.begin.counters.len();
    file.readings.retain(|(_, counter), _| (*counter as usize) < counters);
    file.monitored_gpus.clear();
}

pub fn summarize_figures(files: &[&WindowFile]) -> Vec<GpuFigures> {
    let mut by_host: BTreeMap<&str, Vec<&WindowFile>> = BTreeMap::new();
    for file in files.iter().filter(|file| !file.monitored_gpus.is_empty()) {
        by_host.entry(&file.begin.host).or_default().push(file);
    }
    let mut figures = Vec::new();
    for (host, files) in by_host {
        let mut gpus = files[0].monitored_gpus.clone();
        gpus.sort_by_key(|gpu| gpu.address);
        for (number, gpu) in gpus.into_iter().enumerate() {
            let counters = counters::sum_scope(&files, Scope::Gpu(gpu.address));
            figures.push(GpuFigures { host: host.into(), number, gpu, counters });
        }
    }
    figures
}

pub fn build(mut sums: GpuSums, tables: &Arc<StackTables>, figures: &[GpuFigures]) -> Gpu {
    let mut numbers = Vec::new();
    for devices in sums.devices.chunk_by(|one, other| one.host == other.host) {
        let monitored: Vec<&GpuFigures> =
            figures.iter().filter(|figures| figures.host == devices[0].host).collect();
        let (mut next, mut used) = (monitored.len(), BTreeSet::new());
        for device in devices {
            let known = monitored.iter().find(|figures| Some(figures.gpu.address) == device.device.address);
            // The partitions of one GPU have the same address, so only the first of them gets its number.
            if let Some(figures) = known
                && used.insert(figures.number)
            {
                numbers.push(figures.number);
            } else {
                numbers.push(next);
                next += 1;
            }
        }
    }
    let launches = Profile { tables: Arc::clone(tables), stacks: mem::take(&mut sums.launches) };
    Gpu { sums, launches, numbers }
}

/// Says what the window has not seen of its GPUs, beyond what the agents' `caveats` say.
pub fn describe_omissions(window: &Window, caveats: &[String]) -> Vec<String> {
    let Some(gpu) = &window.gpu else { return Vec::new() };
    let mut warnings = gpu.sums.warnings.clone();
    if gpu.sums.devices.is_empty() && !caveats.iter().any(|caveat| caveat.contains(" not traced")) {
        warnings
            .push("no GPU work was traced; `perftap doctor` says which runtimes can be traced here".into());
    }
    let times = gpu.sums.devices.iter().map(|device| device.time).enumerate();
    let partly_seen: Vec<_> =
        times.filter(|(_, time)| time.unseen_ns > time.total_ns() / MIN_UNSEEN_PARTS).collect();
    if let Some((index, time)) = partly_seen.iter().max_by_key(|(_, time)| time.unseen_ns) {
        let others = if partly_seen.len() > 1 {
            format!(", and some of {} more GPUs',", partly_seen.len() - 1)
        } else {
            String::new()
        };
        warnings.push(format!(
            "{} of {}'s time{others} is not seen: work that has no record may have run then, such as any that was \
             launched before the window",
            percent(time.unseen_ns, time.total_ns()),
            gpu.title(*index)
        ));
    }
    warnings
}

/// Makes the GPU's time the window's profile, for `--gpu`.
pub fn show_launches(window: &mut Window) {
    let tables = Arc::clone(&window.profile.tables);
    let (stacks, by_slice) = match &mut window.gpu {
        Some(gpu) => (gpu.launches.stacks.clone(), mem::take(&mut gpu.sums.launches_by_slice)),
        None => Default::default(),
    };
    window.is_python_job =
        stacks.iter().any(|(stack, _)| tables.locations_of(stack.node).any(SymbolizedLocation::is_python));
    window.weight_by_slice = by_slice;
    let samples = mem::replace(&mut window.profile, Profile { tables, stacks });
    window.time_view = Some(TimeView { kind: TimeKind::Gpu, samples });
}
