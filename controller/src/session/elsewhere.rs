//! Explains how to reach a session that exists on this node, but not where this process can command it.

use std::path::Path;

use nix::unistd::geteuid;
use perftap_common::control;
use perftap_common::name::{Segment, SessionName};
use perftap_common::process;

/// Returns the advice for root if another user has the session `name`, or any session if there is no name.
///
/// Root's controller does not open other users' boards, because it would then write files where their
/// contents say.
pub fn in_another_account(name: Option<&SessionName>) -> Option<String> {
    if !geteuid().is_root() {
        return None;
    }
    for segment in control::list_segments() {
        if let Some((uid, session)) = segment.user_and_session()
            && uid != 0
            && name.is_none_or(|name| name.as_str() == session)
        {
            // Anyone can choose this name, and root may paste the command into a shell.
            let session = shlex::try_quote(session).ok()?;
            return Some(format!(
                "uid {uid} has a session {session}; command it as that user, \
                 as in `sudo -u '#{uid}' perftap status -s {session}`"
            ));
        }
    }
    None
}

/// Returns the advice if some process has the board of `segment` in a `/dev/shm` of its own.
pub fn in_private_shared_memory(segment: &Segment) -> Option<String> {
    if control::has_board(segment) {
        return None;
    }
    let has_board = |pid: &_| control::has_board_below(Path::new(&format!("/proc/{pid}/root")), segment);
    let pid = process::all().find(has_board)?;
    Some(format!(
        "process {pid} has that session in a /dev/shm of its own, as containers and Slurm's \
         job_container/tmpfs give; use --job ID, or run perftap inside the container"
    ))
}
