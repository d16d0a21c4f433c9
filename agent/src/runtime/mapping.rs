//! Maps memory that an agent shares with a process of its job.
//!
//! The memory is a sealed `memfd`. Nobody can truncate it, so touching it never raises SIGBUS.

use std::num::NonZeroUsize;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use perftap_common::process::ProcessId;

/// # Safety
/// Any bytes must be a valid value of the type, and another process must be free to change them at any time.
pub unsafe trait Shareable: Sync {}

/// Owns a mapping. It gives out only shared references, since another process writes there too.
pub struct Mapped<T: Shareable>(NonNull<T>);

// SAFETY: the value is `Sync`, and the mapping belongs to no particular thread.
unsafe impl<T: Shareable> Send for Mapped<T> {}

const ACCESS: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

impl<T: Shareable> Mapped<T> {
    const BYTES: NonZeroUsize = NonZeroUsize::new(size_of::<T>()).unwrap();

    /// Maps zeros that are not shared.
    pub fn anonymous() -> Option<Self> {
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let mapped =
            Self(unsafe { mmap_anonymous(None, Self::BYTES, ACCESS, MapFlags::MAP_PRIVATE) }.ok()?.cast());
        mapped.forbid_huge_pages();
        Some(mapped)
    }

    /// Creates and maps shared memory, and also returns the file with which another process can map it.
    pub fn create(file_name: &str) -> nix::Result<(Self, OwnedFd)> {
        let file = memfd_create(file_name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        nix::unistd::ftruncate(&file, Self::BYTES.get() as libc::off_t)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
        Ok((Self::from_file(&file)?, file))
    }

    /// This refuses a file that has the wrong size, or that could shrink.
    pub fn from_file(file: &OwnedFd) -> nix::Result<Self> {
        let is_sealed = fcntl(file, FcntlArg::F_GET_SEALS)? & libc::F_SEAL_SHRINK != 0;
        if !is_sealed || nix::sys::stat::fstat(file)?.st_size != Self::BYTES.get() as libc::off_t {
            return Err(nix::Error::EPROTO);
        }
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let mapped =
            Self(unsafe { mmap(None, Self::BYTES, ACCESS, MapFlags::MAP_SHARED, file.as_fd(), 0) }?.cast());
        mapped.forbid_huge_pages();
        Ok(mapped)
    }

    /// Huge pages would waste memory, since mostly only a few pages are touched.
    fn forbid_huge_pages(&self) {
        // SAFETY: `self` owns the mapping, and this advice does not change its contents.
        unsafe { libc::madvise(self.0.as_ptr().cast(), Self::BYTES.get(), libc::MADV_NOHUGEPAGE) };
    }

    /// Returns whether `process` no longer has the file mapped at `start`, because it has ended or called `exec`.
    /// `start` is 0 until the process has mapped it.
    pub fn is_abandoned_by(process: ProcessId, start: u64, file_name: &str) -> bool {
        let end = start.wrapping_add(Self::BYTES.get().next_multiple_of(crate::kernel::page_bytes()) as u64);
        match std::fs::read_link(format!("/proc/{}/map_files/{start:x}-{end:x}", process.pid)) {
            Ok(file) => !file.to_string_lossy().contains(file_name),
            Err(error) if start != 0 && error.kind() == std::io::ErrorKind::NotFound => true,
            Err(_) => !process.is_running(),
        }
    }
}

impl<T: Shareable> Deref for Mapped<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping has the type's size and alignment, and the type is `Shareable`.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Shareable> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.0.cast(), Self::BYTES.get()) };
    }
}
