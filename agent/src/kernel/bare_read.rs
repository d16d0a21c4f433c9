//! Reads an event in the job's descriptor table with about a dozen instructions of user space.
//!
//! A count of user-space instructions includes the end of its first read and the beginning of its second.
//! Two bare system calls add fewer of them than libc's wrappers do, and fewer than the checks around `rdpmc`.

use super::count::Count;
use super::job_table::{F_GETSIG, JobTableEvent, MARK};

/// One read of an event that was opened with the `read_format` of `attr::counter`.
#[derive(Debug)]
pub struct BareRead {
    number: i64,
    words: [u64; 3],
}

/// No event is ever enabled for this long.
const NOT_READ: [u64; 3] = [u64::MAX; 3];

impl BareRead {
    pub fn of(event: &JobTableEvent) -> Self {
        Self { number: event.number().into(), words: NOT_READ }
    }

    /// Reads the event, unless the job has given its number to a file of its own.
    #[inline(always)]
    pub fn perform(&mut self) {
        let (buffer, bytes) = ((&raw mut self.words).expose_provenance(), size_of::<[u64; 3]>());
        // SAFETY: the first call changes nothing, and the second writes no more than `words`.
        unsafe {
            if syscall(libc::SYS_fcntl, self.number, F_GETSIG as usize, 0) == MARK.into() {
                syscall(libc::SYS_read, self.number, buffer, bytes);
            }
        }
    }

    /// Returns what was read, or `None` if the read has failed.
    pub fn count(&self) -> Option<Count> {
        let [value, enabled_ns, running_ns] = self.words;
        (self.words != NOT_READ).then_some(Count { value, enabled_ns, running_ns })
    }
}

/// Makes a system call on a descriptor, and returns a negative number if it fails.
///
/// # Safety
/// The call must be sound with these arguments.
#[inline(always)]
unsafe fn syscall(call: libc::c_long, descriptor: i64, second: usize, third: usize) -> i64 {
    let result;
    // SAFETY: this is the kernel's calling convention, and the caller vouches for the call.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            "syscall",
            inlateout("rax") call => result,
            in("rdi") descriptor,
            in("rsi") second,
            in("rdx") third,
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack),
        );
    }
    // SAFETY: this is the kernel's calling convention, and the caller vouches for the call.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!(
            "svc 0",
            in("x8") call,
            inlateout("x0") descriptor => result,
            in("x1") second,
            in("x2") third,
            options(nostack),
        );
    }
    // SAFETY: the caller vouches for the call.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    unsafe {
        result = libc::syscall(call, descriptor as libc::c_int, second, third) as i64;
    }
    result
}
