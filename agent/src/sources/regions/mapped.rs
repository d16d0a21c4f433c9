//! A sheet's memory. It is a sealed `memfd`, which nobody can truncate, so touching it never raises SIGBUS.

use std::num::NonZeroUsize;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use super::buffer::{ALONE, Sheet};

pub struct Mapped(NonNull<Sheet>);

// SAFETY: a sheet is all atomics, and the mapping belongs to no particular thread.
unsafe impl Send for Mapped {}

const BYTES: NonZeroUsize = NonZeroUsize::new(size_of::<Sheet>()).unwrap();
const ACCESS: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

impl Mapped {
    /// For a thread that has no agent.
    pub fn private() -> Option<Self> {
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let sheet = Self(unsafe { mmap_anonymous(None, BYTES, ACCESS, MapFlags::MAP_PRIVATE) }.ok()?.cast());
        sheet.forbid_huge_pages();
        sheet.signal.store(ALONE, Relaxed);
        Some(sheet)
    }

    pub fn create(name: &str) -> nix::Result<(Self, OwnedFd)> {
        let file = memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        nix::unistd::ftruncate(&file, BYTES.get() as libc::off_t)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
        Ok((Self::of(&file)?, file))
    }

    /// Refuses a file that is, or could become, too short.
    pub fn of(file: &OwnedFd) -> nix::Result<Self> {
        let is_sealed = fcntl(file, FcntlArg::F_GET_SEALS)? & libc::F_SEAL_SHRINK != 0;
        if !is_sealed || nix::sys::stat::fstat(file)?.st_size != BYTES.get() as libc::off_t {
            return Err(nix::Error::EPROTO);
        }
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let sheet = Self(unsafe { mmap(None, BYTES, ACCESS, MapFlags::MAP_SHARED, file.as_fd(), 0) }?.cast());
        sheet.forbid_huge_pages();
        Ok(sheet)
    }

    /// Most threads touch only a few of its pages.
    fn forbid_huge_pages(&self) {
        // SAFETY: this is our mapping, and the advice leaves its contents alone.
        unsafe { libc::madvise(self.0.as_ptr().cast(), BYTES.get(), libc::MADV_NOHUGEPAGE) };
    }
}

impl Deref for Mapped {
    type Target = Sheet;

    #[inline]
    fn deref(&self) -> &Sheet {
        // SAFETY: the mapping has a sheet's size and alignment, and any bytes are valid atomics.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: this is the whole of our mapping, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.0.cast(), BYTES.get()) };
    }
}
