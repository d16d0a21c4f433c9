//! Finds the shared objects that are loaded in this process.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;

/// An ELF object that the dynamic linker has loaded.
pub struct LoadedObject {
    pub path: CString,
    /// The addresses that the dynamic linker has made read-only after relocating them.
    pub relro: Range<usize>,
}

pub fn dynamic_linker() -> Option<LoadedObject> {
    unsafe extern "C" {
        fn __tls_get_addr();
    }
    containing((__tls_get_addr as *const ()).addr())
}

pub fn libc() -> Option<LoadedObject> {
    containing((libc::gnu_get_libc_version as *const ()).addr())
}

pub fn this_library() -> Option<LoadedObject> {
    containing((this_library as *const ()).addr())
}

/// Returns the object that has `address` in one of its segments.
fn containing(address: usize) -> Option<LoadedObject> {
    struct Search {
        address: usize,
        found: Option<LoadedObject>,
    }
    /// # Safety
    /// Only `dl_iterate_phdr` may call this, with a pointer to a `Search`.
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: libc describes a loaded object, and passes on the pointer that it was given below.
        let (object, search) = unsafe { (&*object, &mut *search.cast::<Search>()) };
        // SAFETY: the object has that many program headers, and its name is a C string.
        let (headers, path) = unsafe {
            (
                std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()),
                CStr::from_ptr(object.dlpi_name),
            )
        };
        let segments = |kind: u32| {
            headers.iter().filter(move |header| header.p_type == kind).map(|header| {
                let start = object.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
                start..start + header.p_memsz as usize
            })
        };
        if segments(libc::PT_LOAD).any(|segment| segment.contains(&search.address)) {
            search.found = Some(LoadedObject {
                path: path.into(),
                relro: segments(libc::PT_GNU_RELRO).next().unwrap_or_default(),
            });
        }
        search.found.is_some().into()
    }
    let mut search = Search { address, found: None };
    // SAFETY: `search` outlives the call, and has the type that `visit` expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.found
}
