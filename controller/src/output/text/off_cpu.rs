//! Where a window's threads were when they were not on a CPU.

use std::cmp::Reverse;
use std::collections::HashMap;

use perftap_common::metric::OFF_CPU;
use serde_json::{Value, json};

use super::terminal::{self, Style, fit};
use crate::analysis::{self, Amount, Window, hotness};
use crate::support::units::{count, time};

/// The `most` threads that were off their CPU the longest, those that waited for one first.
pub fn threads(window: &Window, most: usize, style: Style) -> Vec<String> {
    let times = |thread: &analysis::Thread| {
        Some([analysis::value(&thread.counters, OFF_CPU[0])?, analysis::value(&thread.counters, OFF_CPU[1])?])
    };
    let all = window.processes.iter().flat_map(|process| &process.threads);
    let mut threads: Vec<_> = all.filter_map(|thread| Some((thread, times(thread)?))).collect();
    if threads.is_empty() {
        return Vec::new();
    }
    threads.sort_by_key(|(thread, [blocked, ready])| {
        Reverse((thread.all_samples > 0, blocked.saturating_add(*ready)))
    });
    let some = if threads.len() > most {
        format!(" ({most} of {} threads)", count(threads.len() as u64))
    } else {
        String::new()
    };
    let rows = threads.iter().take(most).map(|(thread, [blocked, ready])| {
        vec![
            thread.tid.to_string(),
            fit(&analysis::thread_title([*thread]), 24),
            time(*blocked),
            time(*ready),
        ]
    });
    let heading = ["tid", "name", "blocked", "waited for a CPU"].map(String::from).into();
    [style.bold("Off the CPU") + &some]
        .into_iter()
        .chain(terminal::table("><>>", [heading].into_iter().chain(rows).collect(), style))
        .collect()
}

/// By the call that blocked, and the program's own function that led to it.
pub fn stacks(window: &Window, most: usize, style: Style) -> Vec<String> {
    let code = &window.blocked.code;
    let is_system = |function: &usize| {
        ["libc.", "libc-", "libpthread", "libstdc++", "[vdso]"]
            .iter()
            .any(|name| code.functions[*function].module.starts_with(name))
    };
    let mut places: HashMap<[Option<usize>; 2], Amount> = HashMap::new();
    for (site, amount) in &window.blocked.stacks {
        let user = || {
            code.frames(site.node)
                .map(|frame| frame.function)
                .filter(|function| !code.functions[*function].is_kernels())
        };
        *places
            .entry([user().find(|function| !is_system(function)), user().take_while(is_system).last()])
            .or_default() += *amount;
    }
    let mut places: Vec<_> = places.into_iter().collect();
    places.sort_by_key(|(functions, amount)| (Reverse(amount.weight), *functions));
    let row = |(functions, amount): &([Option<usize>; 2], Amount)| {
        let names: Vec<&str> =
            functions.iter().flatten().map(|function| &*code.functions[*function].name).collect();
        vec![time(amount.weight), count(amount.samples), fit(&names.join(" > "), 54)]
    };
    let heading = ["blocked", "times", "in"].map(String::from).into();
    let table = terminal::table(
        ">><",
        [heading].into_iter().chain(places.iter().take(most).map(row)).collect(),
        style,
    );
    if places.is_empty() {
        Vec::new()
    } else {
        [style.bold("Longest blocked")].into_iter().chain(table).collect()
    }
}

/// Every function that is on a stack that some thread blocked in.
pub fn json(window: &Window) -> Vec<Value> {
    let mut functions = hotness::of(&window.blocked);
    functions.sort_by_key(|hotness| Reverse(hotness.total.weight));
    let function = |hotness: &hotness::Hotness<'_>| json!({"name": hotness.function.name, "module": hotness.function.module, "times": hotness.total.samples, "blocked_ns": hotness.total.weight});
    functions.iter().map(function).collect()
}
