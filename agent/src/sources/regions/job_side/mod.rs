//! What the job's threads do when they enter and leave regions.
//!
//! | module | job |
//! |---|---|
//! | [`current_thread`] | Enters and leaves regions on the calling thread's stack |
//! | `buffer_cache` | Finds that thread's buffer without a function call |
//! | `stack` | One region stack, which finds its agent and joins that agent's windows |
//! | [`nearest_agent`] | Reaches that agent's server |
//! | `totals` | Reads the counters and keeps a stack's totals during a window |
//! | `ranges` | Regions that need not nest, and that any thread may end |
//! | `coroutines` | Takes regions off a thread's stack, and puts them back |

mod buffer_cache;
#[cfg(feature = "preload")]
pub mod coroutines;
pub mod current_thread;
pub mod nearest_agent;
#[cfg(feature = "preload")]
pub mod ranges;
mod stack;
mod totals;

/// Connects to an agent that may just have started. The open regions of the calling thread reach it now,
/// and those of another thread when that thread next enters or leaves a region.
pub fn connect_to_agent() {
    stack::allow_search_now();
    current_thread::sync_with_agent();
    #[cfg(feature = "preload")]
    coroutines::sync_with_agent();
}
