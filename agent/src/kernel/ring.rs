//! The mapped memory of a perf ring buffer.
//!
//! The kernel writes records at the *head*, and the reader frees them by advancing the *tail*.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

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
pub struct RingMemory(Arc<Mapping>);

#[derive(Debug)]
struct Mapping {
    /// The start of the mapping: a control page, and then the data.
    base: NonNull<c_void>,
    page_bytes: usize,
    data_bytes: usize,
}

// SAFETY: the mapping belongs to this value alone, and to no particular thread.
unsafe impl Send for Mapping {}
// SAFETY: its own methods only load and store atomically.
unsafe impl Sync for Mapping {}

impl Ring {
    /// Implements `Kernel::map_ring`, which is its only caller.
    pub(super) fn map(owner: OwnedFd, data_bytes: usize) -> nix::Result<Self> {
        let page_bytes = page_bytes();
        let length = NonZeroUsize::new(page_bytes + data_bytes).ok_or(nix::Error::EINVAL)?;
        // A writable mapping tells the kernel never to overwrite records that have not been consumed.
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let base = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &owner, 0) }?;
        Ok(Self { memory: RingMemory(Arc::new(Mapping { base, page_bytes, data_bytes })), owner })
    }

    pub fn into_parts(self) -> (OwnedFd, RingMemory) {
        (self.owner, self.memory)
    }
}

impl Mapping {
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

    fn unread_bytes(&self) -> usize {
        let head = self.head().load(Ordering::Acquire);
        (head.wrapping_sub(self.tail().load(Ordering::Relaxed)) as usize).min(self.data_bytes)
    }

    /// Returns the word at a position of the head or the tail.
    fn word_at(&self, position: u64) -> [u8; 8] {
        let offset = self.page_bytes + position as usize % self.data_bytes / 8 * 8;
        // SAFETY: this is an aligned word of the data, which is mapped for as long as `self` lives.
        unsafe { AtomicU64::from_ptr(self.base.as_ptr().byte_add(offset).cast()) }
            .load(Ordering::Relaxed)
            .to_ne_bytes()
    }
}

impl RingMemory {
    /// Returns the size of the data in bytes.
    pub fn capacity(&self) -> usize {
        self.0.data_bytes
    }

    /// Returns the number of bytes that have been written and not yet consumed.
    pub fn unread_bytes(&self) -> usize {
        self.0.unread_bytes()
    }

    pub fn peeker(&self) -> RingPeeker {
        RingPeeker { mapping: Arc::downgrade(&self.0), seen: self.0.head().load(Ordering::Acquire) }
    }

    /// Returns the unread bytes: those up to the ring's end, and those that wrapped to its start.
    pub fn unread(&self) -> [&[u8]; 2] {
        let unread = self.unread_bytes();
        let Mapping { base, page_bytes, data_bytes } = *self.0;
        let start = self.0.tail().load(Ordering::Relaxed) as usize % data_bytes;
        let before_wrap = unread.min(data_bytes - start);
        [(start, before_wrap), (0, unread - before_wrap)].map(|(offset, length)| {
            // SAFETY: the range is inside the data. The kernel has finished writing it, and leaves it
            // alone until the tail moves past it, after which it is not used.
            unsafe { std::slice::from_raw_parts(base.as_ptr().byte_add(page_bytes + offset).cast(), length) }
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
    /// Those bytes of a slice that [`RingMemory::unread`] has returned must not be used again.
    pub unsafe fn release(&self, bytes: usize) {
        let tail = self.0.tail().load(Ordering::Relaxed);
        self.0.tail().store(tail.wrapping_add(bytes as u64), Ordering::Release);
    }
}

/// Looks at the new records of a ring that another thread consumes. It does not keep the ring mapped.
pub struct RingPeeker {
    mapping: Weak<Mapping>,
    /// The head as of the last look.
    seen: u64,
}

impl RingPeeker {
    pub fn is_open(&self) -> bool {
        self.mapping.strong_count() > 0
    }

    pub fn has_news(&self) -> bool {
        self.mapping.upgrade().is_some_and(|mapping| mapping.head().load(Ordering::Acquire) != self.seen)
    }

    /// Whether a quarter of the ring is unread.
    pub fn is_filling(&self) -> bool {
        self.mapping.upgrade().is_some_and(|mapping| mapping.unread_bytes() >= mapping.data_bytes / 4)
    }

    /// Copies the beginning of the newest record of type `kind` that is neither seen nor consumed, and returns
    /// what it has filled. If the record is consumed and overwritten meanwhile, the copy is of other records.
    pub fn copy_newest<'a>(&mut self, kind: u32, into: &'a mut [[u8; 8]]) -> Option<&'a [u8]> {
        let mapping = self.mapping.upgrade()?;
        let head = mapping.head().load(Ordering::Acquire);
        let mut position =
            std::mem::replace(&mut self.seen, head).max(mapping.tail().load(Ordering::Relaxed));
        let mut newest = None;
        while position < head {
            let header @ [.., low, high] = mapping.word_at(position);
            let length = u16::from_ne_bytes([low, high]).max(8);
            if header.starts_with(&kind.to_ne_bytes()) {
                newest = Some((position, usize::from(length)));
            }
            position += u64::from(length);
        }
        let (position, length) = newest?;
        let words = into.len().min(length / 8);
        for (index, word) in (0..).zip(&mut into[..words]) {
            *word = mapping.word_at(position + 8 * index);
        }
        Some(into[..words].as_flattened())
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of our mapping, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.base, self.page_bytes + self.data_bytes) };
    }
}
