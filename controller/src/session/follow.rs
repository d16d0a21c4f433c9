//! Feeds a plugin from a recording that is still being written, as `export --follow` does.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use perftap_common::control::{Member, Session};
use perftap_common::recording::{WindowNumber, directory};

use crate::analysis::Window;
use crate::load;
use crate::output::export::plugin::{Plugin, WindowFeed};
use crate::recording::read::ReadOptions;
use crate::recording::select::select_windows;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Each poll reads an open window from its beginning. The pause after a poll is at least this many times
/// as long as the poll took, which bounds the share of a CPU that following takes.
const PAUSE_FACTOR: u32 = 3;

/// Follows one recording.
pub struct Follower<'a> {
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

impl<'a> Follower<'a> {
    /// Fails if `recording` has no window, and no live session records there.
    pub fn new(recording: &'a Path) -> Result<Self> {
        if sessions_recording_in(recording).is_empty() {
            select_windows(recording, None)?;
        }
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
            let next_poll = Instant::now() + began.elapsed() * PAUSE_FACTOR;
            std::thread::sleep(POLL_INTERVAL);
            while Instant::now() < next_poll && !is_interrupted() {
                std::thread::sleep(POLL_INTERVAL);
            }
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
        for ListedWindow { number, has_files } in windows {
            let is_closed =
                |is_complete| writers.iter().all(|session| has_closed(session, number, is_complete));
            let window = if has_files { load_unless_removed(self.recording, number)? } else { None };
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

/// Returns true also for a window that cannot be listed, so that reading it reports what is wrong.
fn may_have_files(recording: &Path, number: WindowNumber) -> bool {
    !directory::window_files(recording, number).is_ok_and(|files| files.is_empty())
}

fn sessions_recording_in(recording: &Path) -> Vec<Session> {
    let recording = resolve_directory(recording);
    let mut sessions = Session::all_live();
    sessions.retain(|session| resolve_directory(session.output()) == recording);
    sessions
}

/// Returns the canonical path of a directory that may not exist, as a recording before its first window.
fn resolve_directory(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let through_parent = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(through_parent).or(Some(path))
}

fn is_snapshot(sessions: &[Session], number: WindowNumber) -> bool {
    sessions.iter().flat_map(|session| &session.wanted.snapshot).any(|snapshot| snapshot.window == number)
}

/// Returns whether the agents of `session` will write no more to the window `number`.
///
/// Until every agent has answered the last command, some may have yet to write or close their files. But a
/// command for a later instant is not answered before that instant, so an earlier window whose files are
/// complete counts as closed too.
fn has_closed(session: &Session, number: WindowNumber, is_complete: bool) -> bool {
    let wanted = &session.wanted;
    let has_answered = |member: &Member| !member.is_live() || member.slot.has_carried_out(wanted.sequence);
    wanted.order.as_ref().is_none_or(|order| order.window != number)
        && (session.members.iter().all(has_answered) || (is_complete && Some(number) < wanted.last_window))
}

fn load_unless_removed(recording: &Path, number: WindowNumber) -> Result<Option<Window>> {
    let is_not_found = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
    let window = match load::load_windows(
        recording,
        &[number],
        &ReadOptions { keeps_timeline: true, ..ReadOptions::default() },
    ) {
        Err(error) if error.downcast_ref().is_some_and(is_not_found) => return Ok(None),
        loaded => loaded?.pop(),
    };
    Ok(window.filter(|window| window.start_unix_ns.is_some() || may_have_files(recording, number)))
}
