//! Keeps a forked child from using its parent's state.
//!
//! A child has only the thread that called `fork`, so a lock that another thread held at that moment
//! would never be released.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The number of forks between this process and the one that installed the handler.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// This is null until [`set_child_hook`] is called. It is not a `OnceLock`, which has a lock.
static CHILD_HOOK: AtomicPtr<fn()> = AtomicPtr::new(ptr::null_mut());

/// Installs the fork handler, unless that has been done.
fn install_handler() {
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
        // SAFETY: the pointer is null, or comes from a `'static` reference.
        if let Some(hook) = unsafe { CHILD_HOOK.load(Acquire).as_ref() } {
            hook();
        }
    }
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    if !IS_INSTALLED.swap(true, Relaxed) {
        // SAFETY: the handler only uses atomics and calls the hook, both of which are allowed in a child.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}

/// Arranges for `hook` to run in the child of every later fork, to reset state that no [`PerProcess`]
/// holds. There is one hook, so this replaces any earlier one.
///
/// # Safety
/// `hook` must be safe to run in the child of a process with several threads, so it must take no lock.
pub unsafe fn set_child_hook(hook: &'static fn()) {
    CHILD_HOOK.store(ptr::from_ref(hook).cast_mut(), Release);
    install_handler();
}

/// A value behind a lock that starts from its default in each process. A child leaks its parent's value.
pub struct PerProcess<T>(AtomicPtr<Instance<T>>);

struct Instance<T> {
    /// The [`GENERATION`] of the process that made this instance.
    generation: u32,
    value: Mutex<T>,
}

impl<T: Default + Send> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        install_handler();
        loop {
            let (current, generation) = (self.0.load(Acquire), GENERATION.load(Relaxed));
            // SAFETY: the pointer is null, or points to a box that has been leaked.
            if let Some(instance) = unsafe { current.as_ref() }
                && instance.generation == generation
            {
                return instance.value.lock().unwrap_or_else(PoisonError::into_inner);
            }
            let fresh = Box::leak(Box::new(Instance { generation, value: Mutex::default() }));
            // A thread that loses this race uses the winner's instance on the next pass.
            let _ = self.0.compare_exchange(current, fresh, AcqRel, Acquire);
        }
    }
}
