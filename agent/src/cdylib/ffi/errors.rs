//! Reports errors to C, as a negative status and a message for the calling thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::ptr::NonNull;

use super::strings::to_c_string;
use crate::api::error::Error;
use crate::cdylib::preload::lifecycle;
use crate::runtime::panics;

// These are the `PERFTAP_ERROR_` constants of `perftap.h`.
const ERROR_SYSTEM: c_int = -1;
const ERROR_ARGUMENT: c_int = -2;
const ERROR_NO_AGENT: c_int = -3;
const ERROR_NO_ANSWER: c_int = -4;
const ERROR_UNAVAILABLE: c_int = -5;
const ERROR_MISUSE: c_int = -6;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function, and returns its status. A panic becomes an error.
pub fn run_to_status(body: impl FnOnce() -> Result<(), Error>) -> c_int {
    lifecycle::prepare_runtime();
    let panicked =
        || Err(Error::System(format!("{}; please report that", panics::first().unwrap_or_default())));
    let Err(error) = panics::catch(body).unwrap_or_else(panicked) else { return 0 };
    let _ = LAST_ERROR.try_with(|last| last.replace(to_c_string(&error.to_string())));
    match error {
        Error::AlreadyRunning | Error::System(_) => ERROR_SYSTEM,
        Error::Setting(_) | Error::NoEvent | Error::UnknownEvent(_) | Error::DuplicateEvent(_) => {
            ERROR_ARGUMENT
        }
        Error::NoAgent => ERROR_NO_AGENT,
        Error::NoAnswer(_) => ERROR_NO_ANSWER,
        Error::Unavailable { .. } => ERROR_UNAVAILABLE,
        Error::Misuse(_) => ERROR_MISUSE,
    }
}

/// Fails if a pointer that must not be null is.
pub fn non_null<T>(pointer: *mut T) -> Result<NonNull<T>, Error> {
    NonNull::new(pointer)
        .ok_or_else(|| Error::Setting("a pointer is null where perftap.h needs one; pass it".into()))
}

/// Returns the message of this thread's latest error. It stays valid until the next error.
#[unsafe(no_mangle)]
pub extern "C" fn perftap_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
