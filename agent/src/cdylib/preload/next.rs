//! The functions that ours stand in front of: libc's, or those of another preloaded library.

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

pub struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// Looked up here only if another library's constructor calls it before ours has run.
    pub fn address(&self) -> *mut c_void {
        if self.address.load(Relaxed).is_null() {
            // SAFETY: the name is a C string.
            self.address.store(unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) }, Relaxed);
        }
        self.address.load(Relaxed)
    }
}

macro_rules! functions {
    ($($item:ident = $name:literal,)*) => {
        $(pub static $item: Next = Next { name: $name, address: AtomicPtr::new(std::ptr::null_mut()) };)*

        /// Done at load, because `dlsym` is safe neither in a signal handler nor after `vfork`.
        pub fn resolve_all() {
            $($item.address();)*
        }
    };
}

functions! {
    EXIT = c"_exit",
    QUICK_EXIT = c"quick_exit",
    SETSID = c"setsid",
    UNSHARE = c"unshare",
    SETNS = c"setns",
    CAPSET = c"capset",
    MLOCKALL = c"mlockall",
    SETUID = c"setuid",
    SETEUID = c"seteuid",
    SETREUID = c"setreuid",
    SETRESUID = c"setresuid",
    SETGID = c"setgid",
    SETEGID = c"setegid",
    SETREGID = c"setregid",
    SETRESGID = c"setresgid",
    SETGROUPS = c"setgroups",
    INITGROUPS = c"initgroups",
    EXECVE = c"execve",
    EXECV = c"execv",
    EXECVP = c"execvp",
    EXECVPE = c"execvpe",
    FEXECVE = c"fexecve",
    EXECL = c"execl",
    EXECLE = c"execle",
    EXECLP = c"execlp",
}

/// Calls the next function of that name, which the caller vouches has this signature.
macro_rules! call_next {
    ($item:ident($($argument:ident: $type:ty),*) -> $output:ty) => {{
        type Function = unsafe extern "C" fn($($type),*) -> $output;
        // SAFETY: libc defines every name in the table, with the signature that our hook of the same
        // name has, and the arguments are the caller's own.
        unsafe { std::mem::transmute::<*mut std::ffi::c_void, Function>($crate::cdylib::preload::next::$item.address())($($argument),*) }
    }};
}
pub(super) use call_next;
