//! Feeds a plugin from a recording that is still being written, as `export --plugin --follow` does.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use perftap_common::control::Session;
use perftap_common::recording::{WindowNumber, directory};

use super::writers::{
    check_followable, has_closed, is_snapshot, load_unless_removed, may_have_files, pause_after_poll,
    sessions_recording_in,
};
use crate::analysis::Window;
use crate::output::export::plugin::{Plugin, WindowFeed};
use crate::recording::read::ReadOptions;

/// Follows one recording.
pub struct RecordFollower<'a> {
    recording: &'a Path,
    /// The plugin gets nothing more of the windows up to this one.
    last_finished: WindowNumber,
    /// The feed of the window that the plugin has had only a part of.
    open_feed: Option<WindowFeed>,
}

struct ListedWindow {
    number: WindowNumber,
    has_files: bool,
}

impl<'a> RecordFollower<'a> {
    /// Fails if `recording` has no window, and no live session records there.
    pub fn new(recording: &'a Path) -> Result<Self> {
        check_followable(recording)?;
        Ok(Self { recording, last_finished: WindowNumber(0), open_feed: None })
    }

    /// Feeds `plugin` until no live session records in the directory, or `is_interrupted` returns true.
    /// `on_finished` gets each window once the plugin has had all of it.
    pub fn run(
        &mut self,
        plugin: &mut Plugin,
        is_interrupted: impl Fn() -> bool,
        mut on_finished: impl FnMut(Window),
    ) -> Result<()> {
        loop {
            let began = Instant::now();
            let must_end = is_interrupted();
            // The windows are listed before the sessions are read. Then the sessions know of each window
            // that has files, and a window that they have closed is read whole.
            let windows = self.list_unfinished();
            let sessions = sessions_recording_in(self.recording);
            if sessions.is_empty() || must_end {
                return self.feed(plugin, self.list_unfinished(), &[], &mut on_finished);
            }
            self.feed(plugin, windows, &sessions, &mut on_finished)?;
            pause_after_poll(began, &is_interrupted);
        }
    }

    /// Gives the plugin what is new in `windows`, up to the first one that `writers` may still write to.
    fn feed(
        &mut self,
        plugin: &mut Plugin,
        windows: Vec<ListedWindow>,
        writers: &[Session],
        on_finished: &mut impl FnMut(Window),
    ) -> Result<()> {
        let options = ReadOptions { keeps_timeline: true, ..ReadOptions::default() };
        for ListedWindow { number, has_files } in windows {
            let is_closed =
                |is_complete| writers.iter().all(|session| has_closed(session, number, is_complete));
            let window =
                if has_files { load_unless_removed(self.recording, number, &options)? } else { None };
            let Some(window) = window else {
                if is_closed(false) {
                    continue;
                }
                // The window's agents may be about to write their files.
                break;
            };
            if let Some(stale) = self.open_feed.take_if(|feed| !feed.belongs_to(&window)) {
                stale.abort(plugin)?;
            }
            let is_finished = is_closed(window.is_complete);
            // A feed begins with the window's start. The agents of a snapshot all write at once, and any
            // of them may have the earliest start, so that is known only once all have finished.
            if !is_finished && (window.start_unix_ns.is_none() || is_snapshot(writers, number)) {
                return Ok(());
            }
            let mut feed = match self.open_feed.take() {
                Some(feed) => feed,
                None => WindowFeed::begin(plugin, &window)?,
            };
            if !is_finished {
                feed.advance(plugin, &window)?;
                self.last_finished = WindowNumber(number.0 - 1);
                self.open_feed = Some(feed);
                return Ok(());
            }
            feed.end(plugin, &window)?;
            self.last_finished = number;
            on_finished(window);
        }
        // A feed that is still open here belongs to a window that has been removed.
        if let Some(stale) = self.open_feed.take() {
            stale.abort(plugin)?;
        }
        Ok(())
    }

    fn list_unfinished(&self) -> Vec<ListedWindow> {
        let numbers = directory::windows(self.recording).unwrap_or_default().into_iter();
        numbers
            .filter(|number| *number > self.last_finished)
            .map(|number| ListedWindow { number, has_files: may_have_files(self.recording, number) })
            .collect()
    }
}
