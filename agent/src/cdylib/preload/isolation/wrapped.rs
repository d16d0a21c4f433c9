//! Replaces the functions of libc that allocate, for this library's own calls alone.
//!
//! The linker sends a call of `NAME` to `__wrap_NAME`, and one of `__real_NAME` to libc. The list of
//! names is in the controller's `build.rs`. Each function has the contract of the one that it replaces.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use nix::errno::Errno;

use super::c_heap;
use crate::runtime::threads::{self, Destructor};

// Rust exports every unmangled function from a shared library, unless its symbol is hidden.
std::arch::global_asm!(
    ".hidden __wrap_malloc, __wrap_calloc, __wrap_realloc, __wrap_free",
    ".hidden __wrap_opendir, __wrap_fdopendir, __wrap_readdir64, __wrap_dirfd, __wrap_closedir",
    ".hidden __wrap___xpg_strerror_r, __wrap___cxa_thread_atexit_impl",
);

unsafe extern "C" {
    fn __real_free(block: *mut c_void);
    fn __real___cxa_thread_atexit_impl(
        destructor: Destructor,
        argument: *mut c_void,
        dso: *mut c_void,
    ) -> c_int;
}

#[unsafe(no_mangle)]
pub extern "C" fn __wrap_malloc(bytes: usize) -> *mut c_void {
    c_heap::malloc(bytes)
}

#[unsafe(no_mangle)]
pub extern "C" fn __wrap_calloc(count: usize, bytes: usize) -> *mut c_void {
    c_heap::calloc(count, bytes)
}

/// # Safety
/// `block` must be null, or a live block from these functions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __wrap_realloc(block: *mut c_void, bytes: usize) -> *mut c_void {
    // SAFETY: the standard library resizes only what it has allocated itself.
    unsafe { c_heap::realloc(block, bytes) }
}

/// # Safety
/// `block` must be null, or a live block from these functions or from libc.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __wrap_free(block: *mut c_void) {
    // SAFETY: the block is live. One from another heap is libc's, as the result of `realpath` is.
    unsafe {
        if c_heap::owns(block) {
            c_heap::free(block);
        } else if !block.is_null() {
            __real_free(block);
        }
    }
}

/// # Safety
/// It must be safe to call `destructor` with `argument` when the calling thread ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __wrap___cxa_thread_atexit_impl(
    destructor: Destructor,
    argument: *mut c_void,
    dso: *mut c_void,
) -> c_int {
    // SAFETY: the caller vouches for the call. It is left to libc on one of the job's threads, since only
    // libc knows when those end.
    unsafe {
        if threads::call_at_end(destructor, argument) {
            return 0;
        }
        __real___cxa_thread_atexit_impl(destructor, argument, dso)
    }
}

/// Describes an error in English. libc's function would load a translation if the job has set a locale.
///
/// # Safety
/// `buffer` must be valid for writes of `capacity` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __wrap___xpg_strerror_r(
    errno: c_int,
    buffer: *mut c_char,
    capacity: usize,
) -> c_int {
    let text = Errno::from_raw(errno).desc();
    if text.len() >= capacity {
        return libc::ERANGE;
    }
    // SAFETY: the caller gives `capacity` bytes, which is enough for the text and its terminator.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), text.len());
        buffer.add(text.len()).write(0);
    }
    0
}

/// An open directory. The kernel's entries have the layout of `dirent64`, cut short after the name.
pub struct Directory {
    descriptor: c_int,
    /// The buffer for `getdents64`. Only its capacity is used.
    entries: Vec<u64>,
    /// The byte offsets of the next entry to return, and of the end of those that have been read.
    next: usize,
    end: usize,
}

/// # Safety
/// `path` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __wrap_opendir(path: *const c_char) -> *mut Directory {
    let flags = libc::O_RDONLY | libc::O_DIRECTORY | libc::O_NONBLOCK | libc::O_CLOEXEC;
    // SAFETY: the caller gives a C string.
    match unsafe { libc::open(path, flags) } {
        -1 => ptr::null_mut(),
        // SAFETY: the descriptor has just been opened, so nothing else owns it.
        descriptor => unsafe { __wrap_fdopendir(descriptor) },
    }
}

/// # Safety
/// The caller must own `descriptor`, and gives it up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __wrap_fdopendir(descriptor: c_int) -> *mut Directory {
    const BUFFER_WORDS: usize = 4096;
    Box::into_raw(Box::new(Directory {
        descriptor,
        entries: Vec::with_capacity(BUFFER_WORDS),
        next: 0,
        end: 0,
    }))
}

/// # Safety
/// `directory` must be open, and no other thread may be using it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __wrap_readdir64(directory: *mut Directory) -> *mut libc::dirent64 {
    // SAFETY: the caller gives an open directory. The kernel writes whole, aligned entries, and no more
    // bytes than the buffer has.
    unsafe {
        let directory = &mut *directory;
        let (buffer, capacity) =
            (directory.entries.as_mut_ptr(), directory.entries.capacity() * size_of::<u64>());
        if directory.next >= directory.end {
            let length = libc::syscall(libc::SYS_getdents64, directory.descriptor, buffer, capacity);
            if length <= 0 {
                // A directory that has been removed, as a thread's in `/proc` can be, has simply ended.
                if Errno::last() == Errno::ENOENT {
                    Errno::clear();
                }
                return ptr::null_mut();
            }
            (directory.next, directory.end) = (0, length as usize);
        }
        let entry = buffer.byte_add(directory.next).cast::<libc::dirent64>();
        directory.next += usize::from((*entry).d_reclen);
        entry
    }
}

/// # Safety
/// `directory` must be open, and no other thread may be using it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __wrap_dirfd(directory: *mut Directory) -> c_int {
    // SAFETY: the caller gives an open directory.
    unsafe { (*directory).descriptor }
}

/// # Safety
/// `directory` must be open, and must not be used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __wrap_closedir(directory: *mut Directory) -> c_int {
    // SAFETY: the caller gives up an open directory, which owns its descriptor.
    unsafe { libc::close(Box::from_raw(directory).descriptor) }
}
