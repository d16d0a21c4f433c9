//! NVTX's ranges and marks, as regions.
//!
//! NVTX is a header, compiled into each library that uses it. At its first call it loads the library
//! that `NVTX_INJECTION64_PATH` names, and lets that fill in its tables of functions.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ffi::{CStr, c_int, c_uint, c_void};

use super::{Text, UNNAMED, pushed};
use crate::runtime::forks::PerProcess;
use crate::sources::regions::{MAX_NAME_BYTES, ranges};

/// Registered names and domains live as long as the process, so there is an end to them.
const MOST_REGISTERED: usize = 1 << 16;

const CALLBACKS_TABLE: u32 = 1;
const CORE_MODULE: c_int = 1;
const DOMAINS_MODULE: c_int = 5;
const DEFAULT_DOMAIN: usize = 0;

/// `NvtxExportTableCallbacks`.
#[repr(C)]
struct Callbacks {
    size: usize,
    functions_of: Option<unsafe extern "C" fn(c_int, *mut *const *mut *const c_void, *mut c_uint) -> c_int>,
}

/// A wide C string, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Wide(*const libc::wchar_t);

/// `nvtxEventAttributes_t`, whose own size says how much of it is there.
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    category_colour_and_payload: [u32; 7],
    message_type: i32,
    message: *const c_void,
}

trait Message: Copy {
    fn name<'a>(self) -> Cow<'a, [u8]>;
}

impl Message for Text {
    fn name<'a>(self) -> Cow<'a, [u8]> {
        self.region_name().into()
    }
}

impl Message for Wide {
    fn name<'a>(self) -> Cow<'a, [u8]> {
        if self.0.is_null() {
            return UNNAMED.into();
        }
        // SAFETY: it is a string, and we stop at its end.
        let units = (0..MAX_NAME_BYTES).map(|at| unsafe { *self.0.add(at) }).take_while(|unit| *unit != 0);
        let characters = units.map(|unit| char::from_u32(unit as u32).unwrap_or(char::REPLACEMENT_CHARACTER));
        characters.collect::<String>().into_bytes().into()
    }
}

impl Message for *const Attributes {
    fn name<'a>(self) -> Cow<'a, [u8]> {
        // SAFETY: every version begins with its size, and we read the rest only if it is there.
        let attributes = unsafe {
            (!self.is_null() && usize::from((*self).size) >= size_of::<Attributes>()).then(|| &*self)
        };
        match attributes.map(|attributes| (attributes.message_type, attributes.message)) {
            // A registered string's handle is its text.
            Some((1 | 3, text)) => Text(text.cast()).name(),
            Some((2, text)) => Wide(text.cast()).name(),
            _ => UNNAMED.into(),
        }
    }
}

extern "C" fn mark<N: Message>(name: N) {
    pushed::mark(&*name.name());
}

extern "C" fn start<N: Message>(name: N) -> u64 {
    ranges::start(&name.name(), None)
}

extern "C" fn end(id: u64) {
    ranges::end(id);
}

extern "C" fn push<N: Message>(name: N) -> c_int {
    pushed::push(DEFAULT_DOMAIN, &*name.name())
}

extern "C" fn pop() -> c_int {
    pushed::pop(DEFAULT_DOMAIN)
}

extern "C" fn mark_in(_domain: usize, attributes: *const Attributes) {
    mark(attributes);
}

extern "C" fn start_in(_domain: usize, attributes: *const Attributes) -> u64 {
    start(attributes)
}

extern "C" fn end_in(_domain: usize, id: u64) {
    end(id);
}

extern "C" fn push_in(domain: usize, attributes: *const Attributes) -> c_int {
    pushed::push(domain, &*attributes.name())
}

extern "C" fn pop_in(domain: usize) -> c_int {
    pushed::pop(domain)
}

/// The same name gets the same handle.
extern "C" fn create<N: Message>(name: N) -> Text {
    static REGISTERED: PerProcess<HashSet<&'static CStr>> = PerProcess::new();
    let name = std::ffi::CString::new(name.name()).unwrap_or_default();
    let mut registered = REGISTERED.lock();
    let kept = match registered.get(&*name) {
        Some(kept) => *kept,
        None if registered.len() == MOST_REGISTERED => c"(past 65,536 registered names)",
        None => {
            let kept: &CStr = Box::leak(name.into_boxed_c_str());
            registered.insert(kept);
            kept
        }
    };
    Text(kept.as_ptr())
}

extern "C" fn register_in<N: Message>(_domain: usize, name: N) -> Text {
    create(name)
}

macro_rules! table {
    ($($id:literal => $function:expr,)*) => { [$(($id, $function as *const c_void),)*] };
}

/// Returns 0 if it cannot, upon which NVTX does nothing.
#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn InitializeInjectionNvtx2(
    export_table: Option<extern "C" fn(u32) -> *const Callbacks>,
) -> c_int {
    // By `NvtxCallbackIdCore` and `NvtxCallbackIdCore2`.
    let core = table! {
        1 => mark::<*const Attributes>, 2 => mark::<Text>, 3 => mark::<Wide>,
        4 => start::<*const Attributes>, 5 => start::<Text>, 6 => start::<Wide>, 7 => end,
        8 => push::<*const Attributes>, 9 => push::<Text>, 10 => push::<Wide>, 11 => pop,
    };
    let domains = table! {
        1 => mark_in, 2 => start_in, 3 => end_in, 4 => push_in, 5 => pop_in,
        10 => register_in::<Text>, 11 => register_in::<Wide>, 12 => create::<Text>, 13 => create::<Wide>,
    };
    // SAFETY: NVTX gives null or its table, which lives as long as its library.
    let callbacks = export_table.and_then(|table| unsafe { table(CALLBACKS_TABLE).as_ref() });
    let Some(functions_of) = callbacks.and_then(|callbacks| callbacks.functions_of) else { return 0 };
    for (module, functions) in [(CORE_MODULE, &core[..]), (DOMAINS_MODULE, &domains[..])] {
        let (mut places, mut length) = (std::ptr::null(), 0);
        // SAFETY: NVTX gives an array of `length` places for functions, each null or writable, and
        // each of ours has the signature that its id stands for.
        unsafe {
            if functions_of(module, &raw mut places, &raw mut length) == 0 || places.is_null() {
                continue;
            }
            for (id, function) in functions.iter().filter(|(id, _)| *id < length as usize) {
                (*places.add(*id)).as_mut().into_iter().for_each(|place| *place = *function);
            }
        }
    }
    1
}
