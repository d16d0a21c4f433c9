//! The sections of a summary that show how long threads were off the CPU, and where they blocked.

use std::cmp::Reverse;

use perftap_common::metric::{GIL_WAIT_TIME, OFF_CPU};
use unicode_width::UnicodeWidthStr;

use super::layout::{self, fit};
use super::names::fit_frame_within;
use crate::analysis::waiting::calls::{self, CallTime, Relevance};
use crate::analysis::{self, FrameView, ProcessSummary, ThreadSummary, TimeKind, Window};
use crate::recording::filter::Filter;
use crate::support::terminal::Style;
use crate::support::units::{count, time};

/// A shorter time is not worth a line of its own.
const MIN_SHOWN_NS: u64 = 1_000_000;

struct OffCpuThread<'a> {
    thread: &'a ThreadSummary,
    rank: Option<u32>,
    blocked_ns: u64,
    /// The time in which the thread was runnable, but had no CPU.
    cpu_wait_ns: u64,
}

impl<'a> OffCpuThread<'a> {
    /// Returns `None` if the thread's off-CPU time was not measured.
    fn of(thread: &'a ThreadSummary, rank: Option<u32>) -> Option<Self> {
        let [blocked_ns, cpu_wait_ns] =
            OFF_CPU.map(|counter| analysis::counter_value(&thread.counters, counter));
        Some(Self { thread, rank, blocked_ns: blocked_ns?, cpu_wait_ns: cpu_wait_ns? })
    }
}

/// Renders the threads that were off the CPU for longest. Threads that have samples come first, since a
/// thread that never runs would otherwise always be at the top.
pub fn render_threads(window: &Window, max_rows: usize, filter: &Filter, style: Style) -> Vec<String> {
    let mut threads = Vec::new();
    for process in &window.processes {
        let selected = process.threads.iter().filter(|thread| is_selected(filter, process, thread));
        threads.extend(selected.filter_map(|thread| OffCpuThread::of(thread, process.rank)));
    }
    if threads.is_empty() {
        return Vec::new();
    }
    threads.sort_by_key(|OffCpuThread { thread, blocked_ns, cpu_wait_ns, .. }| {
        Reverse((thread.all_samples > 0, blocked_ns.saturating_add(*cpu_wait_ns)))
    });
    let mut title = style.bold("Off the CPU");
    if threads.len() > max_rows {
        title += &format!(" ({max_rows} of {} threads)", count(threads.len() as u64));
    }
    if filter.cpu.is_some() || filter.region.is_some() {
        title += " (on any CPU, in any region)";
    }
    let mut rows = vec![layout::row(&["tid", "name", "blocked", "waited for a CPU"])];
    let has_gil = analysis::counter_value(&window.counters, GIL_WAIT_TIME).is_some();
    rows[0].extend(has_gil.then(|| "blocked on the GIL".into()));
    for OffCpuThread { thread, rank, blocked_ns, cpu_wait_ns } in threads.into_iter().take(max_rows) {
        // The ids of threads on different hosts can be the same.
        let suffix = rank.map(|rank| format!(" (rank {rank})")).unwrap_or_default();
        let width = if has_gil { 20 } else { 24 };
        let name = fit(&analysis::thread_title([thread]), width - suffix.len().min(width / 2)) + &suffix;
        let mut row = vec![thread.tid.to_string(), name, time(blocked_ns), time(cpu_wait_ns)];
        let gil_ns = analysis::counter_value(&thread.counters, GIL_WAIT_TIME);
        row.extend(has_gil.then(|| layout::or_dash(gil_ns.map(time))));
        rows.push(row);
    }
    layout::titled_table(title, "><>>>", rows, style)
}

/// Returns whether the filter selects a thread. Its times are not divided by CPU or by region, so if the filter has
/// one of those, it selects the threads that have a sample there.
fn is_selected(filter: &Filter, process: &ProcessSummary, thread: &ThreadSummary) -> bool {
    if thread.samples > 0 {
        return true;
    }
    let is_named = |wanted: &str, id: u32, name: &str| wanted == name || wanted.trim().parse() == Ok(id);
    filter.cpu.is_none()
        && filter.region.is_none()
        && filter.rank.as_ref().is_none_or(|ranks| process.rank.is_some_and(|rank| ranks.contains(rank)))
        && filter.process.as_deref().is_none_or(|wanted| is_named(wanted, process.pid.0, &process.command))
        && filter.thread.as_deref().is_none_or(|wanted| is_named(wanted, thread.tid.0, &thread.name))
}

/// Renders the calls in which threads were blocked for longest, and then the time that has no stack.
pub fn render_stacks(window: &Window, max_rows: usize, style: Style) -> Vec<String> {
    let calls = calls::by_call(&window.blocked, window.duration_ns.unwrap_or(0));
    let (without_stack, calls): (Vec<_>, Vec<_>) = calls.into_iter().partition(CallTime::has_no_stack);
    let mut rows = vec![layout::row(&["blocked", "times", "in"])];
    for call in calls.iter().take(max_rows) {
        let suffix = if call.relevance == Relevance::Idle { " (idle)" } else { "" };
        rows.push(vec![
            time(call.amount.weight),
            count(call.amount.samples),
            fit_calls(&call.frames, 58 - suffix.len()) + suffix,
        ]);
    }
    let others = calls.get(max_rows..).unwrap_or_default();
    for (calls, text) in
        [(others, format!("({} more)", others.len())), (&without_stack, "(no stack was read)".into())]
    {
        let blocked_ns = calls.iter().map(|call| call.amount.weight).fold(0, u64::saturating_add);
        if blocked_ns >= MIN_SHOWN_NS {
            rows.push(vec![time(blocked_ns), "-".into(), text]);
        }
    }
    if rows.len() == 1 {
        Vec::new()
    } else {
        layout::titled_table(style.bold("Longest blocked"), ">><", rows, style)
    }
}

/// Renders where the wall time went. Main threads come first, because their time is what the job takes.
pub fn render_wall_time(window: &Window, max_rows: usize, style: Style) -> Vec<String> {
    if !matches!(window.time_kind(), Some(TimeKind::Wall { .. })) {
        return Vec::new();
    }
    let calls = calls::by_call(&window.profile, window.duration_ns.unwrap_or(0));
    let mut rows = vec![layout::row(&["time", "state", "thread", "in"])];
    for call in calls.iter().take(max_rows) {
        rows.push(vec![
            time(call.amount.weight),
            call.state().into(),
            fit(call.thread_name, 10),
            fit_calls(&call.frames, 48),
        ]);
    }
    layout::titled_table(
        layout::top_title("Wall time, main threads first", max_rows, calls.len(), style),
        "><<<",
        rows,
        style,
    )
}

/// Returns a line for the heading of a window whose threads were mostly off the CPU.
pub fn describe_mostly_blocked(window: &Window) -> Option<&'static str> {
    let duration_ns = window.duration_ns.filter(|duration_ns| *duration_ns >= MIN_SHOWN_NS)?;
    let ranks = window.ranks.as_ref().map_or(1, |ranks| ranks.each.len().max(1)) as u64;
    if window.is_per_cpu
        || window.time_view.is_some()
        // A job that feeds a GPU is expected to wait, and its summary says for what.
        || window.gpu.as_ref().is_some_and(|gpu| !gpu.sums.kernels.is_empty())
        || analysis::cpu_ns(&window.counters)? / ranks > duration_ns / 2
    {
        return None;
    }
    Some(if window.has_off_cpu_time() {
        "mostly off the CPU; `perftap report --wall` shows all of the time"
    } else {
        "mostly blocked or without a CPU; start with --off-cpu to see where"
    })
}

/// Fits frames, which are given innermost first, as in `main > read_input > read`. The middle ones give way first.
fn fit_calls(frames: &[FrameView<'_>], width: usize) -> String {
    let [innermost, callers @ ..] = frames else { return String::new() };
    let Some(outermost) = callers.last() else { return fit_frame_within(innermost, width) };
    let call = fit_frame_within(innermost, 2 * width / 5);
    let gap = if callers.len() > 1 { " > … > " } else { " > " };
    let mut names = vec![fit_frame_within(outermost, width - call.width() - gap.width())];
    for frame in callers.iter().rev().skip(1).filter(|frame| frame.is_named()) {
        let name = fit_frame_within(frame, width / 2);
        if names.join(" > ").width() + name.width() + call.width() + " >  > … > ".width() > width {
            break;
        }
        names.push(name);
    }
    if names.len() < callers.len() {
        names.push("…".into());
    }
    names.push(call);
    fit(&names.join(" > "), width)
}
