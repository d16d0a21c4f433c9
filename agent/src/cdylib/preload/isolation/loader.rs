//! Keeps glibc from calling the job's allocator for the agent's threads.
//!
//! The dynamic linker allocates each new thread's table of TLS blocks, and grows it after a `dlopen`.
//! It does so through four pointers to the job's allocator, which before glibc 2.32 are the slots of its PLT,
//! and has no setting for that. So those pointers are replaced, as tools that patch a GOT do, by functions that
//! use the library's heap on the agent's threads and forward every other call. Where a pointer is not found or
//! cannot be written, it stays as it is.

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::c_heap;
use crate::cdylib::preload::objects::{self, LoadedObject};
use crate::kernel::page_bytes;
use crate::runtime::threads::is_agent_thread;

// These hold the addresses that the pointers had before they were replaced.
static JOB_MALLOC: AtomicUsize = AtomicUsize::new(0);
static JOB_CALLOC: AtomicUsize = AtomicUsize::new(0);
static JOB_REALLOC: AtomicUsize = AtomicUsize::new(0);
static JOB_FREE: AtomicUsize = AtomicUsize::new(0);
static LIBC_FREE: AtomicUsize = AtomicUsize::new(0);

/// Calls the function that a pointer held before it was replaced. `redirect` stores that before anything can
/// call its replacement. This is unsafe: the signature must be right, and the arguments valid for it.
macro_rules! call_original {
    ($original:ident($($argument:ident: $type:ty),*) -> $output:ty) => {{
        type Function = unsafe extern "C" fn($($type),*) -> $output;
        std::mem::transmute::<usize, Function>($original.load(Acquire))($($argument),*)
    }};
}

extern "C" fn malloc(bytes: usize) -> *mut c_void {
    if is_agent_thread() {
        return c_heap::malloc(bytes);
    }
    // SAFETY: the signature is that of `malloc`.
    unsafe { call_original!(JOB_MALLOC(bytes: usize) -> *mut c_void) }
}

extern "C" fn calloc(count: usize, bytes: usize) -> *mut c_void {
    if is_agent_thread() {
        return c_heap::calloc(count, bytes);
    }
    // SAFETY: the signature is that of `calloc`.
    unsafe { call_original!(JOB_CALLOC(count: usize, bytes: usize) -> *mut c_void) }
}

/// # Safety
/// `block` must be null, or a live block of either allocator.
unsafe extern "C" fn realloc(block: *mut c_void, bytes: usize) -> *mut c_void {
    // SAFETY: the caller gives null or a live block, and each block goes to the allocator that it came from.
    unsafe {
        if c_heap::owns(block) || (block.is_null() && is_agent_thread()) {
            return c_heap::realloc(block, bytes);
        }
        call_original!(JOB_REALLOC(block: *mut c_void, bytes: usize) -> *mut c_void)
    }
}

/// # Safety
/// `block` must be null, or a live block of either allocator.
unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: the caller gives null or a live block, and each block goes to the allocator that it came from.
    unsafe {
        if c_heap::owns(block) {
            c_heap::free(block);
        } else if !block.is_null() {
            call_original!(JOB_FREE(block: *mut c_void) -> ());
        }
    }
}

/// When a thread ends, libc frees that thread's buffers. Those of the agent's threads are all null, so
/// this keeps those threads out of the job's `free`.
///
/// # Safety
/// `block` must be null, or a live block of the job's allocator.
unsafe extern "C" fn free_unless_null(block: *mut c_void) {
    if !block.is_null() {
        // SAFETY: the signature is that of `free`, and the caller gives a live block.
        unsafe { call_original!(LIBC_FREE(block: *mut c_void) -> ()) };
    }
}

/// Replaces the pointers through which the dynamic linker and libc reach the job's allocator.
///
/// # Safety
/// This must be called at most once, and before the agent has any thread.
pub unsafe fn redirect_allocations() {
    if let Some(linker) = objects::dynamic_linker() {
        // The order matters: no block may come from the library's heap until `free` and `realloc` know it.
        // SAFETY: the dynamic linker is never unloaded, and each replacement has its function's signature.
        let _ = unsafe {
            redirect(&linker, c"free", &JOB_FREE, free as *const ())
                && redirect(&linker, c"realloc", &JOB_REALLOC, realloc as *const ())
                && redirect(&linker, c"calloc", &JOB_CALLOC, calloc as *const ())
                && redirect(&linker, c"malloc", &JOB_MALLOC, malloc as *const ())
        };
    }
    let mut parts_of_libc = Vec::from_iter([objects::libc(), objects::libpthread()].into_iter().flatten());
    parts_of_libc.dedup_by_key(|part| part.relro.start);
    for part in parts_of_libc {
        // SAFETY: this library needs both and is never unloaded, and the replacement has the signature of `free`.
        unsafe { redirect(&part, c"free", &LIBC_FREE, free_unless_null as *const ()) };
    }
}

/// Makes `object` call `replacement` for the function `name`, whose address is kept in `original`. Returns
/// whether that has succeeded.
///
/// # Safety
/// The object must never be unloaded, and `replacement` must be a valid substitute for the function.
unsafe fn redirect(
    object: &LoadedObject,
    name: &CStr,
    original: &AtomicUsize,
    replacement: *const (),
) -> bool {
    // In a program that is not position-independent, the first lookup can give a stub in its PLT.
    // SAFETY: the name is a C string.
    let lookups =
        [libc::RTLD_DEFAULT, libc::RTLD_NEXT].map(|scope| unsafe { libc::dlsym(scope, name.as_ptr()) });
    let (mut function, mut pointers) = (lookups[0].addr(), Vec::new());
    for address in lookups.map(<*mut c_void>::addr) {
        // SAFETY: the caller vouches that the object stays loaded.
        let found = unsafe { find_pointers_to(object, address) };
        if address != 0 && !found.is_empty() {
            (function, pointers) = (address, found);
            break;
        }
    }
    // A PLT's slot may lie outside the RELRO segment, and may not have been bound yet.
    // SAFETY: the caller vouches that the object stays loaded, and a slot is an aligned word of it.
    pointers.extend(unsafe {
        object.plt_slot(name).map(|slot| &*std::ptr::with_exposed_provenance::<AtomicUsize>(slot))
    });
    if function == 0 || pointers.is_empty() {
        return false;
    }
    original.store(function, Release);
    // SAFETY: each pointer is in the RELRO segment or is a PLT's slot, and the caller vouches for the replacement.
    pointers.into_iter().all(|pointer| unsafe { overwrite(object, pointer, replacement.addr()) })
}

/// Returns the words of the object's RELRO segment that hold the address `function`.
///
/// # Safety
/// The object must never be unloaded.
unsafe fn find_pointers_to(object: &LoadedObject, function: usize) -> Vec<&'static AtomicUsize> {
    const WORD: usize = size_of::<usize>();
    let mut pointers = Vec::new();
    for index in object.relro.start.div_ceil(WORD)..object.relro.end / WORD {
        // SAFETY: the segment is readable for as long as the object is loaded, and a relaxed load of one
        // word is allowed on read-only memory.
        let word = unsafe { &*std::ptr::with_exposed_provenance::<AtomicUsize>(index * WORD) };
        if word.load(Relaxed) == function {
            pointers.push(word);
        }
    }
    pointers
}

/// Stores `value` in a word that may be write-protected, and returns whether that was possible.
///
/// # Safety
/// The word must be in the object's RELRO segment or in the writable data after it, and `value` must be valid
/// for whatever reads it.
unsafe fn overwrite(object: &LoadedObject, pointer: &AtomicUsize, value: usize) -> bool {
    let page = pointer.as_ptr().map_addr(|address| address - address % page_bytes());
    // The linker protects whole pages only, so the rest of a segment shares a writable page with data.
    let is_read_only = page.addr() + page_bytes() <= object.relro.end;
    // SAFETY: the page belongs to the object, and gets back the protection that it had.
    let protect = |access| !is_read_only || unsafe { libc::mprotect(page.cast(), page_bytes(), access) } == 0;
    let is_writable = protect(libc::PROT_READ | libc::PROT_WRITE);
    if is_writable {
        pointer.store(value, Release);
        protect(libc::PROT_READ);
    }
    is_writable
}
