//! State that a forked child must not inherit, since its locks may be held by threads it lacks.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Has the children of later forks start afresh.
pub fn watch() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
        crate::sources::regions::forget_parent();
    }
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.swap(true, Relaxed) {
        // SAFETY: the handler only stores to atomics and thread-locals, which is allowed there.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}

/// A value behind a lock, which is made anew in each process. A parent's is never dropped.
pub struct PerProcess<T>(AtomicPtr<(u32, Mutex<T>)>);

impl<T: Default + Send> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        watch();
        loop {
            let (current, forks) = (self.0.load(Acquire), FORKS.load(Relaxed));
            // SAFETY: it is null, or a box that has been leaked.
            if let Some((_, value)) = unsafe { current.as_ref() }.filter(|(made, _)| *made == forks) {
                return value.lock().unwrap_or_else(PoisonError::into_inner);
            }
            let fresh = Box::leak(Box::new((forks, Mutex::default())));
            let _ = self.0.compare_exchange(current, fresh, AcqRel, Acquire);
        }
    }
}
