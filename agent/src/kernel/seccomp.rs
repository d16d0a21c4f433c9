//! Keeps the agent from a call that a seccomp filter might answer by killing the job.
//!
//! Nothing tells what a filter does short of trying it. The controller tries in a throwaway
//! process; under any other filter than the one that it tried, no perf event is opened.

use std::os::fd::{BorrowedFd, OwnedFd};

use nix::errno::Errno;
use perftap_common::process::{self, Tid};

use super::{Attr, Kernel, Linux};

/// What [`Filtered`] refuses with. The real call never gives it.
pub const UNTRIED: Errno = Errno::ECANCELED;

/// The calling thread's filters, as far as they can be told apart; `None` if it has none.
pub fn filters() -> Option<String> {
    let status = (&Linux as &dyn Kernel).read_text("/proc/thread-self/status").ok()?;
    process::field(&status, "Seccomp").filter(|mode| *mode != "0")?;
    // Counted since Linux 5.9.
    Some(process::field(&status, "Seccomp_filters").unwrap_or("some").into())
}

/// Whether the calling thread is under no filter, or under the very filters that were tried.
///
/// `tried` is what [`filters`] returned when perftap's calls were seen to be harmless.
pub fn is_absent_or_tried(tried: Option<&str>) -> bool {
    filters().is_none_or(|now| Some(&*now) == tried)
}

/// Returns the real kernel if [`is_absent_or_tried`], and otherwise one that opens no event.
pub fn kernel(tried: Option<&str>) -> &'static dyn Kernel {
    if is_absent_or_tried(tried) { &Linux } else { &Filtered }
}

pub struct Filtered;

impl Kernel for Filtered {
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
