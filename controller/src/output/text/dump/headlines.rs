//! The first lines of a dump, which say why the job is stuck.

use super::threads::{describe_awaited, describe_site, name_ranks, name_thread};
use crate::analysis::dump::{self, Place, Places, RankGroup, ThreadGroup, ThreadIndex};
use crate::analysis::{Awaited, Dump, DumpThread, FrameView, ThreadState};
use crate::support::terminal::printable;
use crate::support::units::count;

const MAX_DEADLOCKS: usize = 3;
const MAX_GROUPS: usize = 4;
const NAME_WIDTH: usize = 48;

/// Returns the lines, which are safe to print.
pub fn headlines(dump: &Dump) -> Vec<String> {
    describe(dump, &dump::find_places(dump), &ThreadIndex::new(dump))
}

/// Returns the same lines, for a caller that has the dump's places already.
pub(super) fn describe<'a>(dump: &'a Dump, places: &Places<'a>, index: &ThreadIndex<'_>) -> Vec<String> {
    let ranks = dump::group_ranks(dump, places, index);
    let has_ranks = ranks.iter().map(|group| group.threads.len()).sum::<usize>() > 1;
    let mut lines = if has_ranks { describe_ranks(&ranks, places) } else { Vec::new() };

    let deadlocks = dump::find_deadlocks(dump, index);
    for cycle in deadlocks.iter().take(MAX_DEADLOCKS) {
        let threads = Vec::from_iter(cycle.iter().map(|thread| &dump.threads[*thread]));
        let process = name_ranks(&threads).unwrap_or_else(|| format!("pid {}", threads[0].pid));
        lines.push(format!("deadlock in {process}:"));
        for thread in threads {
            let awaited = describe_awaited(dump, index, thread).unwrap_or_default();
            lines.push(format!(
                "  {} waits for {awaited}, in {}",
                name_thread(thread),
                describe_site(places.of(thread), NAME_WIDTH)
            ));
        }
    }
    if deadlocks.len() > MAX_DEADLOCKS {
        lines.push(format!("and {} more deadlocks, which --json lists", deadlocks.len() - MAX_DEADLOCKS));
    }
    if lines.is_empty() {
        lines.extend(describe_gil(dump, places, index));
        let groups = dump::group_threads(dump, places, index);
        let is_about_gil = |thread: &&DumpThread| thread.holds_gil || thread.awaited == Some(Awaited::Gil);
        let has_gil_line = !lines.is_empty();
        let is_told = |group: &&ThreadGroup<'_, '_>| has_gil_line && group.threads.iter().all(is_about_gil);
        for group in groups.iter().filter(|group| !group.is_idle && !is_told(group)).take(MAX_GROUPS) {
            let who = match group.threads[..] {
                [only] => name_thread(only),
                _ => format!("{} threads", count(group.threads.len() as u64)),
            };
            lines.push(describe_activity(&who, &group.threads, group.place));
        }
    }
    lines.iter().map(|line| printable(line)).collect()
}

fn describe_ranks(groups: &[RankGroup<'_>], places: &Places<'_>) -> Vec<String> {
    let mut lines = Vec::new();
    for (position, RankGroup { threads }) in groups.iter().take(1 + MAX_GROUPS).enumerate() {
        let mut place = places.of(threads[0]).clone();
        if threads
            .iter()
            .any(|thread| (places.of(thread).call, places.of(thread).caller) != (place.call, place.caller))
        {
            (place.call, place.outer_caller) = (None, None);
            place.caller = place.caller.map(|caller| FrameView { line: None, ..caller });
        }
        let names = name_ranks(threads).unwrap_or_default();
        lines.push(match (position, threads.len()) {
            (0, 1) => describe_activity(&names, threads, &place),
            (0, ranks) => describe_activity(&format!("{} ranks", count(ranks as u64)), threads, &place),
            (_, 1) => format!("{names} differs: {}", describe_site(&place, NAME_WIDTH)),
            _ => format!("{names} differ: {}", describe_site(&place, NAME_WIDTH)),
        });
    }
    if groups.len() > 1 + MAX_GROUPS {
        lines.push(format!("and other ranks are in {} more places", groups.len() - 1 - MAX_GROUPS));
    }
    // A rank that a signal has stopped may be in the very call that the others wait in.
    let stopped = Vec::from_iter(
        groups
            .iter()
            .flat_map(|group| &group.threads)
            .copied()
            .filter(|thread| thread.state == ThreadState::Stopped),
    );
    lines.extend(name_ranks(&stopped).map(|names| format!("stopped by a signal or a debugger: {names}")));
    lines
}

fn describe_activity(who: &str, threads: &[&DumpThread], place: &Place<'_>) -> String {
    let are_all = |state| threads.iter().all(|thread| thread.state == state);
    let [of_one, of_many] = if are_all(ThreadState::Stopped) {
        ["is stopped", "are stopped"]
    } else if are_all(ThreadState::Running) && !place.is_in_parallel_wait {
        ["runs", "run"]
    } else {
        ["waits", "wait"]
    };
    format!(
        "{who} {} in {}",
        if threads.len() == 1 { of_one } else { of_many },
        describe_site(place, NAME_WIDTH)
    )
}

/// Names the first thread that keeps others from the GIL.
fn describe_gil(dump: &Dump, places: &Places<'_>, index: &ThreadIndex<'_>) -> Option<String> {
    let waiters = dump.threads.iter().filter(|thread| thread.awaited == Some(Awaited::Gil));
    let holder = &dump.threads[waiters.clone().find_map(|thread| index.awaited_by(thread))?];
    let waiters = waiters.filter(|thread| thread.pid == holder.pid && thread.host == holder.host).count();
    let others = if waiters == 1 { "1 thread waits".into() } else { format!("{waiters} threads wait") };
    Some(format!(
        "{others} for the GIL, which {} holds in {}",
        name_thread(holder),
        describe_site(places.of(holder), NAME_WIDTH)
    ))
}
