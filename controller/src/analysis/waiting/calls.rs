//! Sums a profile of time by where its threads were, for "Longest blocked" and for `--wall`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::libraries::is_system;
use super::site::{MAX_WRAPPERS, Site, is_wait_wrapper};
use crate::analysis::model::{Amount, FrameView, Function, Profile, ThreadRole, ThreadStack};

/// A call is shown for each of the next callers apart, if two of those have at least this part of its time.
const MIN_BRANCH_PARTS: u64 = 10;

/// A call with less than this part of the window's length comes last, whichever thread has made it.
const MIN_RELEVANT_PARTS: u64 = 20;

/// How much a wait says about why the job is slow, the most first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Relevance {
    MainThread,
    Working,
    Quiet,
    Idle,
}

/// The time that threads have spent in one place.
pub struct CallTime<'a> {
    /// A library's function if there is one, and then the callers that matter, innermost first.
    pub frames: Vec<FrameView<'a>>,
    pub is_waiting: bool,
    pub relevance: Relevance,
    /// The name of the threads with the most relevant part of the time.
    pub thread_name: &'a str,
    pub amount: Amount,
}

impl CallTime<'_> {
    pub fn has_no_stack(&self) -> bool {
        self.frames.first().is_some_and(|frame| frame.name == Function::NO_STACK)
    }

    /// Says in a word whether the threads were running, blocked, or waiting for a CPU.
    pub fn state(&self) -> &'static str {
        match self.frames.first() {
            Some(frame) if frame.name == Function::WAITING_FOR_CPU => "ready",
            _ if self.is_waiting => "blocked",
            _ => "on CPU",
        }
    }
}

/// The stacks of one call that have the same caller further out.
pub struct Branch<'a> {
    pub call: CallTime<'a>,
    pub next_caller: Option<FrameView<'a>>,
}

/// Returns the calls of working threads before those of idle ones, and then the longest first.
pub fn by_call(profile: &Profile, duration_ns: u64) -> Vec<CallTime<'_>> {
    let mut branches_by_call: BTreeMap<_, BTreeMap<_, CallTime<'_>>> = BTreeMap::new();
    for (stack, amount) in &profile.stacks {
        let Branch { call, next_caller } = describe(profile, stack, *amount);
        let key = (call.frames.clone(), call.is_waiting, call.relevance == Relevance::Idle);
        match branches_by_call.entry(key).or_default().entry(next_caller) {
            Entry::Occupied(mut entry) => join(entry.get_mut(), call),
            Entry::Vacant(entry) => _ = entry.insert(call),
        }
    }
    let mut calls: Vec<CallTime<'_>> = Vec::new();
    for branches in branches_by_call.into_values() {
        let total_ns = branches.values().map(|call| call.amount.weight).fold(0, u64::saturating_add);
        let is_heavy = |call: &CallTime<'_>| call.amount.weight >= total_ns / MIN_BRANCH_PARTS;
        let is_split = branches.values().filter(|call| is_heavy(call)).count() > 1;
        let mut rest: Option<CallTime<'_>> = None;
        for (next_caller, mut call) in branches {
            if is_split && is_heavy(&call) && next_caller.is_some() {
                call.frames.extend(next_caller);
                calls.push(call);
            } else if let Some(rest) = &mut rest {
                join(rest, call);
            } else {
                rest = Some(call);
            }
        }
        calls.extend(rest);
    }
    calls.sort_by_key(|call| {
        let is_brief = call.amount.weight < duration_ns / MIN_RELEVANT_PARTS;
        (
            call.relevance == Relevance::Idle,
            if is_brief { Relevance::Idle } else { call.relevance },
            Reverse(call.amount.weight),
        )
    });
    calls
}

fn join<'a>(sum: &mut CallTime<'a>, other: CallTime<'a>) {
    if (other.relevance, Reverse(other.amount.weight)) < (sum.relevance, Reverse(sum.amount.weight)) {
        (sum.relevance, sum.thread_name) = (other.relevance, other.thread_name);
    }
    sum.amount += other.amount;
}

/// Returns the call that one stack is in.
pub fn describe<'a>(profile: &'a Profile, stack: &ThreadStack, amount: Amount) -> Branch<'a> {
    let mut views = profile.tables.views(stack.node);
    let site = Site::of(&views);
    // A native function has too many lines to list apart, whereas a line of Python is what its author looks for.
    for view in views.iter_mut().filter(|view| !view.is_python) {
        (view.file, view.line) = (None, None);
    }
    let has_call = stack.is_waiting || site.parallel.is_some() || site.caller.is_none();
    let mut frames = Vec::from_iter(site.call_frame(&views).filter(|_| has_call));
    let mut callers = views[site.caller.unwrap_or(views.len())..].iter().filter(|view| !is_system(view));
    let mut next_caller = None;
    if let Some(caller) = callers.next() {
        frames.push(*caller);
        if stack.is_waiting && !caller.is_python {
            while frames.len() <= MAX_WRAPPERS
                && frames.last().is_some_and(is_wait_wrapper)
                && let Some(caller) = callers.next()
            {
                frames.push(*caller);
            }
            next_caller = callers.next().copied();
        }
    }
    let relevance = match stack.role {
        _ if stack.is_waiting && site.waits_for_child && stack.role != ThreadRole::Working => {
            Relevance::Quiet
        }
        ThreadRole::Main => Relevance::MainThread,
        ThreadRole::Working => Relevance::Working,
        ThreadRole::Quiet | ThreadRole::Helper if site.is_in_lock => Relevance::Working,
        ThreadRole::Helper if stack.is_waiting && site.is_idle => Relevance::Idle,
        ThreadRole::Quiet | ThreadRole::Helper => Relevance::Quiet,
    };
    let thread_name = &profile.tables.thread_names[stack.thread_name as usize];
    Branch {
        call: CallTime { frames, is_waiting: stack.is_waiting, relevance, thread_name, amount },
        next_caller,
    }
}
