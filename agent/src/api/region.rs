//! Regions as a Rust program opens them.

use std::marker::PhantomData;

use crate::sources::regions::job_side::current_thread;

/// Opens a region on this thread, and returns a guard that ends it.
///
/// ```
/// for _ in 0..3 {
///     let _step = perftap_agent::region("step");
///     let _solve = perftap_agent::region("solve");
/// }
/// ```
///
/// A region is a named part of the program. Each window reports a tree of regions with their calls, wall
/// time and counters. While no window is open, a region makes no system call.
///
/// The program does not need to start an [`Agent`](crate::Agent) of its own. Regions also reach an agent
/// that `perftap run` or `perftap attach` has given to this process or to one of its ancestors.
#[inline]
pub fn region(name: &str) -> Region {
    Region { token: current_thread::enter(name.as_bytes()), thread: PhantomData }
}

/// An open region. Dropping it ends the region, and any regions inside it that are still open.
#[derive(Debug)]
#[must_use = "the region ends when this is dropped"]
pub struct Region {
    token: u64,
    /// This keeps the guard on the thread that opened the region.
    thread: PhantomData<*const ()>,
}

impl Drop for Region {
    #[inline]
    fn drop(&mut self) {
        current_thread::leave(self.token);
    }
}
