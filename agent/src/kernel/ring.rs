//! The mapped memory of a perf ring buffer.
//!
//! The kernel writes records at the *head*, and the reader frees them by advancing the *tail*.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use perf_event_open_sys::bindings::perf_event_mmap_page as ControlPage;

use super::system::page_bytes;

/// A ring, with the event that it was mapped from.
#[derive(Debug)]
pub struct Ring {
    pub memory: RingMemory,
    owner: OwnedFd,
}

/// A ring's mapping. It keeps its event alive, even after the event's descriptor has been closed.
#[derive(Debug)]
pub struct RingMemory {
    /// The start of the mapping: a control page, and then the data.
    base: NonNull<c_void>,
    page_bytes: usize,
    data_bytes: usize,
}

// SAFETY: the mapping belongs to this value alone, and to no particular thread.
unsafe impl Send for RingMemory {}

impl Ring {
    /// Implements `Kernel::map_ring`, which is its only caller.
    pub(super) fn map(owner: OwnedFd, data_bytes: usize) -> nix::Result<Self> {
        let page_bytes = page_bytes();
        let length = NonZeroUsize::new(page_bytes + data_bytes).ok_or(nix::Error::EINVAL)?;
        // A writable mapping tells the kernel never to overwrite records that have not been consumed.
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let base = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &owner, 0) }?;
        Ok(Self { memory: RingMemory { base, page_bytes, data_bytes }, owner })
    }

    pub fn into_parts(self) -> (OwnedFd, RingMemory) {
        (self.owner, self.memory)
    }
}

impl RingMemory {
    /// Returns the size of the data in bytes.
    pub fn capacity(&self) -> usize {
        self.data_bytes
    }

    fn head(&self) -> &AtomicU64 {
        // SAFETY: the field is an aligned word of the control page, which is mapped for as long as
        // `self` lives.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.base.as_ptr().cast::<ControlPage>()).data_head) }
    }

    fn tail(&self) -> &AtomicU64 {
        // SAFETY: the field is an aligned word of the control page, which is mapped for as long as
        // `self` lives.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.base.as_ptr().cast::<ControlPage>()).data_tail) }
    }

    /// Returns the number of bytes that have been written and not yet consumed.
    pub fn unread_bytes(&self) -> usize {
        let head = self.head().load(Ordering::Acquire);
        (head.wrapping_sub(self.tail().load(Ordering::Relaxed)) as usize).min(self.data_bytes)
    }

    /// Returns the unread bytes: those up to the ring's end, and those that wrapped to its start.
    pub fn unread(&self) -> [&[u8]; 2] {
        let unread = self.unread_bytes();
        let start = self.tail().load(Ordering::Relaxed) as usize % self.data_bytes;
        let before_wrap = unread.min(self.data_bytes - start);
        [(start, before_wrap), (0, unread - before_wrap)].map(|(offset, length)| {
            // SAFETY: the range is inside the data. The kernel has finished writing it, and leaves it
            // alone until the tail moves. No slice from here is used after that.
            unsafe {
                std::slice::from_raw_parts(
                    self.base.as_ptr().byte_add(self.page_bytes + offset).cast(),
                    length,
                )
            }
        })
    }

    /// Advances the tail, which lets the kernel reuse those bytes.
    pub fn consume(&mut self, bytes: usize) {
        // SAFETY: the borrow is exclusive, so no slice from `unread` is alive.
        unsafe { self.release(bytes) }
    }

    /// Does the same as [`RingMemory::consume`] through a shared borrow.
    ///
    /// # Safety
    /// No slice that [`RingMemory::unread`] has returned may be used again.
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

impl Drop for RingMemory {
    fn drop(&mut self) {
        // SAFETY: this is the whole of our mapping, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.base, self.page_bytes + self.data_bytes) };
    }
}
