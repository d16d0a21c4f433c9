//! Maps a region buffer into memory.
//!
//! A shared buffer is a sealed `memfd`. Nobody can truncate it, so touching it never raises SIGBUS.

use std::num::NonZeroUsize;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use super::buffer::{NO_AGENT, RegionBuffer};

/// Owns the mapping of a buffer. It gives out only shared references, since another process writes there too.
pub struct MappedBuffer(NonNull<RegionBuffer>);

// SAFETY: a buffer consists of atomics, and the mapping belongs to no particular thread.
unsafe impl Send for MappedBuffer {}

const BYTES: NonZeroUsize = NonZeroUsize::new(size_of::<RegionBuffer>()).unwrap();
const ACCESS: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

impl MappedBuffer {
    /// Maps a buffer that is not shared, for a thread that has no agent.
    pub fn private() -> Option<Self> {
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let buffer = Self(unsafe { mmap_anonymous(None, BYTES, ACCESS, MapFlags::MAP_PRIVATE) }.ok()?.cast());
        buffer.forbid_huge_pages();
        buffer.mode.store(NO_AGENT, Relaxed);
        Some(buffer)
    }

    /// Creates and maps a shared buffer, and also returns the file with which a thread can map it.
    pub fn create(file_name: &str) -> nix::Result<(Self, OwnedFd)> {
        let file = memfd_create(file_name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        nix::unistd::ftruncate(&file, BYTES.get() as libc::off_t)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
        Ok((Self::from_file(&file)?, file))
    }

    /// Maps a shared buffer. This refuses a file that has the wrong size, or that could shrink.
    pub fn from_file(file: &OwnedFd) -> nix::Result<Self> {
        let is_sealed = fcntl(file, FcntlArg::F_GET_SEALS)? & libc::F_SEAL_SHRINK != 0;
        if !is_sealed || nix::sys::stat::fstat(file)?.st_size != BYTES.get() as libc::off_t {
            return Err(nix::Error::EPROTO);
        }
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let buffer =
            Self(unsafe { mmap(None, BYTES, ACCESS, MapFlags::MAP_SHARED, file.as_fd(), 0) }?.cast());
        buffer.forbid_huge_pages();
        Ok(buffer)
    }

    /// Huge pages would waste memory, since most threads touch only a few pages of their buffer.
    fn forbid_huge_pages(&self) {
        // SAFETY: `self` owns the mapping, and this advice does not change its contents.
        unsafe { libc::madvise(self.0.as_ptr().cast(), BYTES.get(), libc::MADV_NOHUGEPAGE) };
    }
}

impl Deref for MappedBuffer {
    type Target = RegionBuffer;

    #[inline]
    fn deref(&self) -> &RegionBuffer {
        // SAFETY: the mapping has a buffer's size and alignment. Every field is atomic, so any bytes are
        // valid, and others may write to them while the reference exists.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for MappedBuffer {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.0.cast(), BYTES.get()) };
    }
}
