//! Two facts about the running system that no test needs to replace, so they are not part of `Kernel`.

use nix::unistd::{SysconfVar, sysconf};
use perftap_common::process::Tid;

/// Returns the id of the calling thread.
pub fn current_tid() -> Tid {
    Tid(nix::unistd::gettid().as_raw().cast_unsigned())
}

/// Returns the size of a page of memory.
pub fn page_bytes() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |bytes| bytes as usize)
}
