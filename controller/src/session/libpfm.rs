//! Looks up the CPU vendors' own event names in libpfm4, where that is installed.
//!
//! Only the controller loads the library, at run time. It never enters a job: agents get encoded events.

use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

use libloading::Library;
use perf_event_open_sys::bindings::perf_event_attr;
use perftap_common::event::{Catalog, EventCode};

/// `PFM_SUCCESS`.
const SUCCESS: c_int = 0;
/// `PFM_PLM0 | PFM_PLM3`: the privilege levels of an event that names none.
const KERNEL_AND_USER: c_int = 0x01 | 0x08;
/// `PFM_OS_PERF_EVENT`.
const OS_PERF_EVENT: c_int = 1;

/// libpfm's `pfm_perf_encode_arg_t`.
#[repr(C)]
struct Encoding {
    attr: *mut perf_event_attr,
    full_name: *mut *mut c_char,
    size: usize,
    outputs: [c_int; 4],
}

static LIBPFM: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: Loading libpfm runs no constructors, and the type given is that of its `pfm_initialize`.
    unsafe {
        let library = Library::new("libpfm.so.4").ok()?;
        let outcome = library.get::<unsafe extern "C" fn() -> c_int>(b"pfm_initialize").ok()?();
        (outcome == SUCCESS).then_some(library)
    }
});

pub fn is_installed() -> bool {
    LIBPFM.is_some()
}

/// Returns the catalog of events, which includes the vendors' names.
pub fn catalog() -> Catalog {
    Catalog { look_up_in_libpfm: look_up, ..Catalog::default() }
}

fn look_up(name: &str) -> Option<EventCode> {
    type Encode = unsafe extern "C" fn(*const c_char, c_int, c_int, *mut Encoding) -> c_int;
    let name = CString::new(name).ok()?;
    let mut attr = perf_event_attr::default();
    let mut encoding = Encoding {
        attr: &raw mut attr,
        full_name: std::ptr::null_mut(),
        size: size_of::<Encoding>(),
        outputs: [0; 4],
    };
    // SAFETY: `Encode` is the function's signature, and both pointers outlive the call. The attributes
    // that it fills in are plain numbers, whichever member of a union is read.
    unsafe {
        let encode = LIBPFM.as_ref()?.get::<Encode>(b"pfm_get_os_event_encoding").ok()?;
        let outcome = encode(name.as_ptr(), KERNEL_AND_USER, OS_PERF_EVENT, &raw mut encoding);
        // A privilege level in libpfm's syntax is refused: the result cannot hold it, so the count would be
        // wrong.
        (outcome == SUCCESS && attr.exclude_user() == 0 && attr.exclude_kernel() == 0).then_some(EventCode {
            kind: attr.type_,
            config: attr.config,
            config1: attr.__bindgen_anon_3.config1,
            config2: attr.__bindgen_anon_4.config2,
            breakpoint_access: 0,
        })
    }
}
