//! Each thread's lane, and the few instructions that a region takes while nobody measures.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;

use super::lane::Lane;
use super::sheet::{ALONE, IDLE, Sheet};

struct Local {
    /// The lane's sheet, or null while the lane is absent or in use.
    sheet: Cell<*const Sheet>,
    /// How many more calls pass before a lane with no agent looks at the clock.
    respite: Cell<u32>,
    lane: RefCell<ManuallyDrop<Option<Box<Lane>>>>,
}

/// Has the destructor, so that [`Local`] needs no check of whether it is still there.
struct Lease;

thread_local! {
    static LOCAL: Local = const {
        Local { sheet: Cell::new(ptr::null()), respite: Cell::new(0), lane: RefCell::new(ManuallyDrop::new(None)) }
    };
    static LEASE: Lease = const { Lease };
}

impl Drop for Lease {
    fn drop(&mut self) {
        with_lane(|lane| lane.leave_to(0));
        LOCAL.with(|local| {
            local.sheet.set(ptr::null());
            local.lane.try_borrow_mut().ok().and_then(|mut lane| lane.take()).map(Lane::give_back)
        });
    }
}

/// Runs `body` on the sheet, unless the lane must know.
#[inline]
fn if_unwatched<T>(body: impl FnOnce(&Sheet) -> T) -> Option<T> {
    LOCAL.with(|local| {
        // SAFETY: the pointer is set only while this thread's lane keeps the sheet mapped.
        let sheet = unsafe { local.sheet.get().as_ref() }?;
        match sheet.signal.load(Relaxed) {
            IDLE => {}
            ALONE => local.respite.set(local.respite.get().checked_sub(1)?),
            _ => return None,
        }
        Some(body(sheet))
    })
}

/// `None` if the thread is ending, or this call has interrupted another.
#[cold]
fn with_lane<T>(body: impl FnOnce(&mut Lane) -> T) -> Option<T> {
    LOCAL.with(|local| {
        let mut held = local.lane.try_borrow_mut().ok()?;
        local.sheet.set(ptr::null());
        without_trace(|| {
            if held.is_none() {
                LEASE.try_with(|_| ()).ok()?;
                **held = Lane::borrow();
            }
            let lane = held.as_mut()?;
            let outcome = body(lane);
            local.sheet.set(lane.sheet());
            local.respite.set(lane.respite());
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
#[inline]
pub fn enter(name: &[u8]) -> u64 {
    if_unwatched(|sheet| sheet.push(name)).or_else(|| with_lane(|lane| lane.enter(name))).unwrap_or(0)
}

/// Ends the token's region and all inside it, unless it has ended.
#[inline]
pub fn leave(token: u64) {
    leave_to(|sheet| sheet.depth_of(token));
}

/// Ends the innermost region, if there is one.
#[cfg(feature = "preload")]
#[inline]
pub fn leave_innermost() {
    leave_to(|sheet| sheet.depth().checked_sub(1));
}

#[inline]
fn leave_to(depth: impl Fn(&Sheet) -> Option<usize>) {
    if if_unwatched(|sheet| depth(sheet).map(|depth| sheet.truncate(depth))).is_none() {
        with_lane(|lane| depth(lane.sheet()).map(|depth| lane.leave_to(depth)));
    }
}

/// For when an agent has just come: this thread's open regions reach it now, and others' at their next call.
pub fn look_for_agent() {
    Lane::expect_agent();
    if LOCAL.with(|local| !local.sheet.get().is_null()) {
        with_lane(Lane::catch_up);
    }
}

/// In a forked child, which begins outside every region. The sheet is still its parent's.
pub fn forget_parent() {
    LOCAL.with(|local| {
        local.sheet.set(ptr::null());
        std::mem::forget(local.lane.try_borrow_mut().ok().and_then(|mut lane| lane.take()));
    });
}
