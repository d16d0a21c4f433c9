//! The sections of a summary that show how long threads were off the CPU, and where they blocked.

use std::cmp::Reverse;
use std::collections::HashMap;

use perftap_common::metric::OFF_CPU;

use super::layout::{self, fit};
use super::names::fit_name_and_file;
use crate::analysis::{self, Amount, Function, Profile, ThreadStack, ThreadSummary, Window};
use crate::support::terminal::Style;
use crate::support::units::{count, time};

/// A module whose name begins with one of these is a system library, and not the program's own code.
const SYSTEM_MODULE_PREFIXES: [&str; 5] = ["libc.", "libc-", "libpthread", "libstdc++", "[vdso]"];

struct OffCpuThread<'a> {
    thread: &'a ThreadSummary,
    blocked_ns: u64,
    /// The time in which the thread was runnable, but had no CPU.
    cpu_wait_ns: u64,
}

impl<'a> OffCpuThread<'a> {
    /// Returns `None` if the thread's off-CPU time was not measured.
    fn of(thread: &'a ThreadSummary) -> Option<Self> {
        let [blocked_ns, cpu_wait_ns] =
            OFF_CPU.map(|counter| analysis::counter_value(&thread.counters, counter));
        Some(Self { thread, blocked_ns: blocked_ns?, cpu_wait_ns: cpu_wait_ns? })
    }
}

/// Renders the threads that were off the CPU for longest. Threads that have samples come first, since a
/// thread that never runs would otherwise always be at the top.
pub fn render_threads(window: &Window, max_rows: usize, style: Style) -> Vec<String> {
    let all_threads = window.processes.iter().flat_map(|process| &process.threads);
    let mut threads: Vec<OffCpuThread<'_>> = all_threads.filter_map(OffCpuThread::of).collect();
    if threads.is_empty() {
        return Vec::new();
    }
    threads.sort_by_key(|OffCpuThread { thread, blocked_ns, cpu_wait_ns }| {
        Reverse((thread.all_samples > 0, blocked_ns.saturating_add(*cpu_wait_ns)))
    });
    let mut title = style.bold("Off the CPU");
    if threads.len() > max_rows {
        title += &format!(" ({max_rows} of {} threads)", count(threads.len() as u64));
    }
    let mut rows = vec![layout::row(&["tid", "name", "blocked", "waited for a CPU"])];
    for OffCpuThread { thread, blocked_ns, cpu_wait_ns } in threads.into_iter().take(max_rows) {
        let name = fit(&analysis::thread_title([thread]), 24);
        rows.push(vec![thread.tid.to_string(), name, time(blocked_ns), time(cpu_wait_ns)]);
    }
    layout::titled_table(title, "><>>", rows, style)
}

/// The two functions of a stack that best say where a thread blocked, as indexes into the function table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct BlockingCall {
    /// The innermost function of the program's own code.
    caller: Option<usize>,
    /// The function of a system library that it called.
    callee: Option<usize>,
}

impl BlockingCall {
    fn of(blocked: &Profile, stack: &ThreadStack) -> Self {
        let mut callee = None;
        for frame in blocked.tables.frames(stack.node) {
            let function = &blocked.tables.functions[frame.function];
            if function.is_in_kernel() {
                continue;
            }
            if !is_in_system_library(function) {
                return Self { caller: Some(frame.function), callee };
            }
            callee = Some(frame.function);
        }
        Self { caller: None, callee }
    }
}

fn is_in_system_library(function: &Function) -> bool {
    SYSTEM_MODULE_PREFIXES.iter().any(|prefix| function.module.starts_with(prefix))
}

/// Renders the calls in which threads were blocked for longest.
pub fn render_stacks(window: &Window, max_rows: usize, style: Style) -> Vec<String> {
    let blocked = &window.blocked;
    if blocked.stacks.is_empty() {
        return Vec::new();
    }
    let mut amounts: HashMap<BlockingCall, Amount> = HashMap::new();
    for (stack, amount) in &blocked.stacks {
        *amounts.entry(BlockingCall::of(blocked, stack)).or_default() += *amount;
    }
    let mut calls = Vec::from_iter(amounts);
    calls.sort_by_key(|(call, amount)| (Reverse(amount.weight), *call));
    let mut rows = vec![layout::row(&["blocked", "times", "in"])];
    for (call, amount) in calls.into_iter().take(max_rows) {
        let functions = [call.caller, call.callee].into_iter().flatten();
        // The system library's function comes last and has a short name, so it is the caller's that gives way.
        let mut names: Vec<String> = Vec::new();
        for function in functions.rev() {
            let width = names.first().map_or(54, |callee| 51_usize.saturating_sub(callee.len()).max(26));
            names.insert(0, fit_name_and_file(&blocked.tables.functions[function], width));
        }
        rows.push(vec![time(amount.weight), count(amount.samples), fit(&names.join(" > "), 54)]);
    }
    layout::titled_table(style.bold("Longest blocked"), ">><", rows, style)
}
