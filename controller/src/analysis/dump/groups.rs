//! Merges the threads of a dump that have like stacks, and the ranks that are in the same place.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::deadlocks::ThreadIndex;
use crate::analysis::model::{Awaited, Dump, DumpThread, FrameView, Function, ThreadState};
use crate::analysis::waiting::libraries::{is_interpreter, is_system};
use crate::analysis::waiting::site::Site;
use crate::recording::merge::IndexSet;

/// What is shown of a stack. Threads are alike if they have the same.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Place<'a> {
    pub call: Option<FrameView<'a>>,
    pub caller: Option<FrameView<'a>>,
    /// The function on whose behalf `caller` waits, if that is only a wrapper.
    pub outer_caller: Option<FrameView<'a>>,
    /// These are innermost first, each with whether the step to it was guessed.
    pub frames: Vec<(FrameView<'a>, bool)>,
    pub is_cut: bool,
    /// Whether the thread waits for other ranks or threads, even if it spins.
    pub is_in_parallel_wait: bool,
    pub is_in_lock: bool,
    pub looks_idle: bool,
}

/// The distinct places of a dump.
pub struct Places<'a> {
    pub all: IndexSet<Place<'a>>,
    /// The index of the place of each of the dump's stacks.
    by_stack: Vec<usize>,
}

impl<'a> Places<'a> {
    pub fn of(&self, thread: &DumpThread) -> &Place<'a> {
        &self.all[self.by_stack[thread.stack]]
    }
}

pub fn find_places(dump: &Dump) -> Places<'_> {
    let mut all = IndexSet::default();
    let by_stack = (0..dump.stacks.len()).map(|stack| all.insert_full(place_of(dump, stack)).0).collect();
    Places { all, by_stack }
}

fn place_of(dump: &Dump, stack: usize) -> Place<'_> {
    let views = dump.views(stack);
    let site = Site::of(&views);
    let has_python = views.iter().any(|view| view.is_python);
    // The frames that start a program or a thread are the same everywhere.
    let start_up = views.iter().position(|view| view.name.starts_with("__libc_start")).unwrap_or(views.len());
    let end = views[..start_up]
        .iter()
        .rposition(|view| !is_system(view))
        .map_or(views.len(), |last| last + 1)
        .max(site.first_shown);
    let (mut frames, mut is_guessed) = (Vec::new(), false);
    for (position, frame) in dump.frames_of(stack).enumerate().take(end).skip(site.first_shown) {
        let mut view = views[position];
        // Python's frames are not found by unwinding, so a guess concerns only the next native frame that is shown.
        is_guessed |= frame.is_guessed;
        let is_inside_gil = views[0].name == Function::WAITING_FOR_GIL && position > 0 && is_system(&view);
        if (has_python && is_interpreter(&view)) || is_inside_gil {
            continue;
        }
        if !view.is_python
            && site.caller.is_none_or(|caller| position < caller)
            && (is_system(&view) || site.parallel.is_some())
        {
            view = site.call_frame(&views).filter(|_| site.call == Some(position)).unwrap_or(FrameView {
                file: None,
                line: None,
                ..view
            });
        }
        frames.push((view, !view.is_python && std::mem::take(&mut is_guessed)));
    }
    Place {
        call: site.call_frame(&views),
        caller: site.caller.map(|caller| views[caller]),
        outer_caller: site.beyond_wrappers(&views),
        is_cut: !views.is_empty() && !dump.stacks[stack].is_whole,
        frames,
        is_in_parallel_wait: site.parallel.is_some(),
        is_in_lock: site.is_in_lock,
        looks_idle: site.is_idle,
    }
}

pub struct ThreadGroup<'a, 'b> {
    pub place: &'b Place<'a>,
    pub threads: Vec<&'a DumpThread>,
    pub is_idle: bool,
}

/// Returns the groups, those that say most first. Idle ones come last.
pub fn group_threads<'a, 'b>(
    dump: &'a Dump,
    places: &'b Places<'a>,
    index: &ThreadIndex<'_>,
) -> Vec<ThreadGroup<'a, 'b>> {
    // A main thread may only wait for the one that does its work, as Java's does.
    let main_threads = dump.threads.iter().filter(|thread| thread.is_main());
    let joined: HashSet<usize> = main_threads.filter_map(|thread| index.joined_by(thread)).collect();
    let mut by_place: IndexMap<_, Vec<&DumpThread>, RandomState> = IndexMap::default();
    for (position, thread) in dump.threads.iter().enumerate() {
        let leads = thread.is_main() || joined.contains(&position);
        let place = places.of(thread);
        // A thread that is stopped was blocked or running before, and its system call tells which.
        let is_waiting = thread.system_call.is_some() || place.is_in_parallel_wait;
        let is_idle = place.looks_idle && is_waiting && !leads && !thread.holds_gil;
        let state = (!place.is_in_parallel_wait).then_some(thread.state);
        by_place.entry((places.by_stack[thread.stack], state, is_idle)).or_default().push(thread);
    }
    let group = |((place, _, is_idle), threads): ((usize, _, bool), _)| ThreadGroup {
        place: &places.all[place],
        threads,
        is_idle,
    };
    let mut groups: Vec<ThreadGroup<'_, '_>> = by_place.into_iter().map(group).collect();
    groups.sort_by_cached_key(|group| {
        let has = |is_so: fn(&DumpThread) -> bool| group.threads.iter().any(|thread| is_so(thread));
        let is_launching = has(waits_for_child);
        let is_active =
            group.place.is_in_lock || has(|thread| thread.state == ThreadState::Running || thread.holds_gil);
        let idle_threads = if group.is_idle { group.threads.len() } else { 0 };
        let is_of_ranks = has(|thread| thread.rank.is_some());
        (
            group.is_idle,
            Reverse(idle_threads),
            group.place.frames.is_empty(),
            is_launching,
            !is_of_ranks,
            !is_active,
            !has(DumpThread::is_main),
        )
    });
    groups
}

fn waits_for_child(thread: &DumpThread) -> bool {
    matches!(thread.awaited, Some(Awaited::Child(_)))
}

/// Ranks that are in the same call from the same line, each as the thread that stands for it.
pub struct RankGroup<'a> {
    pub threads: Vec<&'a DumpThread>,
}

/// Returns the largest group first, and then the others from the smallest on. Of two equal groups, one that waits
/// for other ranks counts as the larger.
pub fn group_ranks<'a>(dump: &'a Dump, places: &Places<'a>, index: &ThreadIndex<'_>) -> Vec<RankGroup<'a>> {
    // A rank is where the main thread of its first process is, unless that only waits for a child or a thread.
    let mut by_rank: BTreeMap<u32, &DumpThread> = BTreeMap::new();
    for thread in dump.threads.iter().filter(|thread| thread.is_main()) {
        let Some(rank) = thread.rank else { continue };
        if by_rank.get(&rank).is_none_or(|known| waits_for_child(known)) {
            by_rank.insert(rank, index.joined_by(thread).map_or(thread, |joined| &dump.threads[joined]));
        }
    }
    let mut by_site: IndexMap<_, Vec<&DumpThread>, RandomState> = IndexMap::default();
    for thread in by_rank.into_values() {
        let place = places.of(thread);
        // Ranks that compute are in the same place if they are in the same function.
        let key = if thread.state == ThreadState::Running && !place.is_in_parallel_wait {
            (None, place.caller.map(|caller| FrameView { line: None, ..caller }), None, true)
        } else {
            (place.call, place.caller, place.outer_caller, false)
        };
        by_site.entry(key).or_default().push(thread);
    }
    let mut groups: Vec<RankGroup<'_>> = by_site.into_values().map(|threads| RankGroup { threads }).collect();
    groups.sort_by_key(|group| (group.threads.len(), places.of(group.threads[0]).is_in_parallel_wait));
    let last = groups.len().min(1);
    groups.rotate_right(last);
    groups
}
