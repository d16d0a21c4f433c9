//! Keeps the first panic of any of the agent's threads, for the control thread to report.

use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;

use super::forks::PerProcess;
use super::mailbox::MAILBOX;

static FIRST: PerProcess<Option<String>> = PerProcess::new();

/// Runs `body`. If it panics, this records the panic and returns `None`.
pub fn catch<T>(body: impl FnOnce() -> T) -> Option<T> {
    let payload = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(value) => return Some(value),
        Err(payload) => payload,
    };
    // In a Rust program the panic hook is the program's, so only the message is known.
    record(message_of(&*payload), None);
    None
}

/// Runs `body` on one of the job's threads, which then sees neither a panic nor a change of `errno`.
#[cfg(feature = "preload")]
pub fn catch_on_job_thread(body: impl FnOnce()) {
    let errno = Errno::last_raw();
    catch(body);
    Errno::set_raw(errno);
}

/// Runs `body` on one of the job's threads, and restores `errno`. If it panics, this returns `None`, and
/// only a panic hook learns of it.
pub fn suppress_on_job_thread<T>(body: impl FnOnce() -> Option<T>) -> Option<T> {
    let errno = Errno::last_raw();
    let outcome = catch_unwind(AssertUnwindSafe(body));
    Errno::set_raw(errno);
    outcome.ok().flatten()
}

/// Records panics with their location, and keeps them off the job's standard error. The shared library has
/// a standard library of its own, so the panics of a job that is written in Rust are not affected.
#[cfg(feature = "preload")]
pub fn install_hook() {
    std::panic::set_hook(Box::new(|panic| record(message_of(panic.payload()), panic.location())));
}

fn message_of(payload: &dyn std::any::Any) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

fn record(message: &str, location: Option<&std::panic::Location<'_>>) {
    let location = location.map(|location| format!(" at {location}")).unwrap_or_default();
    FIRST.lock().get_or_insert_with(|| format!("the agent panicked{location}: {message}"));
    MAILBOX.wake();
}

/// Describes the first panic since [`forget`].
pub fn first() -> Option<String> {
    FIRST.lock().clone()
}

/// Discards the recorded panic, so that a new agent starts with none.
pub fn forget() {
    *FIRST.lock() = None;
}
