//! The sections of a summary and of a diff that are about GPUs.

use std::cmp::Reverse;

use unicode_width::UnicodeWidthStr;

use super::layout::{self, fit};
use super::names::{file_name, fit_frame_within, fit_kernel, fit_symbol};
use crate::analysis::diff::gpu::{GpuDiff, TimeChange};
use crate::analysis::gpu::outlier;
use crate::analysis::gpu::places::{self, Place, PlaceTime};
use crate::analysis::{FrameView, Gpu, GpuFigures, KernelTotal, TracedDevice, Window};
use crate::support::terminal::Style;
use crate::support::units::{bytes, count, number, percent, plural, time};

const MAX_COUNTERS_LINES: usize = 4;

/// A device that is idle for less than one part in this many is not said to be so for any reason.
const MIN_IDLE_PARTS: u64 = 20;

/// A diff leaves out a function or a place whose share has changed by less than this.
const MIN_SHARE_CHANGE: f64 = 0.005;

pub const QUEUED: &str = "work that was launched, but had not begun";

fn whole_percent(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        _ if part > 0 && part < whole / 200 => "<1%".into(),
        _ if part < whole && whole - part < whole / 200 => ">99%".into(),
        share => format!("{share:.0}%"),
    }
}

/// Returns the sentences for a window's heading: why its idlest device was idle, and which device differs.
pub fn headlines(window: &Window) -> Vec<String> {
    let Some(gpu) = &window.gpu else { return Vec::new() };
    let devices = &gpu.sums.devices;
    let idlest = (0..devices.len()).max_by_key(|index| (devices[*index].time.idle_ns, Reverse(*index)));
    let mut lines = Vec::from_iter(idlest.map(|index| describe_idleness(gpu, index)));
    lines.extend(outlier::find(devices).map(|outlier| {
        let others = if devices.len() == 2 { "the other's" } else { "the others' median of" };
        let [share, median] = [outlier.share, outlier.median].map(|share| 100.0 * share);
        format!(
            "{} differs: {} {share:.0}%, against {others} {median:.0}%",
            title_with_ranks(gpu, outlier.device),
            outlier.kind
        )
    }));
    lines
}

fn title_with_ranks(gpu: &Gpu, device: usize) -> String {
    match gpu.sums.devices[device].ranks[..] {
        [rank] => format!("{} (rank {rank})", gpu.title(device)),
        _ => gpu.title(device),
    }
}

fn describe_idleness(gpu: &Gpu, index: usize) -> String {
    let (device, title) = (&gpu.sums.devices[index], title_with_ranks(gpu, index));
    let (idle_ns, unseen_ns, total_ns) = (device.time.idle_ns, device.time.unseen_ns, device.time.total_ns());
    if unseen_ns == total_ns {
        return format!("{title} not seen: the window has no record of work on it");
    }
    let mut line = format!("{title} idle {}", whole_percent(idle_ns, total_ns));
    if unseen_ns > total_ns / MIN_IDLE_PARTS {
        line += &format!(" and not seen {}", whole_percent(unseen_ns, total_ns));
    }
    let places = places::idle(gpu, std::slice::from_ref(device));
    match places::leading_function(&places) {
        _ if idle_ns < total_ns / MIN_IDLE_PARTS => {}
        _ if device.queued_ns > idle_ns / 2 => line += &format!(", mostly with {QUEUED}"),
        Some((place, time_ns)) => {
            let how_much = if time_ns > idle_ns / 2 {
                "mostly".into()
            } else {
                format!("{} of that", whole_percent(time_ns, idle_ns))
            };
            let file = place.caller.file.map(file_name);
            let source =
                file.zip(place.caller.line).map(|(file, line)| format!(" ({}:{line})", fit(file, 30)));
            line += &format!(
                ", {how_much} while in `{}`{}",
                fit_symbol(place.caller.name, 40),
                source.unwrap_or_default()
            );
            line +=
                &place.region.map(|region| format!(", in region {}", fit(region, 30))).unwrap_or_default();
        }
        None => {}
    }
    line
}

/// Renders all sections but the headlines. `max_devices` is for the first table, and `max_rows` for the others.
pub fn render(window: &Window, max_devices: usize, max_rows: usize, style: Style) -> Vec<Vec<String>> {
    let Some(gpu) = &window.gpu else { return vec![render_figures(window)] };
    vec![
        [render_devices(gpu, max_devices, style), render_figures(window)].concat(),
        render_idle_time(gpu, max_rows, style),
        render_kernels(gpu, max_rows, style),
        render_copies(gpu, max_rows, style),
        render_calls(gpu, max_rows, style),
        render_waits(gpu, max_rows, style),
    ]
}

/// If there are too many devices, this shows the one that differs and the idlest.
fn render_devices(gpu: &Gpu, max_rows: usize, style: Style) -> Vec<String> {
    let devices = &gpu.sums.devices;
    let odd = outlier::find(devices).map(|outlier| outlier.device);
    let mut shown: Vec<usize> = (0..devices.len()).collect();
    shown.sort_by_key(|index| Reverse((Some(*index) == odd, devices[*index].time.idle_ns)));
    shown.truncate(max_rows);
    shown.sort_unstable();
    let has_ranks = devices.iter().any(|device| !device.ranks.is_empty());
    let mut rows =
        vec![layout::row(&["GPU", "rank", "compute", "comm.", "copies", "idle", "not seen", "device"])];
    for index in shown {
        let TracedDevice { time, ranks, device, .. } = &devices[index];
        let ranks = match ranks[..] {
            [] => "-".into(),
            [rank] => rank.to_string(),
            [first, ..] => format!("{first},…"),
        };
        let title = fit(gpu.title(index).trim_start_matches("GPU "), 14);
        let name_width = if has_ranks { 26 } else { 32 } - title.width().max(3);
        let mut row = vec![title, ranks];
        row.extend(time.parts_ns().map(|part_ns| percent(part_ns, time.total_ns())));
        row.push(fit(&device.name, name_width));
        rows.push(row);
    }
    if !has_ranks {
        for row in &mut rows {
            row.remove(1);
        }
    }
    match devices.len() {
        0 => Vec::new(),
        total => layout::titled_table(
            layout::top_title("GPU time", max_rows, total, style),
            if has_ranks { "<>>>>>><" } else { "<>>>>><" },
            rows,
            style,
        ),
    }
}

/// Renders one line for the traced devices, or for all of the job's nodes if it knows of none.
fn render_figures(window: &Window) -> Vec<String> {
    let traced = window.gpu.iter().flat_map(|gpu| &gpu.sums.devices);
    let traced: Vec<_> = traced.map(|device| (&device.host, device.device.address)).collect();
    let is_traced = |figures: &&GpuFigures| traced.contains(&(&figures.host, Some(figures.gpu.address)));
    let mut shown: Vec<&GpuFigures> = window.gpu_figures.iter().filter(is_traced).collect();
    if shown.is_empty() {
        shown = window.gpu_figures.iter().collect();
    }
    let Some(duration_ns) = window.duration_ns.filter(|_| !shown.is_empty()) else { return Vec::new() };
    let sum = |index: usize| {
        shown.iter().try_fold(0_u64, |sum, figures| Some(sum.saturating_add(figures.values()[index]?)))
    };
    let available_ns = duration_ns.saturating_mul(shown.len() as u64);
    let share = |time_ns: u64| whole_percent(time_ns.min(available_ns), available_ns);
    let facts = [
        sum(0).map(|busy_ns| format!("busy {}", share(busy_ns))),
        sum(1).map(|held| format!("{} held", bytes(held))),
        sum(2).map(|energy| {
            format!(
                "{:.0} J at {:.0} W",
                energy as f64 / 1e3,
                energy as f64 * 1e6 / duration_ns.max(1) as f64
            )
        }),
        sum(3).map(|throttled_ns| format!("throttled {}", share(throttled_ns))),
    ];
    let subject = match shown[..] {
        [only] => format!("GPU {}", only.number),
        _ => format!("{} GPUs", shown.len()),
    };
    layout::wrap(
        "  ",
        &format!("{subject}, all jobs: {}", facts.into_iter().flatten().collect::<Vec<_>>().join(", ")),
    )
}

/// Fits a place, as in `next_batch (train.py:31) > sleep [load]`.
pub fn fit_place(place: &Place<'_>, width: usize) -> String {
    let (caller, callee) = match place.operator.as_deref() {
        Some(name) if place.is_only_operator() => (FrameView { name, ..FrameView::default() }, place.call),
        operator => (place.caller, place.call.or(operator)),
    };
    let callee = callee.map(|name| format!(" > {}", fit_symbol(name, width / 2 - 3))).unwrap_or_default();
    let region = place
        .region
        .map(|path| format!(" [{}]", fit(path.rsplit('/').next().unwrap_or(path), width / 5)))
        .unwrap_or_default();
    let suffix = callee + &region;
    fit_frame_within(&caller, width - suffix.width()) + &suffix
}

fn render_idle_time(gpu: &Gpu, max_rows: usize, style: Style) -> Vec<String> {
    let devices = &gpu.sums.devices;
    let sum = |part: fn(&TracedDevice) -> u64| devices.iter().map(part).fold(0, u64::saturating_add);
    let (idle_ns, queued_ns) = (sum(|device| device.time.idle_ns), sum(|device| device.queued_ns));
    let places = places::idle(gpu, devices);
    let mut causes = vec![(queued_ns, "-", QUEUED.to_owned())];
    for PlaceTime { place, time_ns, .. } in places.iter().take(max_rows) {
        let state = if place.is_blocked {
            "blocked"
        } else if place.is_known() {
            "on CPU"
        } else {
            "-"
        };
        causes.push((*time_ns, state, fit_place(place, 52)));
    }
    causes.retain(|(time_ns, ..)| *time_ns > idle_ns / 200);
    causes.sort_by_key(|(time_ns, ..)| Reverse(*time_ns));
    if causes.is_empty() {
        return Vec::new();
    }
    let mut rows = vec![layout::row(&["idle", "share", "thread", "in"])];
    for (time_ns, state, text) in causes.into_iter().take(max_rows) {
        rows.push(vec![time(time_ns), whole_percent(time_ns, idle_ns), state.into(), text]);
    }
    let title =
        style.bold(if devices.len() == 1 { "Why the GPU was idle" } else { "Why the GPUs were idle" });
    layout::titled_table(
        format!("{title} (the launching thread; its shares are sampled)"),
        ">><<",
        rows,
        style,
    )
}

fn render_kernels(gpu: &Gpu, max_rows: usize, style: Style) -> Vec<String> {
    let kernels = &gpu.sums.kernels;
    if kernels.is_empty() {
        return Vec::new();
    }
    let total_ns = kernels.iter().map(|kernel| kernel.time_ns).fold(0, u64::saturating_add);
    let mut rows =
        vec![layout::row(&["time", "share", "calls", "kernel, and from where (stacks are sampled)"])];
    for kernel in kernels.iter().take(max_rows) {
        rows.push(vec![
            time(kernel.time_ns),
            percent(kernel.time_ns, total_ns),
            count(kernel.calls),
            fit_kernel(&kernel.name, 49),
        ]);
        let counters = kernel.counters.iter().take(MAX_COUNTERS_LINES);
        let counters = counters
            .map(|(name, (calls, sum))| format!("{} {} a call", fit(name, 28), number(sum / *calls as f64)));
        for note in describe_origin(gpu, kernel).into_iter().chain(counters) {
            rows.push(vec![String::new(), String::new(), String::new(), format!(" {note}")]);
        }
    }
    layout::titled_table(
        layout::top_title("Top kernels", max_rows, kernels.len(), style),
        ">>><",
        rows,
        style,
    )
}

/// Names the place and the region that have launched most of a kernel's time.
fn describe_origin(gpu: &Gpu, kernel: &KernelTotal) -> Option<String> {
    let (region, region_ns) = kernel.time_by_region.iter().max_by_key(|(_, time_ns)| **time_ns)?;
    let origin = places::launches(gpu, kernel).into_iter().next()?;
    // A region is named with a stack only if most of the time has both.
    let has_both =
        region_ns.saturating_add(origin.time_ns).saturating_sub(kernel.time_ns) > origin.time_ns / 2;
    let place = Place { region: region.as_deref().filter(|_| has_both), ..origin.place };
    let share = if origin.time_ns < kernel.time_ns - kernel.time_ns / 20 {
        format!("{} ", whole_percent(origin.time_ns, kernel.time_ns))
    } else {
        String::new()
    };
    Some(format!("{share}{}", fit_place(&place, 48 - share.len())))
}

fn transfer_rate(amount: u64, time_ns: u64) -> String {
    if amount == 0 || time_ns == 0 {
        "-".into()
    } else {
        format!("{}/s", bytes((amount as f64 * 1e9 / time_ns as f64) as u64))
    }
}

fn render_copies(gpu: &Gpu, max_rows: usize, style: Style) -> Vec<String> {
    let mut rows = vec![layout::row(&["time", "calls", "bytes", "rate", "kind"])];
    for copy in gpu.sums.copies.iter().take(max_rows) {
        let pageable = if copy.pageable_bytes > 0 {
            format!(", {} pageable", whole_percent(copy.pageable_bytes, copy.bytes))
        } else {
            String::new()
        };
        let kind = format!("{}{pageable}", copy.kind.name());
        rows.push(vec![
            time(copy.time_ns),
            count(copy.calls),
            bytes(copy.bytes),
            transfer_rate(copy.bytes, copy.time_ns),
            kind,
        ]);
    }
    if rows.len() == 1 {
        Vec::new()
    } else {
        layout::titled_table(
            layout::top_title("Copies", max_rows, gpu.sums.copies.len(), style),
            ">>>><",
            rows,
            style,
        )
    }
}

fn render_calls(gpu: &Gpu, max_rows: usize, style: Style) -> Vec<String> {
    let calls = &gpu.sums.calls;
    let mut rows = vec![layout::row(&["time", "calls", "mean", "function"])];
    for call in calls.iter().take(max_rows) {
        let mean = layout::or_dash(call.time_ns.checked_div(call.calls).map(time));
        rows.push(vec![time(call.time_ns), count(call.calls), mean, fit(&call.name, 44)]);
    }
    if calls.is_empty() {
        Vec::new()
    } else {
        layout::titled_table(
            layout::top_title("Runtime calls", max_rows, calls.len(), style),
            ">>><",
            rows,
            style,
        )
    }
}

fn render_waits(gpu: &Gpu, max_rows: usize, style: Style) -> Vec<String> {
    let waits = places::waits(gpu);
    let mut rows = vec![layout::row(&["time", "calls", "in"])];
    for wait in waits.iter().take(max_rows) {
        rows.push(vec![time(wait.time_ns), count(wait.calls), fit_place(&wait.place, 58)]);
        if wait.bytes > 0 {
            let copied = format!(" {} at {}", bytes(wait.bytes), transfer_rate(wait.bytes, wait.time_ns));
            rows.push(vec![String::new(), String::new(), copied]);
        }
    }
    let title = format!(
        "{} ({} sampled)",
        style.bold("Where the CPU waited for the GPU"),
        plural(gpu.sums.sampled_calls as usize, "call was", "calls were")
    );
    if waits.is_empty() { Vec::new() } else { layout::titled_table(title, ">><", rows, style) }
}

/// Renders how the host's side of the work has changed: why the devices were idle, the runtime's calls, and the waits.
pub fn render_host_changes(diff: &GpuDiff<'_>, max_rows: usize, style: Style) -> Vec<String> {
    let idle_causes = render_changes("Why the GPU was idle", &diff.idle_causes, max_rows, style, |cause| {
        cause.as_ref().map_or(QUEUED.into(), |place| fit_place(place, 52))
    });
    let calls = render_changes("Runtime calls", &diff.calls, max_rows, style, |name| fit(name, 28));
    let waits = render_changes("Where the CPU waited for the GPU", &diff.waits, max_rows, style, |place| {
        fit_place(place, 30)
    });
    let mut sections = Vec::new();
    for (mut section, note) in [
        (idle_causes, "  These are shares of the GPU's time, divided between places by samples."),
        (calls, "  These are shares of the window's length, summed over threads."),
        (waits, "  These are shares of the window's length, divided between places by samples."),
    ] {
        if !section.is_empty() {
            section.push(style.dim(note));
            sections.push(section);
        }
    }
    sections.join(&String::new())
}

fn render_changes<Subject>(
    title: &str,
    changes: &[TimeChange<Subject>],
    max_rows: usize,
    style: Style,
    describe: impl Fn(&Subject) -> String,
) -> Vec<String> {
    let changed =
        changes.partition_point(|change| (change.shares[1] - change.shares[0]).abs() >= MIN_SHARE_CHANGE);
    if changed == 0 {
        return Vec::new();
    }
    let has_calls = changes.iter().any(|change| change.calls != [0; 2]);
    let mut rows = vec![layout::row(if has_calls {
        &["points", "A", "B", "a call in A", "in B"]
    } else {
        &["points", "A", "B"]
    })];
    for change in &changes[..changed.min(max_rows)] {
        let mut row = share_cells(change.shares);
        if has_calls {
            row.extend(mean_cells(change));
        }
        row.push(describe(&change.subject));
        rows.push(row);
    }
    let title = layout::top_title(title, max_rows, changed, style);
    layout::titled_table(title, if has_calls { ">>>>><" } else { ">>><" }, rows, style)
}

/// Returns the change of a share in points, and the share in each window.
pub fn share_cells([a, b]: [f64; 2]) -> Vec<String> {
    vec![format!("{:+.1}", 100.0 * (b - a)), format!("{:.1}%", 100.0 * a), format!("{:.1}%", 100.0 * b)]
}

/// Returns the mean time of a call in each window.
pub fn mean_cells<Subject>(TimeChange { calls, time_ns, .. }: &TimeChange<Subject>) -> Vec<String> {
    [0, 1].map(|side| layout::or_dash(time_ns[side].checked_div(calls[side]).map(time))).into()
}
