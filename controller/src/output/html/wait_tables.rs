//! The page's tables of time off the CPU: which threads waited, and in which calls.

use std::cmp::Reverse;

use foldhash::HashMap;
use perftap_common::metric::{GIL_WAIT_TIME, OFF_CPU};

use super::steps::{ByStep, Steps};
use super::table::{Column, Format, Row, Table};
use super::timed_profile::TimedProfile;
use crate::analysis::stack_sums::StackAmount;
use crate::analysis::waiting::calls::{self, Branch, CallTime, Relevance};
use crate::analysis::{self, Function, Window};
use crate::output::text::names::fit_frame;

const FRAME_WIDTH: usize = 50;

/// Ranks the calls that threads were blocked in, as the text report's "Longest blocked" does.
pub fn longest_blocked(window: &Window, blocked: &TimedProfile<'_>) -> Table {
    let rows = time_calls(window, blocked).into_iter().map(|(call, time)| {
        let times = (!call.has_no_stack()).then(|| ByStep::untimed(call.amount.samples));
        Row { texts: vec![describe_call(&call)], amounts: vec![Some(time), times], ..Row::default() }
    });
    Table {
        id: "waits",
        title: "Longest blocked".into(),
        headings: &["in"],
        columns: vec![Column::timed("blocked", Format::Time), Column::untimed("times", Format::Count)],
        rows: rows.collect(),
        ..Table::default()
    }
}

/// Ranks the calls of a profile of wall time.
pub fn wall_time(window: &Window, wall: &TimedProfile<'_>) -> Table {
    let rows = time_calls(window, wall).into_iter().map(|(call, time)| {
        let texts = vec![describe_call(&call), call.state().into(), call.thread_name.into()];
        Row { texts, amounts: vec![Some(time)], ..Row::default() }
    });
    Table {
        id: "wall",
        title: "Wall time".into(),
        headings: &["in", "state", "thread"],
        columns: vec![Column::timed("time", Format::Time)],
        rows: rows.collect(),
        ..Table::default()
    }
}

/// Returns the calls in the order of the text report, each with the time of the stacks that it sums.
fn time_calls<'a>(window: &Window, timed: &TimedProfile<'a>) -> Vec<(CallTime<'a>, ByStep)> {
    let all_calls = calls::by_call(timed.profile, window.duration_ns.unwrap_or(0));
    let key_of =
        |call: &CallTime<'a>| (call.frames.clone(), call.is_waiting, call.relevance == Relevance::Idle);
    let mut times: HashMap<_, ByStep> =
        all_calls.iter().map(|call| (key_of(call), ByStep::default())).collect();
    for ((stack, amount), (_, time)) in timed.profile.stacks.iter().zip(&timed.by_step.stacks) {
        let Branch { call, next_caller } = calls::describe(timed.profile, stack, *amount);
        // A call that is listed apart for some of its callers has the caller as one more frame.
        let mut key = key_of(&call);
        key.0.extend(next_caller);
        if !times.contains_key(&key) {
            key = key_of(&call);
        }
        times.entry(key).or_default().add_all(time);
    }
    let with_time = |call: CallTime<'a>| {
        let time = times[&key_of(&call)].scaled_to(call.amount.weight);
        (call, time)
    };
    all_calls.into_iter().map(with_time).collect()
}

/// Returns a text such as `main > read_input > read`.
fn describe_call(call: &CallTime<'_>) -> String {
    if call.has_no_stack() {
        return "(no stack was read)".into();
    }
    let names: Vec<String> = call.frames.iter().rev().map(|frame| fit_frame(frame, FRAME_WIDTH)).collect();
    names.join(" > ") + if call.relevance == Relevance::Idle { " (idle)" } else { "" }
}

/// Lists how long each thread was off the CPU. Threads that have samples come first, as in the text report.
pub fn off_cpu_threads(window: &Window, steps: Steps) -> Table {
    let times = time_blocked_threads(window, steps);
    let has_gil = analysis::counter_value(&window.counters, GIL_WAIT_TIME).is_some();
    let (mut rows, mut is_timed) = (Vec::new(), true);
    for process in &window.processes {
        for thread in &process.threads {
            let value_of = |name| analysis::counter_value(&thread.counters, name);
            let [Some(blocked_ns), Some(ready_ns)] = OFF_CPU.map(value_of) else { continue };
            // A thread that the filter has left out has no samples and no waits.
            let time = times.get(&(&*process.host, thread.tid.0));
            if time.is_none() && thread.samples == 0 && window.filter.is_some() {
                continue;
            }
            is_timed &= time.is_some() || blocked_ns == 0;
            let blocked = time.map_or_else(|| ByStep::untimed(blocked_ns), |time| time.scaled_to(blocked_ns));
            let mut amounts = vec![Some(blocked), Some(ByStep::untimed(ready_ns))];
            amounts.extend(has_gil.then(|| value_of(GIL_WAIT_TIME).map(ByStep::untimed)));
            let texts = vec![analysis::thread_title([thread]), process.title(), thread.tid.to_string()];
            let order = Reverse((thread.all_samples > 0, blocked_ns.saturating_add(ready_ns)));
            rows.push((order, Row { texts, amounts, ..Row::default() }));
        }
    }
    rows.sort_by_key(|(order, _)| *order);
    let mut columns = vec![
        Column { heading: "blocked", format: Format::Time, is_timed },
        Column::untimed("waited for a CPU", Format::Time),
    ];
    columns.extend(has_gil.then_some(Column::untimed("blocked on the GIL", Format::Time)));
    Table {
        id: "off-cpu",
        title: "Off the CPU".into(),
        headings: &["thread", "process", "tid"],
        columns,
        rows: rows.into_iter().map(|(_, row)| row).collect(),
        ..Table::default()
    }
}

/// Returns when each thread that has waits was blocked, by its host and its tid.
fn time_blocked_threads(window: &Window, steps: Steps) -> HashMap<(&str, u32), ByStep> {
    let tables = &window.blocked.tables;
    let mut times: HashMap<_, ByStep> = HashMap::default();
    for timeline in &window.timelines {
        for wait in &timeline.waits {
            let time =
                times.entry((&*timeline.host, timeline.threads[wait.thread as usize].1.0)).or_default();
            if tables.innermost_function(wait.stack.node).name != Function::WAITING_FOR_CPU {
                let between_ns = steps.elapsed_range_ns(timeline.start_unix_ns, &wait.between_ns);
                time.add_all(&steps.spread(wait.waited_ns, between_ns));
            }
        }
    }
    times
}
