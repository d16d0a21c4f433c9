//! Yields the windows of a recording one at a time, in the order in which they close.
//!
//! That is not always the order of their numbers, because a snapshot can be saved while a window is open.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use perftap_common::control::Session;
use perftap_common::recording::{WindowNumber, directory};

use super::writers::{
    check_followable, has_closed, is_ordered, load_unless_removed, may_have_files, pause_after_poll,
    sessions_recording_in,
};
use crate::analysis::Window;
use crate::recording::read::ReadOptions;
use crate::support::console;

/// The board knows only of this machine's agents. A window that they have closed but that is incomplete is given
/// this long for the files of other nodes.
const OTHER_NODES_TIMEOUT: Duration = Duration::from_secs(2);

/// What becomes of the windows that have closed before the following begins.
#[derive(Clone, Copy, PartialEq)]
pub enum Backlog {
    All,
    OnlyLatest,
}

/// Follows one recording. Its memory does not grow with the number of windows that it has yielded.
pub struct WindowFollower<'a> {
    recording: &'a Path,
    options: &'a ReadOptions,
    /// The highest window that has been dealt with.
    highest_done: WindowNumber,
    /// The windows that were not ready at the last poll.
    waiting: BTreeSet<WindowNumber>,
    /// When each of those was first found closed but incomplete.
    incomplete_since: BTreeMap<WindowNumber, Instant>,
    has_yielded: bool,
    /// The latest reason for leaving a window out.
    last_refusal: Option<anyhow::Error>,
}

/// What a poll has found of one window.
enum Finding {
    Ready(Box<Window>),
    NotYet,
    /// No agent has written to it, and its number may yet go to another window.
    Empty,
    Removed,
    /// It lacks what the options ask for, such as the region of a filter.
    Refused(anyhow::Error),
}

impl<'a> WindowFollower<'a> {
    /// Fails if `recording` has no window, and no live session records there.
    pub fn new(recording: &'a Path, options: &'a ReadOptions, backlog: Backlog) -> Result<Self> {
        check_followable(recording)?;
        let mut follower = Self {
            recording,
            options,
            highest_done: WindowNumber(0),
            waiting: BTreeSet::new(),
            incomplete_since: BTreeMap::new(),
            has_yielded: false,
            last_refusal: None,
        };
        if backlog == Backlog::OnlyLatest {
            follower.skip_to_latest();
        }
        Ok(follower)
    }

    fn skip_to_latest(&mut self) {
        let mut numbers = directory::windows(self.recording).unwrap_or_default();
        let sessions = sessions_recording_in(self.recording);
        self.waiting
            .extend(sessions.iter().filter_map(|session| Some(session.wanted.order.as_ref()?.window)));
        numbers.retain(|number| !self.waiting.contains(number));
        if let Some(latest) = numbers.into_iter().rfind(|number| may_have_files(self.recording, *number)) {
            self.highest_done = WindowNumber(latest.0.saturating_sub(1));
        }
    }

    /// Gives each window to `on_closed`, until that breaks off, no live session records in the directory, or
    /// `is_interrupted` returns true. Fails if every window had to be left out.
    pub fn run(
        mut self,
        is_interrupted: impl Fn() -> bool,
        mut on_closed: impl FnMut(Window) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut polled_sequences = None;
        loop {
            let began = Instant::now();
            let is_interrupted_now = is_interrupted();
            let sessions = sessions_recording_in(self.recording);
            let is_last_poll = is_interrupted_now || sessions.is_empty();
            // Only a command adds a window, so a directory of many thousands is not listed in between.
            let sequences: Vec<u32> = sessions.iter().map(|session| session.wanted.sequence).collect();
            let is_open = |number: &WindowNumber| sessions.iter().any(|session| is_ordered(session, *number));
            let is_unchanged =
                polled_sequences.as_ref() == Some(&sequences) && self.waiting.iter().all(is_open);
            if is_last_poll || !is_unchanged {
                polled_sequences = Some(sequences);
                if self.poll(is_last_poll, &mut on_closed)?.is_break() {
                    return Ok(());
                }
            }
            if is_last_poll {
                break;
            }
            pause_after_poll(began, &is_interrupted);
        }
        for number in self.waiting.iter().filter(|number| may_have_files(self.recording, **number)) {
            console::tell(&format!("window {number} is left out, since it is still open"));
        }
        self.last_refusal.filter(|_| !self.has_yielded).map_or(Ok(()), Err)
    }

    fn poll(
        &mut self,
        is_last: bool,
        on_closed: &mut impl FnMut(Window) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let mut numbers = std::mem::take(&mut self.waiting);
        let listed = directory::windows(self.recording).unwrap_or_default();
        numbers.extend(listed.into_iter().filter(|number| *number > self.highest_done));
        // The windows are examined before the sessions are read. Then the sessions know of each window that has
        // files, and a window that they have closed is read whole.
        let numbers: Vec<(WindowNumber, bool)> =
            numbers.into_iter().map(|number| (number, may_have_files(self.recording, number))).collect();
        let sessions = sessions_recording_in(self.recording);
        for (number, has_files) in numbers {
            match self.examine(number, has_files, &sessions, is_last) {
                Finding::NotYet => {
                    self.waiting.insert(number);
                    continue;
                }
                Finding::Empty => continue,
                Finding::Removed => {
                    console::tell(&format!("window {number} was removed before it could be read"))
                }
                Finding::Refused(error) => {
                    console::tell(&format!("window {number} is left out: {error:#}"));
                    self.last_refusal = Some(error);
                }
                Finding::Ready(window) => {
                    self.has_yielded = true;
                    if on_closed(*window)?.is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                }
            }
            self.highest_done = self.highest_done.max(number);
        }
        self.incomplete_since.retain(|number, _| self.waiting.contains(number));
        Ok(ControlFlow::Continue(()))
    }

    fn examine(
        &mut self,
        number: WindowNumber,
        has_files: bool,
        sessions: &[Session],
        is_last: bool,
    ) -> Finding {
        let is_closed = |is_complete| sessions.iter().all(|session| has_closed(session, number, is_complete));
        if !has_files {
            // Its agents may have written their files since it was examined.
            let is_empty = is_closed(false) && !may_have_files(self.recording, number);
            return if is_empty { Finding::Empty } else { Finding::NotYet };
        }
        if !is_closed(true) {
            return Finding::NotYet;
        }
        let window = match load_unless_removed(self.recording, number, self.options) {
            Ok(Some(window)) => window,
            Ok(None) => return Finding::Removed,
            Err(error) if is_closed(false) => return Finding::Refused(error),
            Err(_) => return Finding::NotYet,
        };
        if !is_closed(window.is_complete) {
            return Finding::NotYet;
        }
        if !window.is_complete && window.host_count > 1 && !is_last {
            let since = self.incomplete_since.entry(number).or_insert_with(Instant::now);
            if since.elapsed() < OTHER_NODES_TIMEOUT {
                return Finding::NotYet;
            }
        }
        Finding::Ready(Box::new(window))
    }
}
