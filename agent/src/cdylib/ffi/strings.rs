//! Converts between C strings and Rust's.

use std::ffi::{CString, c_char};

use crate::sources::regions::MAX_NAME_BYTES;

/// The name of a region that was given a null pointer.
pub const NULL_NAME: &[u8] = b"(null)";

/// This is well past every limit on a name or a label, so that a long one is refused by its own limit.
const MAX_STRING_BYTES: usize = 4096;

/// Copies a string, and replaces what is not UTF-8. Returns `None` for null.
///
/// # Safety
/// `text` must be null or a C string.
pub unsafe fn to_string(text: *const c_char) -> Option<String> {
    if text.is_null() {
        return None;
    }
    // SAFETY: it is a C string, and the slice ends before its terminator.
    let bytes = unsafe { std::slice::from_raw_parts(text.cast(), libc::strnlen(text, MAX_STRING_BYTES)) };
    Some(String::from_utf8_lossy(bytes).into())
}

/// Borrows as much of a string as a region's name can hold.
///
/// # Safety
/// `name` must be null, or a C string that stays unchanged for `'a`.
#[inline(always)]
pub unsafe fn region_name<'a>(name: *const c_char) -> &'a [u8] {
    const MAX_SHORT_BYTES: usize = 24;
    if name.is_null() {
        return NULL_NAME;
    }
    // Most names are too short to be worth a call of `strnlen`. The loop is unrolled by hand, because the
    // library is optimized for size.
    // SAFETY: it is a C string, and no byte after its terminator is read.
    unsafe {
        let mut scanned = 0;
        let length = loop {
            if *name.add(scanned) == 0 {
                break scanned;
            } else if *name.add(scanned + 1) == 0 {
                break scanned + 1;
            } else if *name.add(scanned + 2) == 0 {
                break scanned + 2;
            } else if *name.add(scanned + 3) == 0 {
                break scanned + 3;
            }
            scanned += 4;
            if scanned == MAX_SHORT_BYTES {
                break libc::strnlen(name, MAX_NAME_BYTES);
            }
        };
        std::slice::from_raw_parts(name.cast(), length)
    }
}

/// Converts a message for C, without any NUL characters that it has.
pub fn to_c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}
