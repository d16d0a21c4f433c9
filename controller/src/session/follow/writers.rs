//! Finds the sessions that write to a recording, and which of its windows they have closed or removed.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use perftap_common::control::{Member, Session};
use perftap_common::recording::{WindowNumber, directory};

use crate::analysis::Window;
use crate::load;
use crate::recording::read::ReadOptions;
use crate::recording::select::select_windows;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A poll may read an open window from its beginning. The pause after a poll is at least this many times
/// as long as the poll took, which bounds the share of a CPU that following takes.
const PAUSE_FACTOR: u32 = 3;

/// Fails if `recording` has no window, and no live session records there.
pub fn check_followable(recording: &Path) -> Result<()> {
    if sessions_recording_in(recording).is_empty() {
        select_windows(recording, None)?;
    }
    Ok(())
}

/// Sleeps until the poll is due that follows the one which `began`.
pub fn pause_after_poll(began: Instant, is_interrupted: &impl Fn() -> bool) {
    let next_poll = Instant::now() + began.elapsed() * PAUSE_FACTOR;
    std::thread::sleep(POLL_INTERVAL);
    while Instant::now() < next_poll && !is_interrupted() {
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Returns whether the window `number` is the one that `session` has armed or open.
pub fn is_ordered(session: &Session, number: WindowNumber) -> bool {
    session.wanted.order.as_ref().is_some_and(|order| order.window == number)
}

/// Returns true also for a window that cannot be listed, so that reading it reports what is wrong.
pub fn may_have_files(recording: &Path, number: WindowNumber) -> bool {
    !directory::window_files(recording, number).is_ok_and(|files| files.is_empty())
}

/// Returns `None` if the window has been removed, which `--keep` may do while it is being read.
pub fn load_unless_removed(
    recording: &Path,
    number: WindowNumber,
    options: &ReadOptions,
) -> Result<Option<Window>> {
    let is_not_found = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
    let window = match load::load_windows(recording, &[number], options) {
        Err(error) if error.downcast_ref().is_some_and(is_not_found) => return Ok(None),
        loaded => loaded?.pop(),
    };
    Ok(window.filter(|window| window.start_unix_ns.is_some() || may_have_files(recording, number)))
}

pub fn sessions_recording_in(recording: &Path) -> Vec<Session> {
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

pub fn is_snapshot(sessions: &[Session], number: WindowNumber) -> bool {
    sessions.iter().flat_map(|session| &session.wanted.snapshot).any(|snapshot| snapshot.window == number)
}

/// Returns whether the agents of `session` will write no more to the window `number`.
///
/// Until every agent has answered the last command, some may have yet to write or close their files. But a
/// command for a later instant is not answered before that instant, so an earlier window whose files are
/// complete counts as closed too. The latest snapshot does not, since it looks complete before every agent has
/// written its files.
pub fn has_closed(session: &Session, number: WindowNumber, is_complete: bool) -> bool {
    let wanted = &session.wanted;
    let has_answered = |member: &Member| !member.is_live() || member.slot.has_carried_out(wanted.sequence);
    !is_ordered(session, number)
        && (session.members.iter().all(has_answered)
            || (is_complete
                && Some(number) < wanted.last_window
                && !is_snapshot(std::slice::from_ref(session), number)))
}
