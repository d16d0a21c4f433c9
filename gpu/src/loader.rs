//! Finds shared libraries and their functions at run time. Nothing is ever unloaded, since CUPTI crashes if it is.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{self, RTLD_LAZY, RTLD_LOCAL};

#[derive(Clone, Copy)]
pub struct Library(&'static unix::Library);

impl Library {
    /// Loads a library by its path or its soname.
    ///
    /// # Safety
    /// Its constructors must be safe to run.
    pub unsafe fn load(name: &Path) -> Result<Self, String> {
        // SAFETY: the caller vouches for the library.
        unsafe { Self::open(name, 0) }
    }

    /// Returns a library only if the process has loaded it already.
    pub fn loaded(name: &Path) -> Option<Self> {
        // SAFETY: with this flag no code runs.
        unsafe { Self::open(name, libc::RTLD_NOLOAD) }.ok()
    }

    unsafe fn open(name: &Path, flags: c_int) -> Result<Self, String> {
        // SAFETY: the callers vouch for the library.
        match unsafe { unix::Library::open(Some(name), RTLD_LAZY | RTLD_LOCAL | flags) } {
            Ok(library) => Ok(Self(Box::leak(Box::new(library)))),
            Err(error) => {
                Err(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string))
            }
        }
    }

    /// # Safety
    /// `F` must be a pointer to a function with the symbol's signature.
    pub unsafe fn function<F: Copy>(self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        unsafe { self.0.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| format!("it has no {name}"))
    }
}

/// Declares a struct with a pointer to each of a library's functions, under its own name. All return a status.
#[macro_export]
macro_rules! functions {
    ($(#[$meta:meta])* $visibility:vis struct $table:ident { $($name:ident($($argument:ty),*);)* }) => {
        $(#[$meta])*
        #[allow(non_snake_case)]
        $visibility struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> i32,)*
        }

        impl $table {
            /// # Safety
            /// The library's functions must have these signatures.
            $visibility unsafe fn of(library: $crate::loader::Library) -> Result<Self, String> {
                // SAFETY: the caller vouches for the signatures.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}

/// Returns the path of the first loaded library whose file's name begins with `prefix`.
pub fn find_loaded(prefix: &str) -> Option<PathBuf> {
    /// # Safety
    /// Only `dl_iterate_phdr` may call this, with a pointer to a vector of paths.
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: libc describes a loaded object, and passes on the pointer that it was given below.
        let (name, paths) =
            unsafe { (CStr::from_ptr((*object).dlpi_name), &mut *paths.cast::<Vec<PathBuf>>()) };
        paths.push(OsStr::from_bytes(name.to_bytes()).into());
        0
    }
    let mut paths: Vec<PathBuf> = Vec::new();
    // SAFETY: `paths` outlives the call, and has the type that `visit` expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut paths).cast()) };
    paths
        .into_iter()
        .find(|path| path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes())))
}

/// Copies a vendor's string.
///
/// # Safety
/// `text` must be null or a C string.
pub unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller vouches for the pointer.
    String::from_utf8_lossy(unsafe { bytes(text) }).into()
}

/// # Safety
/// `text` must be null, or a C string that lives for `'a`.
pub unsafe fn bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller vouches for the pointer.
    if text.is_null() { b"[unnamed]" } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

/// Returns the text that a vendor's function writes to a buffer of the given size, if it returns 0.
pub fn written_text(write: impl FnOnce(*mut c_char, usize) -> i32) -> Option<String> {
    let mut buffer = [0_u8; 512];
    let status = write(buffer.as_mut_ptr().cast(), buffer.len() - 1);
    let text = CStr::from_bytes_until_nul(&buffer).ok().filter(|_| status == 0)?;
    Some(text.to_string_lossy().trim().into())
}
