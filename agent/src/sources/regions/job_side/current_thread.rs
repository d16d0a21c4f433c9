//! Enters and leaves regions on the calling thread.
//!
//! While no agent wants anything, the *fast path* only changes the stack in the thread's buffer, which
//! takes a few instructions. Otherwise the *slow path* goes through the thread's [`RegionStack`].

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use super::buffer_cache::{self, BufferCache};
use super::stack::RegionStack;
use crate::runtime::{forks, panics};
use crate::sources::regions::shared::buffer::RegionBuffer;

thread_local! {
    /// This has no destructor, so that it can still be used while the thread ends.
    static STACK: RefCell<ManuallyDrop<Option<Box<RegionStack>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
    static EXIT_GUARD: ExitGuard = const { ExitGuard };
}

/// Ends a thread's open regions when the thread ends, and returns its stack to the pool.
struct ExitGuard;

impl Drop for ExitGuard {
    fn drop(&mut self) {
        with_stack(|stack| stack.leave_to(0));
        buffer_cache::release();
        if let Some(stack) = take_stack() {
            stack.return_to_pool();
        }
    }
}

fn take_stack() -> Option<Box<RegionStack>> {
    STACK.with(|stack| stack.try_borrow_mut().ok()?.take())
}

/// Runs `body` on the thread's stack, which is created at the first call. Returns `None` if the thread is
/// ending, or if this call has interrupted another.
fn with_stack<T>(body: impl FnOnce(&mut RegionStack) -> T) -> Option<T> {
    STACK.with(|cell| {
        let mut stored = cell.try_borrow_mut().ok()?;
        // The stack may replace its buffer, so the fast path must not find the old one.
        BufferCache::current().clear();
        panics::suppress_on_job_thread(|| {
            if stored.is_none() {
                // SAFETY: the hook takes no lock, and only writes to atomics and thread-locals.
                unsafe { forks::set_child_hook(&(reset_in_child as fn())) };
                EXIT_GUARD.try_with(|_| buffer_cache::claim()).ok()?;
                **stored = RegionStack::take_from_pool();
            }
            let stack = stored.as_mut()?;
            let outcome = body(stack);
            // SAFETY: the stack keeps its buffer mapped. It changes or leaves this thread only in this
            // function or after `buffer_cache::release`, and the fast path calls neither while it has the
            // buffer.
            unsafe { BufferCache::current().set(stack.buffer(), stack.calls_to_skip()) };
            Some(outcome)
        })
    })
}

/// Makes a forked child start outside every region. Its buffer is still its parent's, and is left alone.
fn reset_in_child() {
    buffer_cache::release_all();
    std::mem::forget(take_stack());
}

/// Opens a region, and returns a token for [`leave`].
#[inline(always)]
pub fn enter(name: &[u8]) -> u64 {
    #[cold]
    #[inline(never)]
    fn slow_path(name: &[u8]) -> u64 {
        if let Some(cache) = BufferCache::only_with_call()
            && let Some(buffer) = cache.idle_buffer()
        {
            return buffer.push(name);
        }
        with_stack(|stack| stack.enter(name)).unwrap_or(0)
    }
    if let Some(cache) = BufferCache::without_call()
        && let Some(buffer) = cache.idle_buffer()
    {
        return buffer.push(name);
    }
    slow_path(name)
}

/// Ends the token's region and all regions inside it, unless it has ended already.
#[inline(always)]
pub fn leave(token: u64) {
    leave_to(move |buffer| buffer.depth_of(token));
}

/// Ends the innermost region, if there is one.
#[cfg(feature = "preload")]
#[inline(always)]
pub fn leave_innermost() {
    leave_to(|buffer| buffer.depth().checked_sub(1));
}

/// Leaves as many regions open as `find_depth` returns, and does nothing if it returns `None`.
#[inline(always)]
fn leave_to(find_depth: impl Fn(&RegionBuffer) -> Option<usize>) {
    #[cold]
    #[inline(never)]
    fn slow_path(find_depth: impl Fn(&RegionBuffer) -> Option<usize>) {
        if let Some(cache) = BufferCache::only_with_call()
            && let Some(buffer) = cache.idle_buffer()
        {
            if let Some(depth) = find_depth(buffer) {
                buffer.truncate(depth);
            }
            return;
        }
        with_stack(|stack| {
            if let Some(depth) = find_depth(stack.buffer()) {
                stack.leave_to(depth);
            }
        });
    }
    if let Some(cache) = BufferCache::without_call()
        && let Some(buffer) = cache.idle_buffer()
    {
        if let Some(depth) = find_depth(buffer) {
            buffer.truncate(depth);
        }
        return;
    }
    slow_path(find_depth);
}

/// Does what [`leave`] does, and returns the names in the region's path, outermost first.
#[cfg(feature = "preload")]
pub(super) fn leave_and_return_path(token: u64) -> Option<Vec<Vec<u8>>> {
    with_stack(|stack| {
        let depth = stack.buffer().depth_of(token)?;
        let names = stack.buffer().open_names().take(depth + 1).collect();
        stack.leave_to(depth);
        Some(names)
    })?
}

/// Does what [`enter`] does, for a call that has been counted already.
#[cfg(feature = "preload")]
pub(super) fn reenter(name: &[u8]) -> u64 {
    with_stack(|stack| stack.push(name, false)).unwrap_or(0)
}

/// Brings the thread's stack up to date with its agent, if the thread has ever used a region.
pub(super) fn sync_with_agent() {
    if BufferCache::current().is_set() {
        with_stack(RegionStack::sync_with_agent);
    }
}

/// Returns the token of the innermost region, or 0 if none is open. This asks nothing of the agent.
#[cfg(feature = "preload")]
pub fn innermost_token() -> u64 {
    BufferCache::current().buffer().map_or(0, RegionBuffer::innermost_token)
}

/// Returns the names of the open regions, with slashes between them.
#[cfg(feature = "preload")]
pub fn path() -> Vec<u8> {
    let mut path = Vec::new();
    for name in BufferCache::current().buffer().into_iter().flat_map(RegionBuffer::open_names) {
        path.extend(name);
        path.push(b'/');
    }
    path.pop();
    path
}
