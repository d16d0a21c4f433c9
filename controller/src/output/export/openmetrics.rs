//! One window's figures for Prometheus, as the text-file collector of its node_exporter reads them.
//!
//! Every figure is of one window and starts again with the next, so all are gauges. The collector refuses
//! timestamps, so the window's time is a gauge too.

use std::cmp::Reverse;
use std::io::{self, Write};

use perftap_common::metric::GPU_COUNTERS;

use super::exporter::{ExportRequest, Exporter, Layout};
use super::exposition::{Exposition, Family};
use crate::analysis::diff::gpu::PARTS;
use crate::analysis::{CounterTotal, Gpu, GpuFigures, TimeKind, Unit, Window, hotness, scripts};
use crate::output::stacks::frame_name;

pub const EXPORTER: Exporter = Exporter {
    name: "openmetrics",
    help: "For Prometheus's text-file collector: the figures of the latest window",
    has_timeline: false,
    needs_stacks: false,
    mixes_samples: false,
    is_binary: false,
    supports_off_cpu: false,
    extension: "prom",
    layout: Layout::LatestOnly,
    write,
};

/// Each function or kernel that has ever been listed is a series in the server, so only the hottest are.
const MAX_LISTED: usize = 20;

/// The families for the counters of one kind of subject.
struct CounterFamilies {
    events: Family,
    seconds: Family,
    bytes: Family,
}

const WINDOW_COUNTERS: CounterFamilies = CounterFamilies {
    events: Family("events", "The events that a counter has counted in the window."),
    seconds: Family("time_seconds", "The time that a counter has counted in the window."),
    bytes: Family("io_bytes", "The bytes that a counter has counted in the window."),
};

const REGION_COUNTERS: CounterFamilies = CounterFamilies {
    events: Family("region_events", "The events that a counter has counted in a region."),
    seconds: Family("region_time_seconds", "The time that a counter has counted in a region."),
    bytes: Family("region_io_bytes", "The bytes that a counter has counted in a region."),
};

const MEMORY: Family = Family(
    "memory_bytes",
    "The resident memory: rss at the end of the window, and resident-bytes at its peak.",
);

fn write(request: &ExportRequest<'_>, out: &mut dyn Write) -> io::Result<()> {
    let Some(window) = request.windows.last() else { return Exposition::new("").write(out) };
    let mut gauges = Exposition::new(&window.session);
    add_window(&mut gauges, window);
    add_counters(&mut gauges, window);
    for metric in window.metrics() {
        let family = Family("metric", "The value of a built-in or user-defined metric over the window.");
        gauges.add(family, &[("metric", &metric.name)], metric.value.map(|estimate| estimate.value));
    }
    add_regions(&mut gauges, window);
    add_functions(&mut gauges, window);
    for figures in &window.gpu_figures {
        add_gpu_figures(&mut gauges, figures);
    }
    if let Some(gpu) = &window.gpu {
        add_gpu_work(&mut gauges, gpu);
    }
    gauges.write(out)
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

fn add_window(gauges: &mut Exposition, window: &Window) {
    let labels = [
        ("label", window.label.as_deref().unwrap_or_default()),
        ("filter", window.filter.as_deref().unwrap_or_default()),
    ];
    gauges.add(Family("window_info", "The window's label, and the filter of its samples."), &labels, 1.0);
    // A window whose files have no checkpoint has counted nothing, not even its threads.
    let if_measured = |value: f64| window.duration_ns.map(|_| value);
    let samples = window.duration_ns.and(window.sample_count().ok());
    let figures = [
        (Family("window_number", "The number of the window in its recording."), Some(window.number.0.into())),
        (
            Family("window_start_timestamp_seconds", "When the window began, since 1970."),
            window.start_unix_ns.map(seconds),
        ),
        (Family("window_duration_seconds", "The length of the window."), window.duration_ns.map(seconds)),
        (
            Family("window_complete", "1 if every agent measured until the window closed, and otherwise 0."),
            Some(u8::from(window.is_complete).into()),
        ),
        (
            Family("window_warnings", "The number of things that the window could not see."),
            Some(window.warnings.len() as f64),
        ),
        (
            Family("window_processes", "The processes in the window."),
            if_measured(window.process_count as f64),
        ),
        (Family("window_threads", "The threads in the window."), if_measured(window.thread_count as f64)),
        (Family("window_samples", "The samples that were taken."), samples.map(|samples| samples as f64)),
        (
            Family("window_lost_samples", "The samples that were lost."),
            samples.map(|_| window.lost_samples as f64),
        ),
        (
            Family("agent_cpu_seconds", "The CPU time that perftap's agents have used in the window."),
            if_measured(seconds(window.agent_cpu_ns)),
        ),
    ];
    for (family, value) in figures {
        gauges.add(family, &[], value);
    }
}

fn add_counters(gauges: &mut Exposition, window: &Window) {
    // The figures of GPUs are given for each device.
    for counter in window.counters.iter().filter(|counter| !GPU_COUNTERS.contains(&&*counter.name)) {
        let Ok(count) = &counter.outcome else { continue };
        let name = ("counter", &*counter.name);
        add_counter(gauges, &WINDOW_COUNTERS, &[name], counter);
        if let Some(scale) = &counter.scale {
            let family =
                Family("converted_events", "A count in the unit that the kernel gives for its event.");
            gauges.add(family, &[name, ("unit", &scale.unit)], count.value as f64 * scale.factor);
        }
        if let Some(scaling) = count.scaling {
            let help = "The share of the time in which a multiplexed counter ran. Its count is an estimate.";
            let ratio = scaling.running_ns as f64 / scaling.enabled_ns as f64;
            gauges.add(Family("running_ratio", help), &[name], ratio);
        }
        if counter.is_user_only() {
            gauges.add(Family("user_only", "1 for a counter that leaves out the kernel."), &[name], 1.0);
        }
    }
}

fn add_counter(
    gauges: &mut Exposition,
    families: &CounterFamilies,
    labels: &[(&str, &str)],
    counter: &CounterTotal,
) {
    let Ok(count) = &counter.outcome else { return };
    match counter.unit {
        Unit::Events => gauges.add(families.events, labels, count.value as f64),
        Unit::Nanoseconds => gauges.add(families.seconds, labels, seconds(count.value)),
        Unit::Bytes => gauges.add(families.bytes, labels, count.value as f64),
        Unit::BytesHeld => gauges.add(MEMORY, labels, count.value as f64),
    }
}

fn add_regions(gauges: &mut Exposition, window: &Window) {
    let total_weight = window.cpu_profile().weight() as f64;
    for region in &window.regions {
        let path = window.region_path(region).join("/");
        let name = ("region", &*path);
        gauges.add(
            Family("region_calls", "The calls of a region in the window."),
            &[name],
            region.calls as f64,
        );
        let family = Family("region_wall_seconds", "The wall time in a region, summed over threads.");
        gauges.add(family, &[name], seconds(region.wall_ns));
        let family = Family("region_self_wall_seconds", "The wall time in a region and in none inside it.");
        gauges.add(family, &[name], seconds(region.self_wall_ns));
        if region.is_fully_observed && region.sample_count().is_ok() {
            let family = Family("region_samples_ratio", "A region's share of the samples.");
            gauges.add(family, &[name], region.weight as f64 / total_weight);
        }
        for counter in &region.counters {
            add_counter(gauges, &REGION_COUNTERS, &[name, ("counter", &counter.name)], counter);
        }
    }
}

/// Adds the functions of the report's table, in which inlined code counts for the function that holds it.
fn add_functions(gauges: &mut Exposition, window: &Window) {
    let total_weight = window.profile.weight() as f64;
    let weight = match window.time_kind() {
        None => "",
        Some(TimeKind::Wall { .. }) => "wall",
        Some(TimeKind::Gpu) => "gpu",
    };
    let mut functions = hotness::by_function(&window.profile);
    functions.retain(|hotness| hotness.own_code.weight > 0);
    functions.sort_by_key(|hotness| Reverse(hotness.own_code.weight));
    for hotness in functions.iter().take(MAX_LISTED) {
        let name = frame_name(hotness.function);
        let labels = [("function", &*name), ("module", &hotness.function.module), ("weight", weight)];
        let family =
            Family("function_self_ratio", "The share of the samples in a function's own machine code.");
        gauges.add(family, &labels, hotness.own_code.weight as f64 / total_weight);
        let family =
            Family("function_total_ratio", "The share of the samples with a function on their stack.");
        gauges.add(family, &labels, hotness.total.weight as f64 / total_weight);
    }
    let scripts = scripts::functions(&window.profile);
    for script in scripts.iter().filter(|script| script.own.weight > 0).take(MAX_LISTED) {
        let labels = [
            ("function", script.name.name),
            ("file", script.name.file.unwrap_or_default()),
            ("weight", weight),
        ];
        let help = "The share of the samples in a script function and the native code that it calls.";
        gauges.add(
            Family("script_function_self_ratio", help),
            &labels,
            script.own.weight as f64 / total_weight,
        );
        let help = "The share of the samples with a script function on their stack.";
        gauges.add(
            Family("script_function_total_ratio", help),
            &labels,
            script.total.weight as f64 / total_weight,
        );
    }
}

fn add_gpu_figures(gauges: &mut Exposition, figures: &GpuFigures) {
    let number = figures.number.to_string();
    let labels = [("host", &*figures.host), ("gpu", &number), ("model", &figures.gpu.name)];
    let families_and_divisors = [
        (Family("gpu_busy_seconds", "The time in which a GPU ran the work of any job."), 1e9),
        (Family("gpu_memory_bytes", "The most memory that all jobs held on a GPU."), 1.0),
        (Family("gpu_energy_joules", "The energy that a GPU drew in the window."), 1e3),
        (Family("gpu_throttled_seconds", "The time in which a GPU's clock was held down."), 1e9),
    ];
    for ((family, divisor), value) in families_and_divisors.into_iter().zip(figures.values()) {
        gauges.add(family, &labels, value.map(|value| value as f64 / divisor));
    }
}

fn add_gpu_work(gauges: &mut Exposition, gpu: &Gpu) {
    for (device, number) in gpu.sums.devices.iter().zip(&gpu.numbers) {
        for (activity, time_ns) in PARTS.into_iter().zip(device.time.parts_ns()) {
            let number = number.to_string();
            let labels = [
                ("host", &*device.host),
                ("gpu", &number),
                ("model", &device.device.name),
                ("activity", activity),
            ];
            let family = Family("gpu_traced_seconds", "A GPU's time, by what it did for the job.");
            gauges.add(family, &labels, seconds(time_ns));
        }
    }
    for kernel in gpu.sums.kernels.iter().take(MAX_LISTED) {
        let labels = [("kernel", &*kernel.name)];
        gauges.add(
            Family("gpu_kernel_seconds", "The GPU time of a kernel."),
            &labels,
            seconds(kernel.time_ns),
        );
        gauges.add(Family("gpu_kernel_calls", "The launches of a kernel."), &labels, kernel.calls as f64);
    }
    for copy in &gpu.sums.copies {
        let labels = [("kind", copy.kind.name())];
        gauges.add(
            Family("gpu_copy_seconds", "The GPU time of a kind of copy."),
            &labels,
            seconds(copy.time_ns),
        );
        gauges.add(Family("gpu_copy_bytes", "The bytes of a kind of copy."), &labels, copy.bytes as f64);
    }
}
