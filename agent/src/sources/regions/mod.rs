//! Named parts of a program.
//!
//! A thread keeps its open regions on a [`sheet`] of memory that it shares with its agent, which
//! may be in another process. In a window it also tallies there what each region has used. So a
//! thread never writes a file, and what it has tallied outlives any way that it may end.
//!
//! | side | module | job |
//! |---|---|---|
//! | job | `local`, `shortcut`, `ranges` | Each thread's lane; lanes for ranges that any thread may end |
//! | job | `lane`, `tally` | Finds the agent and follows its windows; reads the counters at each edge |
//! | job | `coroutines` | Takes regions off a thread's stack, and puts them back |
//! | both | `suspensions` | The table of those regions |
//! | both | `sheet`, `mapped`, `wire` | The shared memory, and the socket over which it and the counters are handed out |
//! | agent | `desk` | Answers on that socket, from the moment that some thread asks |
//! | agent | `survey`, `gauges`, `tracks`, `spans` | One window's tree; its counters; the region of each sample; single calls |

pub mod aggregator;
pub mod buffer;
#[cfg(feature = "preload")]
pub mod coroutines;
pub mod local;
mod mapped;
#[cfg(feature = "preload")]
pub mod ranges;
pub mod server;
mod shortcut;
mod spans;
pub mod stack;
mod suspensions;
pub mod thread_counters;
pub mod totals;
mod tracks;
mod wire;

use std::marker::PhantomData;

#[cfg(feature = "preload")]
pub use buffer::{MAX_NAME_BYTES, Name};
pub use local::{forget_parent, look_for_agent};

/// Opens a region on this thread, which lasts as long as the guard.
///
/// ```
/// for _ in 0..3 {
///     let _step = perftap_agent::region("step");
///     let _solve = perftap_agent::region("solve");
/// }
/// ```
///
/// Each window reports a tree of regions with their calls, wall time and counters. While none is
/// open a region makes no system call. It needs no [`Agent`](crate::api::agent::Agent) of the program's own:
/// one that `perftap run` or `perftap attach` has given this process, or one above it, will do.
#[inline]
pub fn region(name: &str) -> Region {
    Region { token: local::enter(name.as_bytes()), thread: PhantomData }
}

/// An open region. Dropping it ends the region, and any inside it that are still open.
#[derive(Debug)]
#[must_use = "the region ends when this is dropped"]
pub struct Region {
    token: u64,
    thread: PhantomData<*const ()>,
}

impl Drop for Region {
    #[inline]
    fn drop(&mut self) {
        local::leave(self.token);
    }
}
