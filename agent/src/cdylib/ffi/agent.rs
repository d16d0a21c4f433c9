//! The C functions that start and end an agent, and open and close windows.

use std::ffi::{c_char, c_int};
use std::os::unix::ffi::OsStrExt;

use super::errors::{non_null, run_to_status};
use super::strings;
use crate::api::window;
use crate::cdylib::preload::lifecycle;

/// The handle of a window that somebody else had opened, and that closing must leave open.
const NOT_OUR_WINDOW: u64 = 0;

/// The size of a path with its terminator, which is Linux's `PATH_MAX`.
const PATH_BYTES: usize = 4096;

/// The `perftap_window_location` of `perftap.h`.
#[repr(C)]
pub struct WindowLocation {
    number: u32,
    directory: [u8; PATH_BYTES],
}

/// Gives this process an agent, unless it has one.
///
/// # Safety
/// `session` must be null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_init(session: *const c_char) -> c_int {
    // SAFETY: the caller gives null or a C string.
    run_to_status(|| lifecycle::start_requested_agent(unsafe { strings::to_string(session) }.as_deref()))
}

/// Ends the agent that [`perftap_init`] has started.
#[unsafe(no_mangle)]
pub extern "C" fn perftap_shutdown() {
    run_to_status(|| {
        lifecycle::end_requested_agent();
        Ok(())
    });
}

/// Opens a window, as `perftap start` does.
///
/// # Safety
/// `label` must be null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_start(label: *const c_char) -> c_int {
    // SAFETY: the caller gives null or a C string.
    run_to_status(|| window::start(unsafe { strings::to_string(label) }.as_deref()))
}

/// Closes the open window, as `perftap stop` does.
#[unsafe(no_mangle)]
pub extern "C" fn perftap_stop() -> c_int {
    run_to_status(window::stop)
}

/// Opens a window, and stores a handle for [`perftap_window_close`].
///
/// # Safety
/// `label` must be null or a C string, and `handle` must be null or valid for a write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_window_open(label: *const c_char, handle: *mut u64) -> c_int {
    // SAFETY: the caller's promises are the same, and the location may be null.
    unsafe { perftap_window_open_located(label, handle, std::ptr::null_mut()) }
}

/// Opens a window like [`perftap_window_open`], and stores where it is recorded.
///
/// # Safety
/// `label` must be null or a C string. `handle` and `location` must each be null or valid for a write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_window_open_located(
    label: *const c_char,
    handle: *mut u64,
    location: *mut WindowLocation,
) -> c_int {
    run_to_status(|| {
        let handle = non_null(handle)?;
        // SAFETY: the caller gives null or a C string.
        let opened = window::open(unsafe { strings::to_string(label) }.as_deref())?;
        // SAFETY: the caller gives a place for the handle.
        unsafe { handle.write(opened.order_id.unwrap_or(NOT_OUR_WINDOW)) };
        if !location.is_null() {
            let path = opened.output.as_os_str().as_bytes();
            // SAFETY: the caller gives a place for the location, and the copy leaves its last byte 0.
            unsafe {
                location.write_bytes(0, 1);
                (*location).number = opened.number.map_or(0, |number| number.0);
                let directory = (&raw mut (*location).directory).cast::<u8>();
                directory.copy_from_nonoverlapping(path.as_ptr(), path.len().min(PATH_BYTES - 1));
            }
        }
        Ok(())
    })
}

/// Closes the window of a handle, if [`perftap_window_open`] has opened it and it is still open.
#[unsafe(no_mangle)]
pub extern "C" fn perftap_window_close(handle: u64) -> c_int {
    run_to_status(|| if handle == NOT_OUR_WINDOW { Ok(()) } else { window::close(Some(handle)) })
}
