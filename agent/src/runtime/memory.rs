//! Maps the memory of the agent's stacks and heap, and notes when the job leaves no room for more.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// This is set once the job has called `mlockall` with `MCL_FUTURE`.
pub static ARE_NEW_MAPPINGS_LOCKED: AtomicBool = AtomicBool::new(false);

/// The heap sets this when it cannot grow, and the control thread clears it.
pub static HAS_RUN_OUT: AtomicBool = AtomicBool::new(false);

/// Maps zeroed pages, which do not count against the job's limit on locked memory.
pub fn map(bytes: usize) -> io::Result<*mut u8> {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the kernel chooses the address, so no existing memory is affected.
    let address = unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, kind, -1, 0) };
    if address == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    if ARE_NEW_MAPPINGS_LOCKED.load(Relaxed) {
        // SAFETY: the range has just been mapped, and unlocking does not change its contents.
        unsafe { libc::munlock(address, bytes) };
    }
    Ok(address.cast())
}

/// Unmaps pages, and returns whether that succeeded.
///
/// # Safety
/// The pages must come from [`map`], and nothing may use them again.
pub unsafe fn unmap(address: *mut u8, bytes: usize) -> bool {
    // SAFETY: the caller vouches for the range.
    unsafe { libc::munmap(address.cast(), bytes) == 0 }
}
