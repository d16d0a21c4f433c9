//! Turns NVTX's ranges and marks into regions.
//!
//! NVTX is a header that is compiled into each library that uses it. At its first call it loads the library
//! that `NVTX_INJECTION64_PATH` names, and lets that fill in its tables of callbacks.
//!
//! Every callback that takes a message has the same safety contract as [`NvtxMessage::name`].

use std::borrow::Cow;
use std::collections::HashSet;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};

use super::push_pop;
use super::strings::{NULL_NAME, region_name};
use crate::runtime::forks::PerProcess;
use crate::sources::regions::MAX_NAME_BYTES;
use crate::sources::regions::job_side::ranges;

/// Registered strings and domains are never freed, so their number is limited.
const MAX_REGISTERED: usize = 1 << 16;

/// `NVTX_ETID_CALLBACKS`.
const CALLBACKS_TABLE: u32 = 1;
/// `NVTX_CB_MODULE_CORE` and `NVTX_CB_MODULE_CORE2`.
const CORE_MODULE: c_int = 1;
const DOMAINS_MODULE: c_int = 5;
/// The values of `nvtxMessageType_t`.
const ASCII_MESSAGE: i32 = 1;
const WIDE_MESSAGE: i32 = 2;
const REGISTERED_MESSAGE: i32 = 3;

const DEFAULT_DOMAIN: usize = 0;

/// NVTX's `NvtxExportTableCallbacks`.
#[repr(C)]
pub struct ExportTable {
    size: usize,
    get_module_functions:
        Option<unsafe extern "C" fn(c_int, *mut *const *mut *const c_void, *mut c_uint) -> c_int>,
}

/// NVTX's `nvtxEventAttributes_t`. Its `size` says how much of it the caller's version has.
#[repr(C)]
struct EventAttributes {
    version: u16,
    size: u16,
    category_colour_and_payload: [u32; 7],
    message_type: i32,
    message: *const c_void,
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<EventAttributes>() == 48);

// NVTX has most calls in three forms, whose names end in `A`, `W` and `Ex`.
type Ascii = *const c_char;
type Wide = *const libc::wchar_t;
type Extended = *const EventAttributes;

/// One of the forms in which NVTX passes a name.
trait NvtxMessage: Copy {
    /// # Safety
    /// The pointer must be null, or point to what NVTX documents for its type, which must live for `'a`.
    unsafe fn name<'a>(self) -> Cow<'a, [u8]>;
}

impl NvtxMessage for Ascii {
    unsafe fn name<'a>(self) -> Cow<'a, [u8]> {
        // SAFETY: the caller gives null or a C string.
        unsafe { region_name(self) }.into()
    }
}

impl NvtxMessage for Wide {
    unsafe fn name<'a>(self) -> Cow<'a, [u8]> {
        if self.is_null() {
            return NULL_NAME.into();
        }
        let mut name = String::new();
        for index in 0..MAX_NAME_BYTES {
            // SAFETY: the caller gives a wide C string, and the loop stops at its terminator.
            match unsafe { *self.add(index) } {
                0 => break,
                unit => name.push(
                    char::from_u32(u32::from_ne_bytes(unit.to_ne_bytes()))
                        .unwrap_or(char::REPLACEMENT_CHARACTER),
                ),
            }
        }
        name.into_bytes().into()
    }
}

impl NvtxMessage for Extended {
    unsafe fn name<'a>(self) -> Cow<'a, [u8]> {
        // SAFETY: every version of the struct starts with its size, and the rest is read only if it is
        // there. The message is of the type that the struct says.
        unsafe {
            if self.is_null() || usize::from((*self).size) < size_of::<EventAttributes>() {
                return NULL_NAME.into();
            }
            let message = (*self).message;
            match (*self).message_type {
                // The handle that `register` returns for a string is the address of its text.
                ASCII_MESSAGE | REGISTERED_MESSAGE => message.cast::<c_char>().name(),
                WIDE_MESSAGE => message.cast::<libc::wchar_t>().name(),
                _ => NULL_NAME.into(),
            }
        }
    }
}

unsafe extern "C" fn mark<M: NvtxMessage>(message: M) {
    // SAFETY: the caller gives a valid message.
    push_pop::mark(&unsafe { message.name() });
}

unsafe extern "C" fn start_range<M: NvtxMessage>(message: M) -> u64 {
    // SAFETY: the caller gives a valid message.
    ranges::start(&unsafe { message.name() }, None)
}

extern "C" fn end_range(id: u64) {
    ranges::end(id);
}

unsafe extern "C" fn push<M: NvtxMessage>(message: M) -> c_int {
    // SAFETY: the caller gives a valid message.
    push_pop::push(DEFAULT_DOMAIN, &unsafe { message.name() })
}

extern "C" fn pop() -> c_int {
    push_pop::pop(DEFAULT_DOMAIN)
}

/// Registers a string or creates a domain. Equal names get the same handle, which points to a copy.
unsafe extern "C" fn register<M: NvtxMessage>(message: M) -> *const c_char {
    static REGISTERED: PerProcess<HashSet<&'static CStr>> = PerProcess::new();
    // SAFETY: the caller gives a valid message.
    let name = CString::new(unsafe { message.name() }).unwrap_or_default();
    let mut registered = REGISTERED.lock();
    if let Some(known) = registered.get(&*name) {
        return known.as_ptr();
    }
    if registered.len() == MAX_REGISTERED {
        return c"(past 65,536 registered names)".as_ptr();
    }
    let copy: &CStr = Box::leak(name.into_boxed_c_str());
    registered.insert(copy);
    copy.as_ptr()
}

unsafe extern "C" fn domain_mark(_domain: usize, message: Extended) {
    // SAFETY: the caller gives a valid message.
    unsafe { mark(message) };
}

unsafe extern "C" fn domain_start_range(_domain: usize, message: Extended) -> u64 {
    // SAFETY: the caller gives a valid message.
    unsafe { start_range(message) }
}

extern "C" fn domain_end_range(_domain: usize, id: u64) {
    end_range(id);
}

unsafe extern "C" fn domain_push(domain: usize, message: Extended) -> c_int {
    // SAFETY: the caller gives a valid message.
    push_pop::push(domain, &unsafe { message.name() })
}

extern "C" fn domain_pop(domain: usize) -> c_int {
    push_pop::pop(domain)
}

unsafe extern "C" fn domain_register<M: NvtxMessage>(_domain: usize, message: M) -> *const c_char {
    // SAFETY: the caller gives a valid message.
    unsafe { register(message) }
}

/// Builds an array of pairs of a callback's id and its address.
macro_rules! callbacks {
    ($($id:literal => $function:expr,)*) => { [$(($id, $function as *const c_void),)*] };
}

/// Installs the callbacks in one copy of NVTX. Returns 0 if it cannot, and that copy then does nothing.
///
/// # Safety
/// `get_export_table` must be null, or the function that NVTX passes to an injection library.
#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub unsafe extern "C" fn InitializeInjectionNvtx2(
    get_export_table: Option<unsafe extern "C" fn(u32) -> *const ExportTable>,
) -> c_int {
    // The ids are those of `NvtxCallbackIdCore` and `NvtxCallbackIdCore2`.
    let core = callbacks! {
        1 => mark::<Extended>, 2 => mark::<Ascii>, 3 => mark::<Wide>,
        4 => start_range::<Extended>, 5 => start_range::<Ascii>, 6 => start_range::<Wide>, 7 => end_range,
        8 => push::<Extended>, 9 => push::<Ascii>, 10 => push::<Wide>, 11 => pop,
    };
    let domains = callbacks! {
        1 => domain_mark, 2 => domain_start_range, 3 => domain_end_range, 4 => domain_push, 5 => domain_pop,
        10 => domain_register::<Ascii>, 11 => domain_register::<Wide>,
        12 => register::<Ascii>, 13 => register::<Wide>,
    };
    // SAFETY: NVTX returns null or its table, which lives as long as its library.
    let table = get_export_table.and_then(|get| unsafe { get(CALLBACKS_TABLE).as_ref() });
    let Some(get_module_functions) = table.and_then(|table| table.get_module_functions) else { return 0 };
    for (module, callbacks) in [(CORE_MODULE, &core[..]), (DOMAINS_MODULE, &domains[..])] {
        let (mut destinations, mut length) = (std::ptr::null(), 0);
        // SAFETY: NVTX gives an array of `length` pointers, each null or pointing to a writable function
        // pointer. Each callback has the signature that its id stands for.
        unsafe {
            if get_module_functions(module, &raw mut destinations, &raw mut length) == 0
                || destinations.is_null()
            {
                continue;
            }
            for (id, callback) in callbacks.iter().filter(|(id, _)| *id < length as usize) {
                let destination = *destinations.add(*id);
                if !destination.is_null() {
                    destination.write(*callback);
                }
            }
        }
    }
    1
}
