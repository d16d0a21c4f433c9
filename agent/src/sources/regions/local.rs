//! Each thread's lane, and the few instructions that a region takes while nobody measures.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;

use super::buffer::{ALONE, IDLE, Name, Sheet};
use super::shortcut::{self, Shortcut};
use super::stack::Lane;

/// Has the destructor, so that the lane can still be looked for while the thread ends.
struct Lease;

thread_local! {
    static LANE: RefCell<ManuallyDrop<Option<Box<Lane>>>> = const { RefCell::new(ManuallyDrop::new(None)) };
    static LEASE: Lease = const { Lease };
}

impl Drop for Lease {
    fn drop(&mut self) {
        with_lane(|lane| lane.leave_to(0));
        shortcut::release();
        take_lane().into_iter().for_each(Lane::give_back);
    }
}

fn take_lane() -> Option<Box<Lane>> {
    LANE.with(|lane| lane.try_borrow_mut().ok()?.take())
}

/// The sheet, unless the lane must know of what is done to it.
#[inline(always)]
fn unwatched(shortcut: &Shortcut) -> Option<&Sheet> {
    // SAFETY: the pointer is set only while this thread's lane keeps the sheet mapped.
    let sheet = unsafe { shortcut.sheet.load(Relaxed).as_ref() }?;
    match sheet.signal.load(Relaxed) {
        IDLE => {}
        ALONE => shortcut.respite.store(shortcut.respite.load(Relaxed).checked_sub(1)?, Relaxed),
        _ => return None,
    }
    Some(sheet)
}

/// `None` if the thread is ending, or this call has interrupted another.
fn with_lane<T>(body: impl FnOnce(&mut Lane) -> T) -> Option<T> {
    LANE.with(|held| {
        let mut held = held.try_borrow_mut().ok()?;
        shortcut::find().sheet.store(ptr::null_mut(), Relaxed);
        without_trace(|| {
            if held.is_none() {
                LEASE.try_with(|_| shortcut::claim()).ok()?;
                **held = Lane::borrow();
            }
            let lane = held.as_mut()?;
            let outcome = body(lane);
            let shortcut = shortcut::find();
            shortcut.sheet.store(ptr::from_ref(lane.sheet()).cast_mut(), Relaxed);
            shortcut.respite.store(lane.respite(), Relaxed);
            Some(outcome)
        })
    })
}

/// Leaves the job's thread neither a panic nor an errno.
pub(super) fn without_trace<T>(body: impl FnOnce() -> Option<T>) -> Option<T> {
    let errno = Errno::last_raw();
    let outcome = catch_unwind(AssertUnwindSafe(body));
    Errno::set_raw(errno);
    outcome.ok().flatten()
}

/// Returns a token for [`leave`].
#[inline(always)]
pub fn enter(name: impl Name) -> u64 {
    #[cold]
    #[inline(never)]
    fn slowly(name: impl Name) -> u64 {
        match shortcut::by_a_call().and_then(unwatched) {
            Some(sheet) => sheet.push(name),
            None => with_lane(|lane| lane.enter(name.bytes())).unwrap_or(0),
        }
    }
    match shortcut::at_hand().and_then(unwatched) {
        Some(sheet) => sheet.push(name),
        None => slowly(name),
    }
}

/// Ends the token's region and all inside it, unless it has ended.
#[inline(always)]
pub fn leave(token: u64) {
    leave_to(move |sheet| sheet.depth_of(token));
}

/// The same, and returns the names of the region and those around it, outermost first.
#[cfg(feature = "preload")]
pub(super) fn leave_with_path(token: u64) -> Option<Vec<Vec<u8>>> {
    let leave = |lane: &mut Lane| {
        let depth = lane.sheet().depth_of(token)?;
        let names = lane.sheet().names().take(depth + 1).collect();
        lane.leave_to(depth);
        Some(names)
    };
    with_lane(leave).flatten()
}

/// As [`enter`], for a call that has been counted already.
#[cfg(feature = "preload")]
pub(super) fn reenter(name: &[u8]) -> u64 {
    with_lane(|lane| lane.push(name, false)).unwrap_or(0)
}

/// Ends the innermost region, if there is one.
#[cfg(feature = "preload")]
#[inline(always)]
pub fn leave_innermost() {
    leave_to(|sheet| sheet.depth().checked_sub(1));
}

#[inline(always)]
fn leave_to(depth: impl Fn(&Sheet) -> Option<usize>) {
    #[cold]
    #[inline(never)]
    fn slowly(depth: impl Fn(&Sheet) -> Option<usize>) {
        match shortcut::by_a_call().and_then(unwatched) {
            Some(sheet) => _ = depth(sheet).map(|depth| sheet.truncate(depth)),
            None => _ = with_lane(|lane| depth(lane.sheet()).map(|depth| lane.leave_to(depth))),
        }
    }
    match shortcut::at_hand().and_then(unwatched) {
        Some(sheet) => _ = depth(sheet).map(|depth| sheet.truncate(depth)),
        None => slowly(depth),
    }
}

/// For when an agent has just come: this thread's open regions reach it now, and others' at their next call.
pub fn look_for_agent() {
    Lane::expect_agent();
    if !shortcut::find().sheet.load(Relaxed).is_null() {
        with_lane(Lane::catch_up);
    }
    #[cfg(feature = "preload")]
    super::coroutines::look_for_agent();
}

/// In a forked child, which begins outside every region. The sheet is still its parent's.
pub fn forget_parent() {
    shortcut::release_all();
    std::mem::forget(take_lane());
}
