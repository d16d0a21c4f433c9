//! Answers questions about a dump: which threads are alike, which rank differs, and which threads are deadlocked.

mod deadlocks;
mod groups;

pub use deadlocks::{ThreadIndex, find_deadlocks};
pub use groups::{Place, Places, RankGroup, ThreadGroup, find_places, group_ranks, group_threads};
