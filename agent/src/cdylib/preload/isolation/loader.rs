//! Keeps glibc from calling the job's allocator for the agent's threads.
//!
//! The dynamic linker allocates each new thread's table of TLS blocks, and grows it after a `dlopen`.
//! It does so through four pointers to the job's allocator, and has no setting for that. So those
//! pointers are replaced, as tools that patch a GOT do, by functions that use our heap on our threads
//! and pass every other call on. Where a pointer is not found or cannot be written, it stays as it is.

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::c_heap;
use crate::cdylib::preload::objects::{self, Object};
use crate::kernel::page_bytes;
use crate::runtime::threads::is_agent_thread;

static JOB_MALLOC: AtomicUsize = AtomicUsize::new(0);
static JOB_CALLOC: AtomicUsize = AtomicUsize::new(0);
static JOB_REALLOC: AtomicUsize = AtomicUsize::new(0);
static JOB_FREE: AtomicUsize = AtomicUsize::new(0);
static LIBC_FREE: AtomicUsize = AtomicUsize::new(0);

/// Calls the function that a pointer held before it was replaced.
macro_rules! pass_on {
    ($original:ident($($argument:ident: $type:ty),*) -> $output:ty) => {
        // SAFETY: `redirect` has stored a function of this signature before anything could call us, and
        // the arguments are the caller's own.
        unsafe {
            std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> $output>($original.load(Acquire))($($argument),*)
        }
    };
}

extern "C" fn malloc(bytes: usize) -> *mut c_void {
    if is_agent_thread() {
        return c_heap::malloc(bytes);
    }
    pass_on!(JOB_MALLOC(bytes: usize) -> *mut c_void)
}

extern "C" fn calloc(count: usize, bytes: usize) -> *mut c_void {
    if is_agent_thread() {
        return c_heap::calloc(count, bytes);
    }
    pass_on!(JOB_CALLOC(count: usize, bytes: usize) -> *mut c_void)
}

unsafe extern "C" fn realloc(block: *mut c_void, bytes: usize) -> *mut c_void {
    // SAFETY: the caller gives null or a live block, and one that is not ours goes to the job.
    unsafe {
        if c_heap::owns(block) || (block.is_null() && is_agent_thread()) {
            return c_heap::realloc(block, bytes);
        }
    }
    pass_on!(JOB_REALLOC(block: *mut c_void, bytes: usize) -> *mut c_void)
}

unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: the caller gives null or a live block, and one that is not ours goes to the job.
    unsafe {
        if c_heap::owns(block) {
            return c_heap::free(block);
        }
    }
    if !block.is_null() {
        pass_on!(JOB_FREE(block: *mut c_void) -> ());
    }
}

/// When a thread ends, libc frees that thread's buffers. Those of the agent's threads are all null.
unsafe extern "C" fn free_unless_null(block: *mut c_void) {
    if !block.is_null() {
        pass_on!(LIBC_FREE(block: *mut c_void) -> ());
    }
}

/// This must be called once, before the agent has any thread.
pub fn redirect_allocations() {
    if let Some(linker) = objects::dynamic_linker() {
        // No block of ours may be handed out unless the functions that take one back know of it.
        let _ = redirect(&linker, c"free", &JOB_FREE, free as *const ())
            && redirect(&linker, c"realloc", &JOB_REALLOC, realloc as *const ())
            && redirect(&linker, c"calloc", &JOB_CALLOC, calloc as *const ())
            && redirect(&linker, c"malloc", &JOB_MALLOC, malloc as *const ());
    }
    if let Some(libc) = objects::libc() {
        redirect(&libc, c"free", &LIBC_FREE, free_unless_null as *const ());
    }
}

/// Makes `object` call `replacement` for the function `name`. Returns whether it does.
fn redirect(object: &Object, name: &CStr, original: &AtomicUsize, replacement: *const ()) -> bool {
    // In a program that is not position-independent, the first lookup can give a stub in its PLT.
    for scope in [libc::RTLD_DEFAULT, libc::RTLD_NEXT] {
        // SAFETY: the name is a C string.
        let function = unsafe { libc::dlsym(scope, name.as_ptr()) }.addr();
        let pointers = pointers_to(object, function);
        if function != 0 && !pointers.is_empty() {
            original.store(function, Release);
            return pointers.into_iter().all(|pointer| overwrite(object, pointer, replacement.addr()));
        }
    }
    false
}

fn pointers_to(object: &Object, function: usize) -> Vec<&'static AtomicUsize> {
    const WORD: usize = size_of::<usize>();
    let mut pointers = Vec::new();
    for index in object.relro.start.div_ceil(WORD)..object.relro.end / WORD {
        // SAFETY: the segment is mapped and readable, and neither the linker nor libc is ever unloaded.
        let word = unsafe { &*std::ptr::with_exposed_provenance::<AtomicUsize>(index * WORD) };
        if word.load(Relaxed) == function {
            pointers.push(word);
        }
    }
    pointers
}

fn overwrite(object: &Object, pointer: &AtomicUsize, value: usize) -> bool {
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
