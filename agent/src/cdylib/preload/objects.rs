//! Finds the shared objects that are loaded in this process.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;
use std::ptr::with_exposed_provenance;

use object::NativeEndian as Native;
use object::elf::{self, Dyn64, Rela64, Sym64};
use object::read::elf::Dyn;

/// An ELF object that the dynamic linker has loaded.
pub struct LoadedObject {
    pub path: CString,
    /// The addresses that the dynamic linker has made read-only after relocating them.
    pub relro: Range<usize>,
    /// The amount that the dynamic linker has added to the addresses in the file.
    bias: usize,
    /// The addresses of the dynamic section.
    dynamic: Range<usize>,
}

impl LoadedObject {
    /// Returns the address of the word through which the object's PLT calls the function `name`.
    ///
    /// # Safety
    /// The object must stay loaded during the call.
    pub unsafe fn plt_slot(&self, name: &CStr) -> Option<usize> {
        // SAFETY: the dynamic section is an array of these, and the caller vouches that it is mapped.
        let entries: &[Dyn64<Native>] = unsafe { array_at(self.dynamic.start, self.dynamic.len()) };
        let value = |tag| Some(entries.iter().find(|entry| entry.tag(Native) == tag)?.val(Native) as usize);
        // On most architectures, glibc has already added the bias to the addresses in the section.
        let address = |tag| value(tag).map(|at| if at < self.bias { at + self.bias } else { at });
        if value(elf::DT_PLTREL)? != elf::DT_RELA.0 as usize {
            return None;
        }
        let (symbols, names) = (address(elf::DT_SYMTAB)?, address(elf::DT_STRTAB)?);
        // SAFETY: the dynamic linker uses the same table for as long as the object is loaded.
        let relocations: &[Rela64<Native>] =
            unsafe { array_at(address(elf::DT_JMPREL)?, value(elf::DT_PLTRELSZ)?) };
        for relocation in relocations {
            let index = relocation.r_sym(Native, false) as usize;
            // SAFETY: a relocation has the index of a symbol, which has the offset of a C string.
            let symbol_name = unsafe {
                let symbol = &*with_exposed_provenance::<Sym64<Native>>(symbols).add(index);
                CStr::from_ptr(with_exposed_provenance(names + symbol.st_name.get(Native) as usize))
            };
            if symbol_name == name {
                return Some(self.bias + relocation.r_offset.get(Native) as usize);
            }
        }
        None
    }
}

/// # Safety
/// The `bytes` at `address` must hold an array of `T` that does not change during `'a`.
unsafe fn array_at<'a, T>(address: usize, bytes: usize) -> &'a [T] {
    if bytes == 0 {
        return &[];
    }
    // SAFETY: the caller vouches for the memory.
    unsafe { std::slice::from_raw_parts(with_exposed_provenance(address), bytes / size_of::<T>()) }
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

/// Returns the object that starts threads, which is libc itself since glibc 2.34.
pub fn libpthread() -> Option<LoadedObject> {
    containing((libc::pthread_attr_setstack as *const ()).addr())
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
                bias: object.dlpi_addr as usize,
                dynamic: segments(libc::PT_DYNAMIC).next().unwrap_or_default(),
            });
        }
        search.found.is_some().into()
    }
    let mut search = Search { address, found: None };
    // SAFETY: `search` outlives the call, and has the type that `visit` expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.found
}
