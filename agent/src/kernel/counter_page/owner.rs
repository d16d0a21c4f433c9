//! Tells, with no system call, whether the caller is the thread that mapped a page. It also limits how many
//! pages a process maps, since each is charged to the user's locked memory.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use nix::sys::resource::Resource;

use crate::kernel::calls::{Kernel, Linux};
use crate::kernel::system::page_bytes;

/// A process's pages take no more than this, and no more than this fraction of `ulimit -l`.
const MAX_MAPPED_BYTES: u64 = 128 << 10;
const LIMIT_DIVISOR: u64 = 8;

/// The last id that a process or a thread was given. A child continues from its parent's.
static LAST_ID: AtomicU64 = AtomicU64::new(0);

static PROCESS: AtomicPtr<ProcessState> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    /// This is 0 until the thread maps a page.
    static THREAD_ID: Cell<u64> = const { Cell::new(0) };
}

/// This lives in memory that the kernel clears in a child. Unlike a fork handler, that also works for a
/// child of a bare `clone`.
#[derive(Debug)]
struct ProcessState {
    /// This is 0 until the process maps a page.
    id: AtomicU64,
    mapped_bytes: AtomicU64,
}

impl ProcessState {
    /// Returns `None` before Linux 4.14, which cannot clear memory in a child.
    fn get() -> Option<&'static Self> {
        if PROCESS.load(Acquire).is_null() {
            let length = NonZeroUsize::new(size_of::<Self>())?;
            let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
            // SAFETY: the kernel chooses the address, so no existing memory is affected.
            let memory = unsafe { mmap_anonymous(None, length, access, MapFlags::MAP_PRIVATE) }.ok()?;
            // SAFETY: the advice concerns only the new mapping.
            let is_advised =
                unsafe { libc::madvise(memory.as_ptr(), length.get(), libc::MADV_WIPEONFORK) } == 0;
            let publish =
                || PROCESS.compare_exchange(ptr::null_mut(), memory.as_ptr().cast(), AcqRel, Acquire);
            if !is_advised || publish().is_err() {
                // SAFETY: nothing else knows of this mapping.
                let _ = unsafe { munmap(memory, length.get()) };
            }
        }
        // SAFETY: the pointer is null, or points to memory that is never unmapped. Zeros are valid atomics.
        unsafe { PROCESS.load(Acquire).as_ref() }
    }
}

fn new_id() -> u64 {
    LAST_ID.fetch_add(1, Relaxed) + 1
}

/// One page of a process's share, and the thread that has taken it.
#[derive(Debug)]
pub struct PageOwner {
    process: &'static ProcessState,
    process_id: u64,
    thread_id: u64,
}

impl PageOwner {
    /// Takes a page for the calling thread, or returns `None` if the process has used up its share.
    pub fn reserve_page() -> Option<Self> {
        let process = ProcessState::get()?;
        // If another thread has given the process an id, that one stays.
        let _ = process.id.compare_exchange(0, new_id(), Relaxed, Relaxed);
        if THREAD_ID.get() == 0 {
            THREAD_ID.set(new_id());
        }
        let bytes = page_bytes() as u64;
        let mapped_bytes = process.mapped_bytes.fetch_add(bytes, Relaxed) + bytes;
        let owner = Self { process, process_id: process.id.load(Relaxed), thread_id: THREAD_ID.get() };
        let share = MAX_MAPPED_BYTES.min(Linux.soft_limit(Resource::RLIMIT_MEMLOCK) / LIMIT_DIVISOR);
        (mapped_bytes <= share).then_some(owner)
    }

    #[inline]
    pub fn is_in_this_process(&self) -> bool {
        self.process.id.load(Relaxed) == self.process_id
    }

    #[inline]
    pub fn is_caller(&self) -> bool {
        self.is_in_this_process() && THREAD_ID.get() == self.thread_id
    }
}

impl Drop for PageOwner {
    fn drop(&mut self) {
        if self.is_in_this_process() {
            self.process.mapped_bytes.fetch_sub(page_bytes() as u64, Relaxed);
        }
    }
}
