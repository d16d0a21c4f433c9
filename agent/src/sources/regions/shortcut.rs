//! Finds a thread's sheet with no call. In a shared library each use of a thread-local is one, and
//! two of those would take longer than all else that an unmeasured region does.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use super::buffer::Sheet;

/// Only its owner uses it.
#[repr(align(64))]
pub struct Shortcut {
    /// A thread pointer, or 0.
    owner: AtomicUsize,
    /// The lane's sheet, or null while the lane is absent or in use.
    pub sheet: AtomicPtr<Sheet>,
    /// How many more calls pass before a lane with no agent looks at the clock.
    pub respite: AtomicU32,
}

const fn vacant() -> Shortcut {
    Shortcut {
        owner: AtomicUsize::new(0),
        sheet: AtomicPtr::new(ptr::null_mut()),
        respite: AtomicU32::new(0),
    }
}

const TABLE_BITS: u32 = 8;
static TABLE: [Shortcut; 1 << TABLE_BITS] = [const { vacant() }; 1 << TABLE_BITS];

thread_local! {
    /// For a thread whose place in the table is taken.
    static OWN: Shortcut = const { vacant() };
}

/// This thread's pointer and its place; `None` where thread-locals are quick, or it is out of reach.
#[inline(always)]
fn place() -> Option<(usize, &'static Shortcut)> {
    #[cfg(all(feature = "preload", target_arch = "x86_64"))]
    {
        let pointer: usize;
        // SAFETY: the ABI keeps the thread pointer at the start of the segment.
        unsafe {
            std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags))
        };
        Some((pointer, &TABLE[pointer.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - TABLE_BITS)]))
    }
    #[cfg(not(all(feature = "preload", target_arch = "x86_64")))]
    None
}

/// This thread's shortcut, unless finding it takes a call. Callers keep [`by_a_call`] out of line, since
/// the compiler would else make that call every time to spare itself a branch.
#[inline(always)]
pub fn at_hand() -> Option<&'static Shortcut> {
    match place() {
        Some((thread, shortcut)) => (shortcut.owner.load(Relaxed) == thread).then_some(shortcut),
        None => Some(own()),
    }
}

/// This thread's shortcut, if [`at_hand`] has none.
#[inline]
pub fn by_a_call() -> Option<&'static Shortcut> {
    at_hand().is_none().then(own)
}

#[inline]
pub fn find() -> &'static Shortcut {
    at_hand().unwrap_or_else(own)
}

#[inline(always)]
fn own() -> &'static Shortcut {
    // SAFETY: it has no destructor, so it lasts as long as this thread, which no caller lets it leave.
    unsafe { &*OWN.with(ptr::from_ref) }
}

/// While the thread's shortcut is null.
pub fn claim() {
    place().map(|(thread, shortcut)| shortcut.owner.compare_exchange(0, thread, Acquire, Relaxed));
}

pub fn release() {
    find().vacate();
}

/// In a forked child, whose new threads may get the pointers of its parent's.
pub fn release_all() {
    release();
    TABLE.iter().filter(|shortcut| shortcut.owner.load(Relaxed) != 0).for_each(Shortcut::vacate);
}

impl Shortcut {
    fn vacate(&self) {
        self.sheet.store(ptr::null_mut(), Relaxed);
        self.owner.store(0, Release);
    }
}
