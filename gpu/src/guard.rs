//! Keeps a fault of perftap's from reaching the job, whose threads run most of this crate.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use nix::errno::Errno;

static FIRST_PANIC: OnceLock<String> = OnceLock::new();

/// Runs `body` and restores `errno`. Returns `None` if it panics.
pub fn guarded<T>(body: impl FnOnce() -> T) -> Option<T> {
    let errno = Errno::last_raw();
    let outcome = catch_unwind(AssertUnwindSafe(body));
    Errno::set_raw(errno);
    outcome.ok()
}

/// Keeps panics off the job's standard error. The library has a standard library of its own, so those of a job that
/// is written in Rust are not affected.
pub fn install_panic_hook() {
    std::panic::set_hook(Box::new(|panic| {
        FIRST_PANIC.get_or_init(|| panic.to_string().replace('\n', " "));
    }));
}

pub fn first_panic() -> Option<&'static str> {
    FIRST_PANIC.get().map(String::as_str)
}

/// A panic is reported in the recording, and must not make every later call panic too.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
