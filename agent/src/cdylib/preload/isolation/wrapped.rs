//! Replacements for the functions of libc that allocate, for this library's own calls alone.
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
extern "C" fn __wrap_malloc(bytes: usize) -> *mut c_void {
    c_heap::malloc(bytes)
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_calloc(count: usize, bytes: usize) -> *mut c_void {
    c_heap::calloc(count, bytes)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_realloc(block: *mut c_void, bytes: usize) -> *mut c_void {
    // SAFETY: the standard library resizes only what it has allocated itself.
    unsafe { c_heap::realloc(block, bytes) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_free(block: *mut c_void) {
    // SAFETY: the block is live. One that is not ours comes from libc, as the result of `realpath` does.
    unsafe {
        if c_heap::owns(block) {
            c_heap::free(block);
        } else if !block.is_null() {
            __real_free(block);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap___cxa_thread_atexit_impl(
    destructor: Destructor,
    argument: *mut c_void,
    dso: *mut c_void,
) -> c_int {
    // SAFETY: the caller asks for just this call at the thread's end. Only libc knows when one of the
    // job's threads ends.
    unsafe {
        if threads::call_at_end(destructor, argument) {
            return 0;
        }
        __real___cxa_thread_atexit_impl(destructor, argument, dso)
    }
}

/// libc's would load a translation, if the job has set a locale.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap___xpg_strerror_r(errno: c_int, buffer: *mut c_char, room: usize) -> c_int {
    let text = Errno::from_raw(errno).desc();
    if text.len() >= room {
        return libc::ERANGE;
    }
    // SAFETY: the caller gives `room` bytes, which is enough for the text and its terminator.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), text.len());
        buffer.add(text.len()).write(0);
    }
    0
}

/// An open directory. The kernel's entries have the layout of `dirent64`, cut short after the name.
struct Directory {
    descriptor: c_int,
    entries: Vec<u64>,
    next: usize,
    end: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_opendir(path: *const c_char) -> *mut Directory {
    let flags = libc::O_RDONLY | libc::O_DIRECTORY | libc::O_NONBLOCK | libc::O_CLOEXEC;
    // SAFETY: the caller gives a C string.
    match unsafe { libc::open(path, flags) } {
        -1 => ptr::null_mut(),
        descriptor => __wrap_fdopendir(descriptor),
    }
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_fdopendir(descriptor: c_int) -> *mut Directory {
    const BUFFER_WORDS: usize = 4096;
    Box::into_raw(Box::new(Directory {
        descriptor,
        entries: Vec::with_capacity(BUFFER_WORDS),
        next: 0,
        end: 0,
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_readdir64(directory: *mut Directory) -> *mut libc::dirent64 {
    // SAFETY: the caller gives an open directory. The kernel writes whole, aligned entries, and no more
    // bytes than the buffer has.
    unsafe {
        let directory = &mut *directory;
        let (buffer, room) =
            (directory.entries.as_mut_ptr(), directory.entries.capacity() * size_of::<u64>());
        if directory.next >= directory.end {
            let length = libc::syscall(libc::SYS_getdents64, directory.descriptor, buffer, room);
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

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_dirfd(directory: *mut Directory) -> c_int {
    // SAFETY: the caller gives an open directory.
    unsafe { (*directory).descriptor }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_closedir(directory: *mut Directory) -> c_int {
    // SAFETY: the caller gives up an open directory, which owns its descriptor.
    unsafe { libc::close(Box::from_raw(directory).descriptor) }
}
