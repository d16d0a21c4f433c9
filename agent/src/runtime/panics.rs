//! Keeps the first panic of any of the agent's threads, for the control thread to report.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::forks::PerProcess;
use super::mailbox::MAILBOX;

static FIRST: PerProcess<Option<String>> = PerProcess::new();

/// Returns `None` if `body` has panicked.
pub fn catch<T>(body: impl FnOnce() -> T) -> Option<T> {
    let payload = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(value) => return Some(value),
        Err(payload) => payload,
    };
    // In a Rust program the panic hook is the program's, so only the message is known.
    record(message_of(&*payload), None);
    None
}

/// Records panics with their place, and keeps them off the job's standard error. The library has a
/// standard library of its own, so the panics of a job that is written in Rust are not affected.
#[cfg(feature = "preload")]
pub fn install_hook() {
    std::panic::set_hook(Box::new(|panic| record(message_of(panic.payload()), panic.location())));
}

fn message_of(payload: &dyn std::any::Any) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

fn record(message: &str, place: Option<&std::panic::Location<'_>>) {
    let place = place.map(|place| format!(" at {place}")).unwrap_or_default();
    FIRST.lock().get_or_insert_with(|| format!("the agent panicked{place}: {message}"));
    MAILBOX.wake();
}

/// Describes the first panic since [`forget`].
pub fn first() -> Option<String> {
    FIRST.lock().clone()
}

pub fn forget() {
    *FIRST.lock() = None;
}
