//! `export --follow`: feeds a plugin from a recording that is still being written.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use perftap_common::control::{Member, Session};
use perftap_common::recording::{WindowNumber, directory};

use crate::analysis::Window;
use crate::cli::commands::report::status;
use crate::load;
use crate::output::export::feed::Feed;
use crate::output::export::plugin::Plugin;
use crate::recording::read::Choice;
use crate::support::console;
use crate::support::failure::Outcome;

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// An open window is read anew each time, so the pause grows with it.
const PAUSE_FACTOR: u32 = 3;

/// Goes on until no live session records in `recording`, or until we are asked to end.
pub fn follow(recording: &Path, plugin: &Path, output: &Path) -> Outcome {
    if sessions_in(recording).is_empty() {
        load::select(recording, None)?;
    }
    console::hide_progress();
    let is_interrupted = console::watch_for(&[libc::SIGINT, libc::SIGTERM])?;
    let mut follower = Follower { recording, done: WindowNumber(0), open: None, status: 0 };
    Plugin::run(plugin, output, |plugin| {
        loop {
            let began = Instant::now();
            if follower.look(plugin, is_interrupted())? {
                return Ok(follower.status);
            }
            let next = Instant::now() + began.elapsed() * PAUSE_FACTOR;
            std::thread::sleep(LOOK_EVERY);
            while Instant::now() < next && !is_interrupted() {
                std::thread::sleep(LOOK_EVERY);
            }
        }
    })
}

struct Follower<'a> {
    recording: &'a Path,
    /// The plugin gets no more of the windows up to this.
    done: WindowNumber,
    open: Option<Feed>,
    status: u8,
}

impl Follower<'_> {
    /// Gives the plugin what is new, and returns whether that was the last.
    fn look(&mut self, plugin: &mut Plugin, is_interrupted: bool) -> Result<bool> {
        // In this order, so that the sessions know of each window that has files, and one that they
        // have closed is read whole.
        let mut windows = self.windows();
        let sessions = sessions_in(self.recording);
        let is_last = sessions.is_empty() || is_interrupted;
        if is_last {
            windows = self.windows();
        }
        for (number, has_files) in windows {
            let window = if has_files { load(self.recording, number)? } else { None };
            let Some(window) = window else {
                // Its agents may be about to write.
                if is_last || sessions.iter().all(|session| has_closed(session, number, false)) {
                    continue;
                }
                break;
            };
            if let Some(gone) = self.open.take_if(|feed| !feed.is_of(&window)) {
                gone.break_off(plugin)?;
            }
            let is_over =
                is_last || sessions.iter().all(|session| has_closed(session, number, window.is_complete));
            // The agents of a snapshot write at once, and any of them may have the earliest start.
            let is_snapshot = sessions
                .iter()
                .flat_map(|session| &session.wanted.snapshot)
                .any(|snapshot| snapshot.window == number);
            if !is_over && (window.start_unix_ns.is_none() || is_snapshot) {
                return Ok(false);
            }
            let mut feed = self.open.take().map_or_else(|| Feed::begin(plugin, &window), Ok)?;
            if !is_over {
                feed.advance(plugin, &window)?;
                (self.done, self.open) = (WindowNumber(number.0 - 1), Some(feed));
                return Ok(false);
            }
            feed.end(plugin, &window)?;
            self.done = number;
            self.status |= status(&[window]);
        }
        self.open.take().map(|gone| gone.break_off(plugin)).transpose()?;
        Ok(is_last)
    }

    /// Those that are left, and whether each has files.
    fn windows(&self) -> Vec<(WindowNumber, bool)> {
        let numbers = directory::windows(self.recording).unwrap_or_default().into_iter();
        numbers
            .filter(|number| *number > self.done)
            .map(|number| (number, has_files(self.recording, number)))
            .collect()
    }
}

/// One that cannot be listed may have, and reading it says what is wrong.
fn has_files(recording: &Path, number: WindowNumber) -> bool {
    !directory::parts(recording, number).is_ok_and(|parts| parts.is_empty())
}

fn sessions_in(recording: &Path) -> Vec<Session> {
    // The directory is made only with the first window.
    let resolve = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        path.canonicalize()
            .ok()
            .or_else(|| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)))
            .or(Some(path))
    };
    let mut sessions = Session::all_live();
    sessions.retain(|session| resolve(session.output()) == resolve(recording));
    sessions
}

/// Until every agent has answered, some may be yet to write or close their files. But an order for
/// a later instant has no answer until then.
fn has_closed(session: &Session, number: WindowNumber, is_complete: bool) -> bool {
    let wanted = &session.wanted;
    let has_answered = |member: &Member| !member.is_live() || member.slot.has_carried_out(wanted.sequence);
    wanted.order.as_ref().is_none_or(|order| order.window != number)
        && (session.members.iter().all(has_answered) || is_complete && Some(number) < wanted.last_window)
}

/// `None` for a window that has been removed.
fn load(recording: &Path, number: WindowNumber) -> Result<Option<Window>> {
    let is_gone = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
    match load::load(recording, &[number], &Choice { has_moments: true, ..Choice::default() }) {
        Err(error) if error.downcast_ref().is_some_and(is_gone) => Ok(None),
        loaded => {
            Ok(loaded?.pop().filter(|window| window.start_unix_ns.is_some() || has_files(recording, number)))
        }
    }
}
