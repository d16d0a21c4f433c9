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

/// Tells quickly whether the job has added a filter since the watch began. A job can give the agent's threads a
/// filter only by giving it to all threads, so the answer holds for each of them.
pub enum FilterWatch {
    /// No job shares the agent's process, so nothing adds a filter to it.
    OutsideJob,
    InsideJob {
        /// What [`filters`] returned at the beginning.
        known: Option<String>,
        status: Option<File>,
    },
}

impl FilterWatch {
    /// Begins to watch from a process that may have threads of a job.
    pub fn inside_job() -> Self {
        let status = open_status();
        Self::InsideJob { known: read_filters(status.as_ref()), status }
    }

    /// Returns the same watch with a file of the calling thread's own, since the reads of one file take turns.
    pub fn for_this_thread(&self) -> Self {
        match self {
            Self::OutsideJob => Self::OutsideJob,
            Self::InsideJob { known, .. } => Self::InsideJob { known: known.clone(), status: open_status() },
        }
    }

    pub fn are_unchanged(&self) -> bool {
        match self {
            Self::OutsideJob => true,
            Self::InsideJob { known, status } => read_filters(status.as_ref()) == *known,
        }
    }
}

fn open_status() -> Option<File> {
    File::open("/proc/thread-self/status").ok()
}

/// Does what [`filters`] does, with one system call.
fn read_filters(status: Option<&File>) -> Option<String> {
    let mut text = [0; 4096];
    match status.map(|status| status.read_at(&mut text, 0)) {
        Some(Ok(length)) if length < text.len() => {
            seccomp_filters_in(&String::from_utf8_lossy(&text[..length])).map(String::from)
        }
        // The file is longer for a user who is in hundreds of groups.
        _ => filters(),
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Puts the calling thread under a filter that answers system call `number` with `action`, and allows the rest.
    fn add_filter(number: libc::c_long, action: u32) {
        let instruction = |code: u32, skipped_if_unequal, k| libc::sock_filter {
            code: code as u16,
            jt: 0,
            jf: skipped_if_unequal,
            k,
        };
        let mut instructions = [
            instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, number as u32),
            instruction(libc::BPF_RET, 0, action),
            instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let program = libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
        nix::sys::prctl::set_no_new_privs().unwrap();
        // SAFETY: the program and its instructions outlive the call, which copies them.
        let result =
            unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
        assert_eq!(result, 0);
    }

    #[test]
    fn a_new_filter_is_noticed_even_if_it_forbids_the_reading_of_the_status() {
        let refuse = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
        for forbidden in [libc::SYS_reboot, libc::SYS_pread64, libc::SYS_openat] {
            let in_thread = move || {
                let watch = FilterWatch::inside_job();
                assert!(watch.are_unchanged() && watch.for_this_thread().are_unchanged());
                add_filter(forbidden, refuse);
                assert!(
                    !watch.are_unchanged() && !watch.for_this_thread().are_unchanged(),
                    "call {forbidden}"
                );
                assert!(!is_absent_or_tried(None));
            };
            std::thread::spawn(in_thread).join().unwrap();
        }
    }
}
