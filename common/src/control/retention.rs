//! `--keep`: a schedule's window is removed only once a newer one of the schedule has closed whole.

use std::path::Path;

use super::{MAX_KEPT, Schedule};
use crate::process;
use crate::recording::{WindowNumber, directory, numbering};

/// Windows that fail make the list longer than `--keep`, and the board has room for only so many.
/// Past this the oldest are left on disk for good.
const MAX_LISTED: usize = MAX_KEPT as usize + 1024;

/// What is to be removed if a schedule's new window closes whole. Whoever has ordered that window sees to it.
#[derive(Clone, Debug)]
pub struct Retention {
    pub window: WindowNumber,
    /// The schedule's earlier windows, oldest first.
    older: Vec<WindowNumber>,
    keep: usize,
    /// With other nodes, each judges and removes its own files, and knows nothing of the others'.
    host: Option<String>,
}

impl Schedule {
    /// Lists a new window as the schedule's. Returns `None` if all its windows are kept.
    pub(super) fn add_window(&mut self, output: &Path, window: WindowNumber) -> Option<Retention> {
        let keep = self.timing.keep? as usize;
        if let Ok(on_disk) = directory::windows(output) {
            self.kept.retain(|older| *older != window && on_disk.binary_search(older).is_ok());
        }
        self.kept.drain(..self.kept.len().saturating_sub(MAX_LISTED));
        let older = self.kept.clone();
        self.kept.push(window);
        Some(Retention { window, older, keep, host: self.clock.map(|_| process::host()) })
    }
}

impl Retention {
    /// For when every agent has closed the window. `has_failed` is whether any could not take part.
    pub fn apply(&self, output: &Path, has_failed: bool) {
        let host = self.host.as_deref();
        if directory::parts(output, self.window).is_ok_and(|parts| parts.is_empty()) {
            numbering::cancel(output, self.window);
        } else if !has_failed && directory::is_whole(output, self.window, host) {
            for window in expired(&self.older, self.keep, |window| directory::is_whole(output, window, host))
            {
                directory::remove(output, *window, host);
            }
        }
    }
}

/// Those of `older` that a whole window after them makes surplus.
fn expired(older: &[WindowNumber], keep: usize, is_whole: impl Fn(WindowNumber) -> bool) -> &[WindowNumber] {
    // Usually one takes the place of one, and no file has to be read.
    if older.len() <= keep {
        return &older[..usize::from(older.len() == keep).min(older.len())];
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

    /// `history` has a `+` for each whole window and a `-` for each other.
    fn removed(history: &str, keep: usize) -> usize {
        let older: Vec<WindowNumber> = (0..history.len() as u32).map(WindowNumber).collect();
        expired(&older, keep, |window| history.as_bytes()[window.0 as usize] == b'+').len()
    }

    #[test]
    fn failed_windows_displace_no_whole_one_and_go_in_their_turn() {
        assert_eq!(["", "++", "+++", "+++++"].map(|history| removed(history, 3)), [0, 0, 1, 3]);
        assert_eq!(["+++---", "++---+", "+---++", "-----"].map(|history| removed(history, 3)), [1, 1, 4, 0]);
        assert_eq!(["", "+", "+--"].map(|history| removed(history, 1)), [0, 1, 3]);
    }
}
