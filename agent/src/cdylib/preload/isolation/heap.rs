//! The library's own heap, which is Rust's global allocator there. It is dlmalloc on pages of its own, and it
//! avoids aborting the job when memory runs out.
//!
//! When `mmap` fails, the heap first uses its spare mapping. After that, an agent's thread waits for memory,
//! and a thread of the job takes from the emergency arena. Only when that is empty does an allocation fail.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::{Cell, UnsafeCell};
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dlmalloc::Dlmalloc;

use crate::kernel::page_bytes;
use crate::runtime::{memory, threads};

/// An agent holds this much unused address space, so that it can still close its window when `mmap` fails.
const SPARE_BYTES: usize = 512 * 1024;

/// The job's threads cannot wait for memory, so this much is set aside for the hooks and the C API.
const EMERGENCY_BYTES: usize = 128 * 1024;

/// Freeing a block of this size gives unused pages back to the kernel.
const TRIM_BYTES: usize = 128 * 1024;

const RETRY_DELAY: Duration = Duration::from_millis(10);

#[global_allocator]
static HEAP: Heap = Heap {
    lock: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
    forking_thread: AtomicUsize::new(0),
    blocks: UnsafeCell::new(Dlmalloc::new_with_allocator(PageSource { spare: Cell::new(None) })),
};

/// This is separate from [`HEAP`], so that it is all zeros and takes no room in the file.
static EMERGENCY: EmergencyArena =
    EmergencyArena { bytes: UnsafeCell::new([0; EMERGENCY_BYTES]), used: AtomicUsize::new(0) };

struct Heap {
    lock: UnsafeCell<libc::pthread_mutex_t>,
    /// The thread that holds the lock across a `fork`, or 0. The job's fork handlers may allocate on it.
    forking_thread: AtomicUsize,
    blocks: UnsafeCell<Dlmalloc<PageSource>>,
}

// SAFETY: `blocks` is used only under the lock.
unsafe impl Sync for Heap {}

/// Returns a number that identifies the calling thread, and is never 0.
fn this_thread() -> usize {
    // SAFETY: the call has no requirements.
    unsafe { libc::pthread_self() as usize }
}

/// Makes `fork` hold the heap's lock, so that the child gets a heap that no thread was changing.
pub fn install_fork_handlers() {
    extern "C" fn before() {
        // SAFETY: the mutex is initialized, and `after` unlocks it on this thread.
        unsafe { libc::pthread_mutex_lock(HEAP.lock.get()) };
        HEAP.forking_thread.store(this_thread(), Relaxed);
    }
    extern "C" fn after() {
        HEAP.forking_thread.store(0, Relaxed);
        // SAFETY: `before` has locked it on this thread, or on its counterpart in the parent.
        unsafe { libc::pthread_mutex_unlock(HEAP.lock.get()) };
    }
    // SAFETY: the handlers use only the mutex and an atomic, and the library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
}

impl Heap {
    fn with_lock<T>(&self, work: impl FnOnce(&mut Dlmalloc<PageSource>) -> T) -> T {
        let forking_thread = self.forking_thread.load(Relaxed);
        let is_held = forking_thread != 0 && forking_thread == this_thread();
        // SAFETY: this thread holds the lock while it uses the blocks, and `work` does not allocate.
        unsafe {
            if !is_held {
                libc::pthread_mutex_lock(self.lock.get());
            }
            let outcome = work(&mut *self.blocks.get());
            if !is_held {
                libc::pthread_mutex_unlock(self.lock.get());
            }
            outcome
        }
    }
}

// SAFETY: dlmalloc and the emergency arena both give disjoint blocks of the size and alignment asked for.
unsafe impl GlobalAlloc for Heap {
    /// Rust aborts the process when an allocation fails, so the agent's threads wait instead.
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        loop {
            // SAFETY: the caller gives a layout that is not empty.
            let block = self.with_lock(|blocks| unsafe { blocks.malloc(layout.size(), layout.align()) });
            if !block.is_null() {
                return block;
            }
            if !threads::is_agent_thread() {
                return EMERGENCY.allocate(layout);
            }
            std::thread::sleep(RETRY_DELAY);
        }
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if EMERGENCY.contains(block) {
            return;
        }
        // SAFETY: the caller gives a block of this heap, with its layout.
        self.with_lock(|blocks| unsafe {
            blocks.free(block, layout.size(), layout.align());
            if layout.size() >= TRIM_BYTES {
                blocks.trim(TRIM_BYTES);
            }
        });
    }
}

/// Maps and unmaps pages for dlmalloc.
struct PageSource {
    /// A mapping of [`SPARE_BYTES`] that is used only once `mmap` has failed.
    spare: Cell<Option<*mut u8>>,
}

// SAFETY: the spare mapping belongs to no particular thread.
unsafe impl Send for PageSource {}

// SAFETY: each result is a fresh anonymous mapping of the size that is returned with it.
unsafe impl dlmalloc::Allocator for PageSource {
    fn alloc(&self, bytes: usize) -> (*mut u8, usize, u32) {
        if let Ok(pages) = memory::map(bytes) {
            if self.spare.get().is_none() && threads::is_agent_thread() {
                self.spare.set(memory::map(SPARE_BYTES).ok());
            }
            return (pages, bytes, 0);
        }
        memory::HAS_RUN_OUT.store(true, Relaxed);
        let spare = if bytes <= SPARE_BYTES { self.spare.take() } else { None };
        spare.map_or((ptr::null_mut(), 0, 0), |pages| (pages, SPARE_BYTES, 0))
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, pages: *mut u8, old_bytes: usize, new_bytes: usize) -> bool {
        self.free(pages.wrapping_add(new_bytes), old_bytes - new_bytes)
    }

    fn free(&self, pages: *mut u8, bytes: usize) -> bool {
        // SAFETY: dlmalloc gives back only pages that it got from `alloc` and no longer uses.
        unsafe { memory::unmap(pages, bytes) }
    }

    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        page_bytes()
    }
}

/// Memory that is handed out once and never reused.
struct EmergencyArena {
    bytes: UnsafeCell<[u8; EMERGENCY_BYTES]>,
    used: AtomicUsize,
}

// SAFETY: each caller gets a range of its own.
unsafe impl Sync for EmergencyArena {}

impl EmergencyArena {
    fn allocate(&self, layout: Layout) -> *mut u8 {
        let padded_bytes = layout.size() + layout.align();
        let fits = |used: usize| used.checked_add(padded_bytes).filter(|end| *end <= EMERGENCY_BYTES);
        let Ok(offset) = self.used.fetch_update(Relaxed, Relaxed, fits) else { return ptr::null_mut() };
        let start = self.bytes.get().cast::<u8>().wrapping_add(offset);
        start.map_addr(|address| address.next_multiple_of(layout.align()))
    }

    fn contains(&self, block: *mut u8) -> bool {
        block.addr().wrapping_sub(self.bytes.get().addr()) < EMERGENCY_BYTES
    }
}
