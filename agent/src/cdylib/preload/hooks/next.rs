//! Finds the *next* definition of each hooked function, which is libc's or another preloaded library's.

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

pub struct NextFunction {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl NextFunction {
    const fn named(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    /// Returns the function's address. After [`resolve_all`] this makes no call, but another library's
    /// constructor can call a hook before that has run.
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
        $(pub static $item: NextFunction = NextFunction::named($name);)*

        /// Looks up every function. That is done at load, because a hook may run in a signal handler or after
        /// `vfork`, where `dlsym` is not safe.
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

/// Calls the next definition of a function, which exists because libc defines them all. This is unsafe: the
/// signature must be libc's, and the arguments must be valid for it.
macro_rules! call_next {
    ($item:ident($($argument:ident: $type:ty),*) -> $output:ty) => {{
        type Function = unsafe extern "C" fn($($type),*) -> $output;
        let address = $crate::cdylib::preload::hooks::next::$item.address();
        std::mem::transmute::<*mut std::ffi::c_void, Function>(address)($($argument),*)
    }};
}
pub(super) use call_next;
