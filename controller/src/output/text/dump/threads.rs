//! The words for threads of a dump: who they are, where they are, and what they wait for.

use std::collections::BTreeSet;

use indexmap::{IndexMap, IndexSet};
use perftap_common::cpus;

use crate::analysis::dump::{Place, ThreadIndex};
use crate::analysis::{Awaited, Dump, DumpThread, ThreadState};
use crate::output::text::layout::fit;
use crate::output::text::names::fit_frame;
use crate::support::units::{list_first, plural};

/// A list has at most this many names, ids or waits.
const MAX_LISTED: usize = 4;

/// Returns a text such as `MPI_Allreduce < exchange (solver.c:88)`.
pub fn describe_site(place: &Place<'_>, name_width: usize) -> String {
    let frames =
        Vec::from_iter(place.call.iter().chain(&place.caller).map(|frame| fit_frame(frame, name_width)));
    match &place.outer_caller {
        _ if frames.is_empty() => "code that was not read".into(),
        Some(outer) => format!("{} < … < {}", frames.join(" < "), fit_frame(outer, name_width)),
        None => frames.join(" < "),
    }
}

/// Returns a text such as `thread 41 "solver"`.
pub fn name_thread(thread: &DumpThread) -> String {
    format!("thread {} \"{}\"", thread.tid, fit(&thread.name, 32))
}

/// Returns a text such as `rank 3 on n2` or `ranks 0-2,5`, unless no thread is of a rank.
pub fn name_ranks(threads: &[&DumpThread]) -> Option<String> {
    let ranks: BTreeSet<u32> = threads.iter().filter_map(|thread| thread.rank).collect();
    let hosts: BTreeSet<&str> = threads.iter().map(|thread| &*thread.host).collect();
    let on_host =
        hosts.first().filter(|_| hosts.len() == 1).map(|host| format!(" on {host}")).unwrap_or_default();
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    (!ranks.is_empty()).then(|| format!("{noun} {}{on_host}", fit(&cpus::spell(&ranks), 48)))
}

/// Returns the heading of some threads that have like stacks.
pub fn describe_threads(threads: &[&DumpThread]) -> String {
    let who = match threads {
        [only] => name_thread(only),
        _ => format!(
            "{} {}",
            plural(threads.len(), "thread", "threads"),
            list(threads, |thread| format!("\"{}\"", thread.name))
        ),
    };
    let processes = name_ranks(threads)
        .unwrap_or_else(|| format!("pid {}", list(threads, |thread| thread.pid.to_string())));
    let states = list(threads, |thread| match (thread.state, &thread.system_call) {
        (ThreadState::Running, _) => "running".into(),
        (ThreadState::Blocked, None) => "blocked".into(),
        (ThreadState::Stopped, None) => "stopped".into(),
        (ThreadState::Blocked, Some(call)) => format!("blocked in {}", name_call(call)),
        (ThreadState::Stopped, Some(call)) => format!("stopped in {}", name_call(call)),
    });
    format!("{who} of {processes}: {states}")
}

fn name_call(call: &str) -> String {
    if call.parse::<u64>().is_ok() { format!("system call {call}") } else { call.into() }
}

fn list(threads: &[&DumpThread], describe: impl Fn(&DumpThread) -> String) -> String {
    let texts: IndexSet<String> = threads.iter().map(|thread| describe(thread)).collect();
    list_first(texts.iter(), MAX_LISTED)
}

/// Returns what a thread waits for, as in `a mutex that thread 42 "writer" holds`.
pub fn describe_awaited(dump: &Dump, index: &ThreadIndex<'_>, thread: &DumpThread) -> Option<String> {
    let other = index.awaited_by(thread).map(|other| name_thread(&dump.threads[other]));
    Some(match (thread.awaited.as_ref()?, other) {
        (Awaited::Descriptors(targets), _) => targets.join(" or "),
        (Awaited::Child(Some(pid)), _) => format!("its child {pid}"),
        (Awaited::Child(None), _) => "any child".into(),
        (Awaited::Mutex { holder: Some(tid) }, _) if *tid == thread.tid => {
            "a mutex that it holds itself".into()
        }
        (Awaited::Mutex { .. }, Some(holder)) => format!("a mutex that {holder} holds"),
        (Awaited::Mutex { .. }, None) => "a mutex that no thread of this dump holds".into(),
        (Awaited::Thread(tid), other) => {
            format!("the end of {}", other.unwrap_or_else(|| format!("thread {tid}")))
        }
        (Awaited::Gil, Some(holder)) => format!("the GIL, which {holder} holds"),
        (Awaited::Gil, None) => "the GIL".into(),
    })
}

/// Returns a line for each thing that some of the threads wait for or hold.
pub fn describe_waits(dump: &Dump, index: &ThreadIndex<'_>, threads: &[&DumpThread]) -> Vec<String> {
    let mut by_text: IndexMap<(&str, String), Vec<&DumpThread>> = IndexMap::new();
    for thread in threads {
        let waits = describe_awaited(dump, index, thread).map(|awaited| ("wait", format!("for {awaited}")));
        for text in waits.into_iter().chain(thread.holds_gil.then(|| ("hold", "the GIL".into()))) {
            by_text.entry(text).or_default().push(thread);
        }
    }
    let mut lines = Vec::new();
    for ((verb, object), subjects) in by_text.iter().take(MAX_LISTED) {
        lines.push(match subjects[..] {
            [_] if threads.len() == 1 => format!("{verb}s {object}"),
            [only] => format!("thread {} {verb}s {object}", only.tid),
            _ => format!("{} threads {verb} {object}", subjects.len()),
        });
    }
    if by_text.len() > MAX_LISTED {
        lines.push(format!("and {} more, which --json lists", by_text.len() - MAX_LISTED));
    }
    lines
}
