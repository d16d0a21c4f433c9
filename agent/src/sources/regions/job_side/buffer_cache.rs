//! Finds the calling thread's region buffer without a function call.
//!
//! In a shared library each use of a thread-local is a call to `__tls_get_addr`, and two of those take
//! longer than everything else that a region does outside a window. So there a thread keeps a pointer to
//! its buffer in a global table, which is indexed by a hash of the thread pointer. A thread whose entry
//! is taken falls back on a thread-local, and so does every thread in other builds.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use crate::sources::regions::shared::buffer::{IDLE, NO_AGENT, RegionBuffer};

/// Each entry has a cache line to itself, since its owner writes to it.
#[repr(align(64))]
struct CacheEntry {
    /// The thread pointer of the thread that uses this entry of the table, or 0.
    owner: AtomicUsize,
    /// The thread's buffer. This is null if the thread has no region stack, or is in the slow path.
    buffer: AtomicPtr<RegionBuffer>,
    /// How many more calls a thread with no agent makes before it takes the slow path to look for one.
    calls_to_skip: AtomicU32,
}

impl CacheEntry {
    const fn vacant() -> Self {
        Self {
            owner: AtomicUsize::new(0),
            buffer: AtomicPtr::new(ptr::null_mut()),
            calls_to_skip: AtomicU32::new(0),
        }
    }

    fn vacate(&self) {
        self.buffer.store(ptr::null_mut(), Relaxed);
        self.owner.store(0, Release);
    }
}

const TABLE_BITS: u32 = 8;
static TABLE: [CacheEntry; 1 << TABLE_BITS] = [const { CacheEntry::vacant() }; 1 << TABLE_BITS];

thread_local! {
    static FALLBACK: CacheEntry = const { CacheEntry::vacant() };
}

/// Returns the thread pointer, or `None` in a build where thread-locals are fast or it cannot be read.
#[inline(always)]
fn thread_pointer() -> Option<usize> {
    #[cfg(all(feature = "preload", target_arch = "x86_64"))]
    {
        let pointer: usize;
        // SAFETY: the ABI keeps the thread pointer at the start of the segment.
        unsafe {
            std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags))
        };
        Some(pointer)
    }
    #[cfg(all(feature = "preload", target_arch = "aarch64"))]
    {
        let pointer: usize;
        // SAFETY: the ABI keeps the thread pointer in this register, which any thread may read.
        unsafe {
            std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags))
        };
        Some(pointer)
    }
    #[cfg(not(all(feature = "preload", any(target_arch = "x86_64", target_arch = "aarch64"))))]
    None
}

#[inline(always)]
fn table_entry(thread_pointer: usize) -> &'static CacheEntry {
    const GOLDEN_RATIO: usize = 0x9e37_79b9_7f4a_7c15_u64 as usize;
    &TABLE[thread_pointer.wrapping_mul(GOLDEN_RATIO) >> (usize::BITS - TABLE_BITS)]
}

/// The calling thread's entry. It is neither `Send` nor `Sync`, since the entry may be a thread-local.
#[derive(Clone, Copy)]
pub struct BufferCache(*const CacheEntry);

impl BufferCache {
    /// Returns the calling thread's cache, unless finding it would take a call.
    #[inline(always)]
    pub fn without_call() -> Option<Self> {
        let Some(thread) = thread_pointer() else { return Some(Self::fallback()) };
        let entry = table_entry(thread);
        if entry.owner.load(Relaxed) == thread { Some(Self(entry)) } else { None }
    }

    /// Returns the calling thread's cache if [`Self::without_call`] does not. Callers must keep this out of
    /// line, or the compiler would make the call every time to save a branch.
    #[inline]
    pub fn only_with_call() -> Option<Self> {
        Self::without_call().is_none().then(Self::fallback)
    }

    #[inline]
    pub fn current() -> Self {
        Self::without_call().unwrap_or_else(Self::fallback)
    }

    #[inline(always)]
    fn fallback() -> Self {
        Self(FALLBACK.with(ptr::from_ref))
    }

    #[inline(always)]
    fn entry(&self) -> &CacheEntry {
        // SAFETY: the entry is a static, or a thread-local with no destructor. That lasts as long as its
        // thread, which `self` cannot leave.
        unsafe { &*self.0 }
    }

    #[inline(always)]
    pub fn buffer(&self) -> Option<&RegionBuffer> {
        // SAFETY: the pointer is null, or the caller of `set` keeps the buffer mapped.
        unsafe { self.entry().buffer.load(Relaxed).as_ref() }
    }

    /// Returns the thread's buffer if the fast path may use it, which is while no agent wants anything.
    #[inline(always)]
    pub fn idle_buffer(&self) -> Option<&RegionBuffer> {
        let (entry, buffer) = (self.entry(), self.buffer()?);
        match buffer.mode.load(Relaxed) {
            IDLE => {}
            NO_AGENT => entry.calls_to_skip.store(entry.calls_to_skip.load(Relaxed).checked_sub(1)?, Relaxed),
            _ => return None,
        }
        Some(buffer)
    }

    /// Lets the fast path use `buffer`.
    ///
    /// # Safety
    /// The buffer must stay mapped until the cache has been cleared or released, and until no reference
    /// from [`Self::buffer`] is left.
    pub unsafe fn set(self, buffer: &RegionBuffer, calls_to_skip: u32) {
        self.entry().buffer.store(ptr::from_ref(buffer).cast_mut(), Relaxed);
        self.entry().calls_to_skip.store(calls_to_skip, Relaxed);
    }

    pub fn clear(self) {
        self.entry().buffer.store(ptr::null_mut(), Relaxed);
    }

    pub fn is_set(self) -> bool {
        !self.entry().buffer.load(Relaxed).is_null()
    }
}

/// Takes the calling thread's entry in the table, if that is free. The thread's cache must be clear.
pub fn claim() {
    if let Some(thread) = thread_pointer() {
        let _ = table_entry(thread).owner.compare_exchange(0, thread, Acquire, Relaxed);
    }
}

/// Clears the calling thread's cache, and frees its entry for other threads.
pub fn release() {
    BufferCache::current().entry().vacate();
}

/// Frees every entry in a forked child, whose new threads may get the thread pointers of its parent's.
pub fn release_all() {
    release();
    for entry in &TABLE {
        // A free entry is not written to, so that its page need not be copied.
        if entry.owner.load(Relaxed) != 0 {
            entry.vacate();
        }
    }
}
