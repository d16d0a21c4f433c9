//! A perf ring buffer's memory.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use perf_event_open_sys::bindings::perf_event_mmap_page as ControlPage;

use super::page_bytes;

#[derive(Debug)]
pub struct Ring {
    owner: OwnedFd,
    /// A control page, and the data after it.
    base: NonNull<c_void>,
    page_bytes: usize,
    data_bytes: usize,
}

// SAFETY: the mapping belongs to this value alone, and to no particular thread.
unsafe impl Send for Ring {}

impl Ring {
    /// `data_bytes` must be a power of two, and at least a page.
    pub(super) fn map(owner: OwnedFd, data_bytes: usize) -> nix::Result<Self> {
        let page_bytes = page_bytes();
        let length = NonZeroUsize::new(page_bytes + data_bytes).ok_or(nix::Error::EINVAL)?;
        // Being writable tells the kernel never to overwrite what we have not consumed.
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let base = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &owner, 0) }?;
        Ok(Self { owner, base, page_bytes, data_bytes })
    }

    pub fn capacity(&self) -> usize {
        self.data_bytes
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: both positions are aligned words of the control page, which lives as long as we do.
        unsafe { AtomicU64::from_ptr(self.base.as_ptr().byte_add(offset).cast()) }
    }

    fn tail(&self) -> &AtomicU64 {
        self.position(std::mem::offset_of!(ControlPage, data_tail))
    }

    /// How many bytes of records are waiting.
    pub fn waiting(&self) -> usize {
        let head = self.position(std::mem::offset_of!(ControlPage, data_head)).load(Ordering::Acquire);
        (head.wrapping_sub(self.tail().load(Ordering::Relaxed)) as usize).min(self.data_bytes)
    }

    /// The waiting bytes: those up to the ring's end, and those that wrapped to its start.
    pub fn unread(&self) -> [&[u8]; 2] {
        let (waiting, start) =
            (self.waiting(), self.tail().load(Ordering::Relaxed) as usize % self.data_bytes);
        let first = waiting.min(self.data_bytes - start);
        [(start, first), (0, waiting - first)].map(|(offset, length)| {
            // SAFETY: the range is inside the data. The kernel has finished it and leaves it alone
            // until the tail moves, which no borrow of this outlasts.
            unsafe {
                std::slice::from_raw_parts(
                    self.base.as_ptr().byte_add(self.page_bytes + offset).cast(),
                    length,
                )
            }
        })
    }

    /// Gives room back to the kernel.
    pub fn consume(&mut self, bytes: usize) {
        // SAFETY: nothing else borrows the ring.
        unsafe { self.release(bytes) }
    }

    /// # Safety
    /// What [`Ring::unread`] gave must not be used again.
    pub unsafe fn release(&self, bytes: usize) {
        let tail = self.tail().load(Ordering::Relaxed);
        self.tail().store(tail.wrapping_add(bytes as u64), Ordering::Release);
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the whole of our mapping, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.base, self.page_bytes + self.data_bytes) };
    }
}
