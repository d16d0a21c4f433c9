//! Decides which windows `--keep` removes.
//!
//! A schedule's window is removed only after a newer window of the same schedule has closed *whole*,
//! which means that every agent has written its file to the end.

use std::path::Path;

use super::medium::{Hosts, WindowStore};
use super::schedule::Schedule;
use crate::control::limits::MAX_KEPT;
use crate::recording::WindowNumber;

/// Windows that fail make a schedule's list longer than `--keep`, and the board has limited room.
/// Past this length the oldest windows are forgotten, and so stay on disk.
const MAX_LISTED: usize = MAX_KEPT as usize + 1024;

/// With a `--keep` of at most this, the kept windows are checked before every removal. With a larger one
/// that would take too long, so they are trusted while each new window replaces exactly one old one.
const MAX_ALWAYS_CHECKED: usize = 4;

/// The removal that is due when a schedule's new window has closed. The process that has ordered the
/// window holds this until then, and passes it to `Board::apply_retention`.
#[derive(Clone, Debug)]
pub struct Retention {
    /// The new window.
    pub window: WindowNumber,
    /// The schedule's earlier windows, oldest first.
    older: Vec<WindowNumber>,
    keep: usize,
    /// Whether the windows of `older` are known to be whole without being read.
    is_older_whole: bool,
    /// In a job on several nodes, each node judges and removes only its own files.
    hosts: Hosts,
}

impl Retention {
    /// Adds `window` to the schedule's list. Returns `None` if the schedule keeps all its windows.
    pub(super) fn add_window(
        schedule: &mut Schedule,
        store: &impl WindowStore,
        output: &Path,
        window: WindowNumber,
    ) -> Option<Self> {
        let keep = schedule.timing.keep? as usize;
        let oldest = schedule.kept.first().copied();
        if let Ok(on_disk) = store.list_windows(output) {
            schedule.kept.retain(|older| *older != window && on_disk.binary_search(older).is_ok());
        }
        // A removal leaves `keep` whole windows. So if the oldest has gone and only so many are left, all
        // of them are whole. Before the first removal, failed windows may be among as many as that.
        let is_older_whole = keep > MAX_ALWAYS_CHECKED
            && schedule.kept.len() == keep
            && schedule.kept.first().copied() != oldest;
        schedule.kept.drain(..schedule.kept.len().saturating_sub(MAX_LISTED));
        let older = schedule.kept.clone();
        schedule.kept.push(window);
        let hosts = if schedule.clock.is_some() { Hosts::This } else { Hosts::All };
        Some(Self { window, older, keep, is_older_whole, hosts })
    }

    /// Removes the windows that the new one replaces if that is whole, and the new one if it is empty.
    pub(super) fn apply(&self, store: &impl WindowStore, output: &Path, has_failed: bool) {
        let is_whole = |window| store.is_window_whole(output, window, self.hosts);
        if store.is_window_empty(output, self.window) {
            store.cancel_window(output, self.window);
        } else if !has_failed && is_whole(self.window) {
            for window in expired(&self.older, self.keep, |window| self.is_older_whole || is_whole(window)) {
                store.remove_window(output, *window, self.hosts);
            }
        }
    }
}

/// Returns the windows of `older` that are no longer needed once a whole window follows them.
fn expired(older: &[WindowNumber], keep: usize, is_whole: impl Fn(WindowNumber) -> bool) -> &[WindowNumber] {
    if older.len() < keep {
        return &[];
    }
    let (mut first_kept, mut whole) = (older.len(), 1);
    while whole < keep && first_kept > 0 {
        first_kept -= 1;
        whole += usize::from(is_whole(older[first_kept]));
    }
    &older[..first_kept]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how many windows are removed. `history` has a `+` for each whole window and a `-` for each other.
    fn removed(history: &str, keep: usize) -> usize {
        let older: Vec<WindowNumber> = (0..history.len() as u32).map(WindowNumber).collect();
        expired(&older, keep, |window| history.as_bytes()[window.0 as usize] == b'+').len()
    }

    #[test]
    fn failed_windows_displace_no_whole_one_and_go_in_their_turn() {
        assert_eq!(["", "++", "+++", "+++++"].map(|history| removed(history, 3)), [0, 0, 1, 3]);
        assert_eq!(["+++---", "++---+", "+---++", "-----"].map(|history| removed(history, 3)), [1, 1, 4, 0]);
        assert_eq!(["", "+", "+--"].map(|history| removed(history, 1)), [0, 1, 3]);
        assert_eq!(["+--", "++-", "-++"].map(|history| removed(history, 3)), [0, 0, 1]);
    }
}
