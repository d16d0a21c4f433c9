//! Keeps the agent from making a call that a seccomp filter might answer by killing the job.
//!
//! The only way to learn what a filter does is to make the call. The controller does that in a
//! throwaway process. Under any filters but those that it tried, the agent opens no perf event.

use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use perftap_common::process::Tid;

use super::attr::Attr;
pub use super::calls::seccomp_filters as filters;
use super::calls::{Kernel, Linux, seccomp_filters_in};

/// The error for an event that was not opened because the filters are untried. The real call never gives it.
pub const UNTRIED: Errno = Errno::ECANCELED;

/// Whether the calling thread is under no filter, or under the very filters that were tried.
///
/// `tried` is what [`filters`] returned when perftap's calls were seen to be harmless.
pub fn is_absent_or_tried(tried: Option<&str>) -> bool {
    filters().is_none_or(|now| Some(&*now) == tried)
}

/// Returns the real kernel if [`is_absent_or_tried`], and otherwise one that opens no event.
pub fn kernel(tried: Option<&str>) -> &'static dyn Kernel {
    if is_absent_or_tried(tried) { &Linux } else { &UnderUntriedFilter }
}

/// Tells quickly whether the thread that made this has other filters than it had. A job can give the agent's
/// threads a filter only by giving it to all threads, so the answer holds for each of them.
pub struct FilterWatch {
    /// What [`filters`] has returned.
    pub known: Option<String>,
    status: Option<File>,
}

impl FilterWatch {
    pub fn new(known: Option<String>) -> Self {
        Self { known, status: File::open("/proc/thread-self/status").ok() }
    }

    /// Returns a watch for a measurement that will never ask.
    pub fn unused() -> Self {
        Self { known: None, status: None }
    }

    pub fn are_unchanged(&self) -> bool {
        let mut text = [0; 4096];
        match self.status.as_ref().map(|status| status.read_at(&mut text, 0)) {
            Some(Ok(length)) if length < text.len() => str::from_utf8(&text[..length])
                .is_ok_and(|status| seccomp_filters_in(status) == self.known.as_deref()),
            // The file is longer for a user who is in hundreds of groups.
            _ => filters() == self.known,
        }
    }
}

/// The real kernel, except that opening an event fails with [`UNTRIED`].
struct UnderUntriedFilter;

impl Kernel for UnderUntriedFilter {
    fn open_in_group(
        &self,
        _: &Attr,
        _: Tid,
        _: Option<u32>,
        _: Option<BorrowedFd<'_>>,
    ) -> nix::Result<OwnedFd> {
        Err(UNTRIED)
    }
}
