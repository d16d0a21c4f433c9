//! The C functions that count events with no agent.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::hint::black_box;
use std::ptr;
use std::sync::OnceLock;

use super::errors::{non_null, run_to_status};
use super::strings;
use crate::api::counters::{Count, Counters};
use crate::api::error::Error;
use crate::api::instruction_counter::Interval;

const THIS_THREAD: c_int = 0;
const WHOLE_PROCESS: c_int = 1;

/// The `perftap_count` of `perftap.h`.
#[repr(C)]
pub struct CCount {
    why: *const c_char,
    value: u64,
    share_of_time: f64,
    is_user_only: c_int,
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<CCount>() == 32);

impl From<&Count> for CCount {
    fn from(count: &Count) -> Self {
        let (value, why) = match &count.value {
            Ok(value) => (*value, ptr::null()),
            Err(error) => (0, intern(&error.to_string()).as_ptr()),
        };
        Self { why, value, share_of_time: count.share_of_time, is_user_only: count.is_user_only.into() }
    }
}

/// An append-only list of distinct messages.
struct MessageList(OnceLock<(CString, Box<MessageList>)>);

/// Returns a copy of `message` that is never freed, since callers print it after they have closed their
/// counters. There are few distinct messages.
fn intern(message: &str) -> &'static CStr {
    static MESSAGES: MessageList = MessageList(OnceLock::new());
    let (message, mut list) = (strings::to_c_string(message), &MESSAGES);
    loop {
        match list.0.get_or_init(|| (message.clone(), Box::new(MessageList(OnceLock::new())))) {
            (known, _) if *known == message => return known,
            (_, rest) => list = rest,
        }
    }
}

/// Opens a set of counters, and stores it in `counters`.
///
/// # Safety
/// `names` must be null or point to `length` pointers, each of which is null or a C string. `counters` must
/// be null or valid for a write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_counters_open(
    names: *const *const c_char,
    length: usize,
    scope: c_int,
    counters: *mut *mut Counters,
) -> c_int {
    let open = |names: &[String]| match scope {
        THIS_THREAD => Counters::for_thread(names),
        WHOLE_PROCESS => Counters::for_process(names),
        _ => Err(Error::Setting("the scope is neither PERFTAP_THIS_THREAD nor PERFTAP_WHOLE_PROCESS".into())),
    };
    // SAFETY: the caller meets the same conditions.
    unsafe { open_into(names, length, &open, counters) }
}

/// Opens a set of counters on a whole CPU, and stores it in `counters`.
///
/// # Safety
/// The requirements of [`perftap_counters_open`] apply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_counters_open_cpu(
    names: *const *const c_char,
    length: usize,
    cpu: c_uint,
    counters: *mut *mut Counters,
) -> c_int {
    // SAFETY: the caller meets the same conditions.
    unsafe { open_into(names, length, &|names| Counters::for_cpu(names, cpu), counters) }
}

/// # Safety
/// The requirements of [`perftap_counters_open`] apply.
unsafe fn open_into(
    names: *const *const c_char,
    length: usize,
    open: &impl Fn(&[String]) -> Result<Counters, Error>,
    counters: *mut *mut Counters,
) -> c_int {
    run_to_status(|| {
        let counters = non_null(counters)?;
        let length = if names.is_null() { 0 } else { length };
        // SAFETY: the caller gives `length` pointers, each of which is null or a C string.
        let name_at = |index| unsafe { strings::to_string(*names.add(index)) }.unwrap_or_default();
        let names: Vec<String> = (0..length).map(name_at).collect();
        let opened = Box::into_raw(Box::new(open(&names)?));
        // The constructor has faulted in the code that counts, but these wrappers can be on other pages.
        let enable: unsafe extern "C" fn(*mut Counters) -> c_int = perftap_counters_enable;
        let disable: unsafe extern "C" fn(*mut Counters, *mut CCount, usize) -> c_int =
            perftap_counters_disable;
        // SAFETY: the set is open and not shared yet, and the caller gives a place for it.
        unsafe {
            black_box(enable)(opened);
            black_box(disable)(opened, ptr::null_mut(), 0);
            counters.write(opened);
        }
        Ok(())
    })
}

/// Begins an interval of counting.
///
/// # Safety
/// `counters` must be null, or an open set that no other thread is using.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_counters_enable(counters: *mut Counters) -> c_int {
    // SAFETY: the caller has the set to itself.
    run_to_status(|| unsafe { non_null(counters)?.as_mut() }.enable())
}

/// Ends the innermost interval, and stores up to `length` counts in the order of their names.
///
/// # Safety
/// `counters` must be null, or an open set that no other thread is using. `counts` must be null, or valid
/// for writes of `length` counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_counters_disable(
    counters: *mut Counters,
    counts: *mut CCount,
    length: usize,
) -> c_int {
    run_to_status(|| {
        // SAFETY: the caller has the set to itself.
        let counted = unsafe { non_null(counters)?.as_mut() }.disable()?;
        for (index, count) in counted.iter().enumerate().take(length) {
            // SAFETY: the caller has room for `length` counts.
            unsafe { non_null(counts)?.add(index).write(count.into()) };
        }
        Ok(())
    })
}

/// Closes a set of counters.
///
/// # Safety
/// `counters` must be null, or an open set that is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_counters_close(counters: *mut Counters) {
    if !counters.is_null() {
        // SAFETY: `perftap_counters_open` has leaked this box, and the caller gives it up.
        drop(unsafe { Box::from_raw(counters) });
    }
}

/// Starts to count this thread's instructions, and stores a handle for [`perftap_instructions_end`].
///
/// # Safety
/// `handle` must be null or valid for a write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_instructions_start(handle: *mut *mut Interval) -> c_int {
    // This is kept apart so that few registers are restored after the reading.
    #[inline(never)]
    unsafe fn open(handle: *mut *mut Interval) -> c_int {
        run_to_status(|| {
            let handle = non_null(handle)?;
            // SAFETY: the caller gives a place for the handle.
            unsafe { handle.write(Box::into_raw(Interval::open()?)) };
            Ok(())
        })
    }
    // SAFETY: the caller meets the same conditions.
    let status = unsafe { open(handle) };
    if status == 0 {
        // SAFETY: `open` has just stored a leaked box there.
        unsafe { (**handle).read_start() };
    }
    status
}

/// Stores the number of instructions in `count`. This frees the handle, whatever it returns.
///
/// # Safety
/// `handle` must be null, or come from [`perftap_instructions_start`] and not be used again. `count` must be
/// null or valid for a write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn perftap_instructions_end(handle: *mut Interval, count: *mut u64) -> c_int {
    // This is kept apart so that few registers are saved before the reading.
    #[inline(never)]
    unsafe fn finish(handle: *mut Interval, count: *mut u64) -> c_int {
        run_to_status(|| {
            // SAFETY: `perftap_instructions_start` has leaked this box, and the caller gives it up.
            let instructions = unsafe { Box::from_raw(non_null(handle)?.as_ptr()) }.finish()?;
            // SAFETY: the caller gives a place for the count.
            unsafe { non_null(count)?.write(instructions) };
            Ok(())
        })
    }
    // SAFETY: the pointer is null, or points to a box that the caller has to itself.
    if let Some(interval) = unsafe { handle.as_mut() } {
        interval.read_end();
    }
    // SAFETY: the caller meets the same conditions.
    unsafe { finish(handle, count) }
}
